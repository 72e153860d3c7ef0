"""A container's limits, read from folders laid out as /proc/self and /sys/fs/cgroup are."""

import os

import pytest
from processes import run

MB = 1 << 20
CPUS = len(os.sched_getaffinity(0))
MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V2_MOUNT = "30 25 0:26 {root} {folder}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "35 25 0:30 {root} {folder}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "36 25 0:31 {root} {folder}/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "37 25 0:32 {root} {folder}/memory rw - cgroup cgroup rw,memory\n"
)
V1_GROUPS = "5:cpuset:/other\n4:cpu,cpuacct:{0}\n3:memory:{0}\n1:name=systemd:/\n0::/\n"


def version_2(group, quota="50000", memory=500 * MB, used=100 * MB):
    return {
        f"v2{group}/cpu.max": f"{quota} 100000\n",
        f"v2{group}/memory.max": f"{memory}\n",
        f"v2{group}/memory.stat": f"anon {used - MB}\nfile {300 * MB}\nshmem {MB}\nanon_thp 7\n",
    }


def version_1(group, quota=50000, memory=500 * MB):
    stat = f"rss 5\ntotal_cache {300 * MB}\ntotal_rss {99 * MB}\ntotal_rss_huge 7\ntotal_shmem {MB}"
    return {
        f"cpu{group}/cpu.cfs_quota_us": f"{quota}\n",
        f"cpu{group}/cpu.cfs_period_us": "100000\n",
        f"memory{group}/memory.limit_in_bytes": f"{memory}\n",
        f"memory{group}/memory.stat": stat,
    }


def contained(folder, code, groups, mounts, root, files):
    mountinfo = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts.format(root=root, folder=folder)
    for name, text in (files | {"cgroup": groups, "mountinfo": mountinfo}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return run(f"\n        phg._native.take_limits_from({str(folder)!r}){code}")


LIMITED, FREE = [1, 500 * MB, 400 * MB, 1], [CPUS, MACHINE, MACHINE, min(CPUS, 8)]
LAYOUTS = {
    "version 2 in a container": ("0::/\n", V2_MOUNT, "/", version_2(""), LIMITED),
    "version 2, set on a group above": (
        "0::/job/step\n",
        V2_MOUNT,
        "/",
        version_2("/job") | version_2("/job/step", "max", "max"),
        LIMITED,
    ),
    "version 2, set on another group": ("0::/a\n", V2_MOUNT, "/", version_2("/b"), FREE),
    "a quota rounds up": (
        "0::/\n",
        V2_MOUNT,
        "/",
        version_2("", "110000"),
        [min(CPUS, 2), *LIMITED[1:]],
    ),
    "version 1 in a container": (
        V1_GROUPS.format("/docker/abc"),
        V1_MOUNTS + V2_MOUNT,
        "/docker/abc",
        version_1(""),
        LIMITED,
    ),
    "version 1 below a mount's root": (
        V1_GROUPS.format("/pod/a:b"),
        V1_MOUNTS,
        "/pod",
        version_1("/a:b") | version_1("", 800000, 900 * MB),
        LIMITED,
    ),
    "version 1 with no limits": (
        V1_GROUPS.format("/"),
        V1_MOUNTS,
        "/",
        version_1("", -1, 9223372036854771712),
        FREE,
    ),
    "no control groups": ("", "", "/", {}, FREE),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_threads_memory_and_workers_follow_the_limits(name, tmp_path):
    *layout, wanted = LAYOUTS[name]
    code = """
        from pyhalgrad.codegen.children import worker_count
        from pyhalgrad.target import memory_limit, memory_room

        print([phg.get_num_threads(), memory_limit(), memory_room(), worker_count()])
    """
    assert contained(tmp_path, code, *layout) == str(wanted)


def test_what_would_pass_the_limit_is_a_memory_error_and_the_process_goes_on(tmp_path):
    code = """
        from pyhalgrad.runtime import buffers

        outer = phg.jit(lambda a: a[:, None] * a)

        def fits(megabytes):
            try:
                return outer(np.ones(int(512 * megabytes**0.5), np.float32))[-1, -1] == 1
            except MemoryError:
                return False

        print(fits(600), fits(250), fits(100))
        # Results that are yet to be written count, though the system has not charged for them.
        waiting = buffers.empty((160 << 20,), np.dtype(np.uint8))
        print(fits(60), fits(10))
        del waiting
        print(fits(60))
    """
    files = version_2("", used=300 * MB)
    found = contained(tmp_path, code, "0::/\n", V2_MOUNT, "/", files)
    assert found.split() == ["False", "False", "True", "False", "True", "True"]
