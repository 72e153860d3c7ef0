"""The disk cache: races, kills, bad folders, changes that it must notice, and its size bound."""

import ctypes
import errno
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from pipelines import pointwise
from processes import output_of, run, start

import pyhalgrad as phg
from pyhalgrad.codegen import children
from pyhalgrad.codegen.toolchain import CompileError
from pyhalgrad.frontend.generators import load_generators
from pyhalgrad.runtime import cache, folders, programs
from pyhalgrad.target import host_targets
from pyhalgrad.tracing.graph import executable_for

GRADIENT = "print(phg.grad(lambda a: a * a * a)(2.0))"
GENERATOR = """
import halide as hl

@hl.generator(name="cached")
class Cached:
    a = hl.InputScalar(hl.Float(32))
    output = hl.OutputBuffer(hl.Float(32), 0)

    def generate(self):
        self.output[()] = self.a * {}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "a cache, é"
    monkeypatch.setenv("PYHALGRAD_CACHE_DIR", str(path))
    monkeypatch.delenv("HL_JIT_TARGET", raising=False)
    executable_for.cache_clear()
    return path


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The system's temporary folder, in which nothing may be left."""
    (path := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    yield path
    assert not list(path.glob("*"))


def libraries(folder):
    return sorted(folder.glob("*.so"))


def cube_slope():
    executable_for.cache_clear()
    return phg.grad(lambda a: a * a * a)(2.0)


def test_racing_processes_agree_and_a_later_one_needs_no_toolchain(folder):
    racers = [start(GRADIENT) for _ in range(3)]
    assert list(map(output_of, racers)) == ["12.0"] * 3
    assert len(libraries(folder)) == 1
    assert all(path.is_file() for path in folder.iterdir())
    assert run(GRADIENT, CC="no-such-compiler") == "12.0"


def test_a_process_killed_while_writing_leaves_nothing_once_another_compiles(folder, temporary):
    victim = start(f"""
        import os, pathlib, signal

        def die_half_way(path, target):
            if path.suffix == ".so":
                os.truncate(path, 1000)
                os.kill(os.getpid(), signal.SIGKILL)

        pathlib.Path.replace = die_half_way
        {GRADIENT}
    """)
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL
    assert not libraries(folder)
    [partial], [work] = folder.glob("phg_work_*"), temporary.iterdir()
    assert cube_slope() == 12
    assert not partial.exists() and not work.exists()


def test_work_folders_in_use_stay_and_another_machines_go_after_a_day(folder):
    recent, old = (folder / f"phg_work_elsewhere_{name}" for name in "ab")
    recent.mkdir(parents=True)
    old.mkdir()
    os.utime(old, (0, 0))
    with folders.work_folder(folder) as in_use:
        run(GRADIENT)
        assert set(folder.glob("phg_work_*")) == {recent, in_use}


@pytest.mark.parametrize(
    ("owner", "step"),
    [(children, "ask_workers"), (children, "run"), (os, "replace"), (os, "utime")],
)
def test_the_cache_may_be_deleted_at_any_step(folder, monkeypatch, owner, step):
    original = getattr(owner, step)

    def delete_first(*args):
        shutil.rmtree(folder, ignore_errors=True)
        return original(*args)

    monkeypatch.setattr(owner, step, delete_first)
    assert cube_slope() == 12


def failing(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))


def test_a_cache_that_cannot_be_made_is_reported_once_and_done_without(folder):
    folder.write_text("a file")
    process = start(f"{GRADIENT}; print(phg.grad(np.sin)(0.0))")
    output, errors = process.communicate()
    assert output.split() == ["12.0", "1.0"]
    assert errors.count("PYHALGRAD_CACHE_DIR") == 1


def test_a_full_cache_keeps_no_partial_file(folder, monkeypatch):
    write = Path.write_bytes

    def fill_up(path, data):
        is_cached = folder in path.parents
        write(path, data[:100] if is_cached else data)
        if is_cached:
            failing(errno.ENOSPC)()

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert cube_slope() == 12
    assert not list(folder.iterdir())


def test_a_read_only_cache_still_serves(folder, monkeypatch):
    assert cube_slope() == 12
    monkeypatch.setenv("CC", "no-such-compiler")
    for name in ("utime", "mkdir"):
        monkeypatch.setattr(os, name, failing(errno.EROFS))
    assert cube_slope() == 12


