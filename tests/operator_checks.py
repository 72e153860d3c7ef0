"""Comparisons that the operators' tests share."""

import functools

import numpy as np
from operator_cases import CASES, oracle

import pyhalgrad as phg
from pyhalgrad import filters


def bound(name, options=None):
    """The operator with its options fixed, by default to its case's."""
    options = CASES[name].options if options is None else options
    return functools.partial(getattr(filters, name), **options)


def cotangent_for(output):
    return np.random.default_rng(7).uniform(-1, 1, np.shape(output)).astype(output.dtype)


def output_and_gradients(f, arguments, cotangent=None):
    """The output under the key "output", then each argument's gradient under its name."""
    output, pullback = phg.vjp(f, *arguments.values())
    gradients = pullback(cotangent_for(output) if cotangent is None else cotangent)
    return {"output": output, **dict(zip(arguments, gradients, strict=True))}


def assert_close(actual, expected, tolerance, label="", floor=0.0):
    """Within `tolerance` in relative L2 error, where a norm counts as at least `floor`."""
    assert np.shape(actual) == np.shape(expected), label
    error = np.linalg.norm(np.ravel(np.float64(actual) - expected))
    scale = max(np.linalg.norm(np.ravel(expected)), floor)
    assert error <= tolerance * scale, f"{label}: error {error:.3g} against a norm of {scale:.3g}"


def assert_same_results(actual, expected, tolerance=1e-4):
    for key, value in expected.items():
        assert_close(actual[key], value, tolerance, key, floor=0.1)


def assert_matches_oracle(name, arguments, options, tolerances=(1e-5, 1e-3)):
    found = output_and_gradients(bound(name, options), arguments)
    output, (first, *_) = found.pop("output"), arguments.values()
    expected, pullback = oracle(name, arguments, options)
    assert output.dtype == first.dtype
    # In a one-pixel image many derivatives are 0, and their error is that of the terms that cancel.
    assert_close(output, expected, tolerances[0], f"output at {first.shape}", floor=0.1)
    for key, gradient in pullback(cotangent_for(output)).items():
        assert_close(found[key], gradient, tolerances[1], f"{key} at {first.shape}", floor=0.1)
