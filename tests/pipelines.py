"""Shorthand for the tests that write small Halide pipelines."""

import contextlib

import halide as hl
import numpy as np
import pytest
from interpreter import interpreted

import pyhalgrad as phg

x, y, c = hl.vars("x y c")


def define(value, *variables, name="f"):
    f = hl.Func(name)
    f[variables or (x, y)] = value
    return f


def pointwise(formula, type=None, **options):
    """An operator on vectors, with one input for each of `formula`'s arguments."""
    names = formula.__code__.co_varnames[: formula.__code__.co_argcount]
    inputs = [hl.ImageParam(type or hl.Float(32), 1, name) for name in names]
    result = define(formula(*(a[x] for a in inputs)), x, name="result")
    return phg.operator(result, inputs=inputs, **options)


def slopes(f, *args):
    """Each argument's elementwise slope, once forward mode has agreed with reverse."""
    args = [np.asarray(a, np.float32) if isinstance(a, list) else a for a in args]

    @phg.jit
    def both(*args):
        output, pullback = phg.vjp(f, *args)
        units = [[np.full_like(a, a is b) for a in args] for b in args]
        return pullback(np.ones_like(output)), tuple(phg.jvp(f, args, u)[1] for u in units)

    reverse, forward = both(*args)
    np.testing.assert_allclose(reverse, forward, rtol=1e-5, equal_nan=False)
    return reverse


@pytest.fixture
def interpreter():
    with interpreted():
        yield


@pytest.fixture(params=["interpreted", pytest.param("compiled", marks=pytest.mark.slow)])
def either(request):
    """For what the front end decides alone: compiled code is tried only among the slow tests."""
    with interpreted() if request.param == "interpreted" else contextlib.nullcontext():
        yield