def test_a_user_with_no_home_can_compile(folder, monkeypatch, tmp_path):
    for name in ("PYHALGRAD_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError))
    monkeypatch.chdir(tmp_path)
    assert cube_slope() == 12


def test_without_a_temporary_folder_the_cache_is_one(folder, temporary, monkeypatch):
    temporary.rmdir()
    assert cube_slope() == 12
    monkeypatch.setenv("PYHALGRAD_CACHE_DIR", os.devnull)
    with pytest.raises(CompileError, match="PYHALGRAD_CACHE_DIR or TMPDIR"):
        cube_slope()


def test_a_full_temporary_folder_is_passed_over(folder, temporary, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda p: mock.Mock(free=1e9 * (p != temporary)))
    with cache.work_folder() as work:
        assert work.parent == folder


def test_a_cache_mounted_noexec_is_loaded_through_a_copy(folder, tmp_path, monkeypatch):
    load, noexec = ctypes.CDLL, folder

    def refusing(path):
        if Path(path).is_relative_to(noexec):
            raise OSError(f"{path}: failed to map segment from shared object")
        return load(path)

    monkeypatch.setattr(ctypes, "CDLL", refusing)
    assert cube_slope() == 12
    with mock.patch.dict(os.environ, CC="no-such-compiler"):
        assert cube_slope() == 12
    noexec = tmp_path
    with pytest.raises(CompileError, match=r"noexec.*PYHALGRAD_CACHE_DIR"):
        cube_slope()


def test_the_published_library_is_the_one_loaded_and_is_never_replaced(folder, tmp_path):
    """NFS cannot remove a folder whose file is loaded, nor keep a replaced file for others."""
    assert cube_slope() == 12
    [library] = libraries(folder)
    (tmp_path / library.name).write_bytes(b"a racing process's build")
    cache.publish(tmp_path / library.name)
    assert f"{library}\n" in Path("/proc/self/maps").read_text()


def test_a_tilde_is_the_home_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYHALGRAD_CACHE_DIR", "~/x")
    assert cube_slope() == 12
    assert libraries(tmp_path / "x")


@pytest.mark.parametrize("text", ["1GB", "-1", "nan"])
def test_a_bad_bound_is_named_and_drops_nothing(folder, monkeypatch, text):
    folder.mkdir()
    (folder / "phg_kept.so").write_text("kept")
    monkeypatch.setenv("PYHALGRAD_CACHE_MB", text)
    with pytest.raises(ValueError, match=f"PYHALGRAD_CACHE_MB.*{text}"):
        cube_slope()
    assert libraries(folder)


@pytest.mark.parametrize(
    ("script", "message"), [("echo oops", "stopped.*oops"), ("kill -9 $$", "killed.*memory")]
)
def test_a_worker_that_dies_is_a_compile_error(script, message):
    with pytest.raises(CompileError, match=message):
        children.ask_workers(["sh", "-c", script], {}, ["a request" * 20_000] * 3, 3)


def test_damaged_files_are_compiled_again(folder):
    assert cube_slope() == 12
    for path in folder.iterdir():
        os.truncate(path, path.stat().st_size // 2)
    assert run(GRADIENT) == "12.0"


def test_a_changed_generator_is_noticed(folder, tmp_path):
    path = tmp_path / "generator.py"
    for factor in (2, 3):
        path.write_text(GENERATOR.format(factor))
        assert phg.operator(load_generators(path)["cached"])(1.0) == factor
    assert len(libraries(folder)) == 2


def test_a_changed_compiler_or_cpu_is_noticed(folder):
    assert cube_slope() == 12
    with mock.patch.object(cache, "compiler_version", lambda: b"another"):
        assert cube_slope() == 12
    assert len(libraries(folder)) == 2
    symbols = {programs.program_symbol("a program", target) for target in host_targets()}
    assert len(symbols) == len(host_targets())


def test_the_files_used_least_recently_go_first(folder, monkeypatch):
    monkeypatch.setenv("PYHALGRAD_CACHE_MB", "1")
    folder.mkdir()
    for age, name in enumerate(["phg_new.so", "phg_middle.so", "phg_used.so", "notes.txt"]):
        (folder / name).write_bytes(bytes(400_000))
        os.utime(folder / name, (1000 - age, 1000 - age))
    cache.find("phg_used.so")
    cache.prune()
    assert {path.name for path in folder.iterdir()} == {"phg_new.so", "phg_used.so", "notes.txt"}


def test_a_bound_of_nothing_still_works(folder, monkeypatch):
    monkeypatch.setenv("PYHALGRAD_CACHE_MB", "0")
    assert cube_slope() == 12
    assert not list(folder.iterdir())


def test_a_missing_toolchain_is_named(folder, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(CompileError, match=r"C toolchain.*no-such-compiler"):
        pointwise(lambda a: a * 17)(np.ones(3))
