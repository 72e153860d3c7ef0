"""Drive CMake, and call what it built: Python in a process of its own, and C through ctypes."""

import ctypes
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def run(*command, cwd=None, fails=False, **variables):
    """The command's output, with runs of white space as one space, since CMake wraps its lines."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("HL_JIT_TARGET", "MAKEFLAGS")}
    environment = inherited | {key: str(value) for key, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, **pipes)
    assert bool(result.returncode) == fails, result.stdout
    return " ".join(result.stdout.split())


def configure(source, build, *options, fails=False):
    python = f"-DPython_EXECUTABLE={sys.executable}"
    return run(CMAKE, "-S", source, "-B", build, python, *options, fails=fails)


def build(folder, **settings):
    return run(CMAKE, "--build", folder, **settings)


def python(folders, code, scratch, **variables):
    """Imports from `folders` go before an editable install's. The kernel cache starts empty."""
    preamble = (
        "import importlib.machinery, sys\n"
        f"sys.path[:0] = {list(map(str, folders))!r}\n"
        "sys.meta_path.insert(0, importlib.machinery.PathFinder)\n"
        "import numpy as np, pyhalgrad as phg\n"
    )
    script = preamble + textwrap.dedent(code)
    return run(sys.executable, "-c", script, cwd=scratch, PYHALGRAD_CACHE_DIR=scratch, **variables)


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_uint64),
        ("device_interface", ctypes.c_void_p),
        ("host", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("dimensions", ctypes.c_int32),
        ("dim", ctypes.POINTER(ctypes.c_int32)),
        ("padding", ctypes.c_void_p),
    )


def _argument(value):
    """An array's axes are reversed, as in Halide; a 0-d array is a pointer to its number."""
    if not isinstance(value, np.ndarray):
        return ctypes.c_float(value) if isinstance(value, float) else value
    if not value.ndim:
        return ctypes.c_void_p(value.ctypes.data)
    axes = zip(value.shape[::-1], value.strides[::-1], strict=True)
    dims = [n for extent, stride in axes for n in (0, extent, stride // value.itemsize, 0)]
    type = "iuf".index(value.dtype.kind), 8 * value.itemsize, 1
    dim = (ctypes.c_int32 * len(dims))(*dims)
    return ctypes.pointer(_Buffer(0, None, value.ctypes.data, 0, *type, value.ndim, dim))


class Library:
    """A module's static library. Its functions give their status and their message."""

    def __init__(self, folder, name):
        shared = folder / f"lib{name}_for_tests.so"
        archive = ("-Wl,--whole-archive", folder / f"lib{name}.a", "-Wl,--no-whole-archive")
        run(
            "cc", "-shared", *archive, "-Wl,--no-undefined", "-lm", "-pthread", "-ldl", "-o", shared
        )
        self.library = ctypes.CDLL(str(shared))
        self.error = self.library[f"{name}_error"]
        self.error.restype = ctypes.c_char_p

    def __getattr__(self, name):
        return lambda *args: (self.library[name](*map(_argument, args)), self.error().decode())
