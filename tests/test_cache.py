"""The disk cache: races, kills, changes that it must notice, and its size bound."""

import os
import signal
from unittest import mock

import numpy as np
import pytest
from pipelines import pointwise
from processes import output_of, run, start

import pyhalgrad as phg
from pyhalgrad.backend.compile import CompileError
from pyhalgrad.backend.generators import load_generators
from pyhalgrad.runtime import cache, programs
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


def test_a_process_killed_while_writing_leaves_nothing_that_is_used(folder):
    victim = start(f"""
        import os, signal

        def die_half_way(file):
            if ".so" in os.readlink(f"/proc/self/fd/{{file}}"):
                os.ftruncate(file, 1000)
                os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = die_half_way
        {GRADIENT}
    """)
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL
    assert not libraries(folder)
    [abandoned] = folder.glob("phg_work_*")
    os.utime(abandoned, (0, 0))
    assert cube_slope() == 12
    assert not abandoned.exists()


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
