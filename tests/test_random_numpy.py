"""A few of the random NumPy programs. `python tests/random_numpy.py FIRST END` runs any others."""

import re

import numpy as np
import pytest
import random_numpy

from pyhalgrad.tracing import formulas
from pyhalgrad.tracing.functions import FUNCTIONS


@pytest.mark.parametrize("seed", range(24))
def test_compiled_programs_match_numpy(seed):
    random_numpy.check(seed)


@pytest.mark.parametrize("first", range(24, 424, 100))
def test_interpreted_programs_match_numpy(first):
    for seed in range(first, first + 100):
        random_numpy.check(seed, compiled=False)


def test_the_programs_draw_on_every_function():
    text = " ".join(call for calls in random_numpy.CALLS.values() for call in calls)
    ufuncs = [name for name in formulas.ELEMENTWISE if type(getattr(np, name, None)) is np.ufunc]
    names = {*ufuncs, *(function.__name__ for function in FUNCTIONS)}
    assert names <= set(re.findall(r"\w+", text))


@pytest.mark.parametrize(
    ("name", "fault"),
    [("subtract", lambda a, b: b - a), ("negative", lambda a: a)],
)
def test_a_planted_fault_is_found(monkeypatch, name, fault):
    monkeypatch.setitem(formulas.ELEMENTWISE, name, fault)
    with pytest.raises(AssertionError):
        for seed in range(100):
            random_numpy.check(seed, compiled=False)
