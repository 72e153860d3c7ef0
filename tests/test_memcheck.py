"""memcheck.py catches an overrun of one element, and the filters have none."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SETUP = """
import numpy as np, pyhalgrad as phg
from numpy.lib.stride_tricks import as_strided
from pyhalgrad import compile
from pyhalgrad.runtime import buffers

def one_short(make):
    return lambda shape, dtype: as_strided(make((shape[0] - 1,), dtype), shape)

SHORT_BUFFERS = '''#include "runtime.h"
static int short_allocate(phg_call *c, phg_buffer *b, int t, int r, const int64_t *box, void *k) {
    int status = phg_allocate(c, b, t, r, box, k);
    if (!k) phg_give_back(b->block), b->raw.host = b->block = phg_take(c->values[0] - 4);
    return status;
}
'''
a, write = np.ones(50_000, np.float32), compile.write_driver
"""
PLANTS = {
    "nothing": "",
    "an argument": "a = one_short(np.ones)(a.shape, a.dtype)",
    "a result": "buffers.empty = one_short(buffers.empty)",
    "an intermediate": "compile.write_driver = "
    "lambda *x: SHORT_BUFFERS + write(*x).replace('phg_allocate', 'short_allocate')",
}


def memcheck(code):
    command = [sys.executable, "memcheck.py", "-c", code]
    return subprocess.run(command, cwd=HERE, capture_output=True, text=True)


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_overrun_is_caught(plant, tmp_path, monkeypatch):
    monkeypatch.setenv("PYHALGRAD_CACHE_DIR", str(tmp_path))
    result = memcheck(f"{SETUP}{PLANTS[plant]}\nphg.jit(lambda a: a * (a[:1] / a.sum()))(a)")
    if plant == "nothing":
        assert result.returncode == 0, result.stderr
    else:
        assert result.returncode and "heap-buffer-overflow" in result.stderr


@pytest.mark.slow
def test_filters_stay_in_bounds_with_nan_and_huge_values():
    result = memcheck("import test_robustness; test_robustness.exercise()")
    assert result.returncode == 0, result.stderr
