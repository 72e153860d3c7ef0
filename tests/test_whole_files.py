"""A file is written whole or not at all, and nothing is left beside it."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyhalgrad.files import whole_files
from pyhalgrad.files.whole_files import replacing

KILLED = """
import os, pathlib, runpy, sys
module, path, number, when, flag = sys.argv[1:]
os.O_TMPFILE = int(flag)
die = lambda *_: os.kill(os.getpid(), int(number))
os.replace = die
with runpy.run_path(module)["replacing"](pathlib.Path(path)) as file:
    file.write(b"new")
    file.flush()
    if when == "writing":
        die()
"""


@pytest.fixture(params=["nameless files", "none, as on NFS"])
def path(request, tmp_path, monkeypatch):
    if request.param != "nameless files":  # Opening the folder then fails, as it does there.
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    (tmp_path / "a.bin").write_bytes(b"old")
    return tmp_path / "a.bin"


def contents(path):
    return {found.name: found.read_bytes() for found in path.parent.iterdir()}


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError, MemoryError])
def test_an_error_leaves_the_old_file_alone(path, error):
    with pytest.raises(error), replacing(path) as file:
        file.write(b"new")
        raise error
    assert contents(path) == {"a.bin": b"old"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("when", ["writing", "renaming"])
def test_a_kill_leaves_nothing_that_outlasts_the_next_write(path, number, when):
    words = [whole_files.__file__, path, int(number), when, os.O_TMPFILE]
    assert subprocess.run([sys.executable, "-c", KILLED, *map(str, words)]).returncode == -number
    assert path.read_bytes() == b"old"
    if when == "writing" and os.O_TMPFILE != os.O_DIRECTORY:
        assert contents(path) == {"a.bin": b"old"}
    with replacing(path) as file:
        file.write(b"newer")
    assert contents(path) == {"a.bin": b"newer"}


def test_writers_of_one_path_do_not_mix(path):
    def write(byte):
        with replacing(path) as file:
            for _ in range(4):
                file.write(bytes([byte]) * 1000)
                file.flush()
        found = path.read_bytes()
        return found == found[:1] * 4000

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write, range(60)))
    assert list(contents(path)) == ["a.bin"]
