"""Arithmetic: dead branches, singular points and Halide's functions."""

import halide as hl
import numpy as np
import pytest
from pipelines import define, x, y

from .cases import Cases, H, W, like
from .check import check

CASES = Cases()


# Dead branches and singular points

CASES.at_points("select_dead_sqrt", lambda a: hl.select(a > 0, hl.sqrt(a), like(a, 0)), [-1, 4])
CASES.at_points(
    "select_dead_log",
    lambda a: hl.select(a > 0, hl.log(a), like(a, 0)),
    [0, -1, 4],
    want={"a": [0, 0, 0.25]},
)
CASES.at_points(
    "select_dead_div",
    lambda a, b: hl.select(b != 0, a / b, like(a, 0)),
    [1, 1],
    [0, 2],
    want={"a": [0, 0.5], "b": [0, -0.25]},
)
CASES.at_points(
    "select_dead_pow_srgb",
    lambda a: hl.select(a > 0.125, hl.pow(a, like(a, 0.5)), a * 2),
    [0, -1, 4],
)
CASES.at_points(
    "select_dead_exp_overflow", lambda a: hl.select(a < 20, hl.log(1 + hl.exp(a)), a), [200, 1]
)
CASES.at_points("select_log_live_branch", lambda a: hl.select(a > 0, hl.log(a) * a, a), [2, 4, 0.5])


@CASES.add
def select_dead_in_other_func(c):
    c.ones = True
    a = c.buffer("a", data=[-1, 4])
    s = define(hl.sqrt(a[x]), x)
    return define(hl.select(a[x] > 0, s[x], c.const(0)), x), (2,)


CASES.at_points("max_then_log", lambda a: hl.max(hl.log(a), like(a, -4)), [2, 4, 0.5])
CASES.at_points("sqrt_of_max0", lambda a: hl.sqrt(hl.max(a, 0)), [-1, 4])
CASES.at_points("sqrt_at_0", lambda a: hl.sqrt(a), [0, 4], want={"a": [0, 0.25]})
CASES.at_points("pow_2.5_at_0", lambda a: hl.pow(a, like(a, 2.5)), [0, 4], want={"a": [0, 20]})
CASES.at_points(
    "pow_wrt_exponent_at_0",
    lambda a, b: hl.pow(a, b),
    [0, 1],
    [2, 2],
    want={"a": [0, 2], "b": [0, 0]},
)
CASES.at_points("pow_int_negative_base", lambda a: hl.pow(a, 3), [-2, 0, 1])
CASES.at_points("abs_at_0", lambda a: hl.abs(a), [0, -1, 1], want={"a": [0, -1, 1]})
CASES.at_points(
    "hypot_at_0", lambda a, b: hl.hypot(a, b), [0, 3], [0, 4], want={"a": [0, 0.6], "b": [0, 0.8]}
)
CASES.at_points(
    "atan2_at_0",
    lambda a, b: hl.atan2(a, b),
    [0, 3],
    [0, 4],
    want={"a": [0, 0.16], "b": [0, -0.12]},
)
CASES.at_points("tanh_large", lambda a: hl.tanh(a), [100, 1])
CASES.at_points("sigmoid_large_negative", lambda a: 1 / (1 + hl.exp(-a)), [-100, 1])
CASES.at_points("min_tie", lambda a, b: hl.min(a, b), [1, 1], [1, 2])
CASES.at_points("max_tie", lambda a, b: hl.max(a, b), [1, 1], [1, 2])
CASES.at_points("max_tie_same_value", lambda a: hl.max(a, 2 * a - 1) + 0 * a, [1, 3])
CASES.at_points(
    "clamp_tie", lambda a: hl.clamp(a, 0, 1), [0, 1, 0.5, 2], want={"a": [0.5, 0.5, 1, 0]}
)
CASES.at_points("float_mod_negative", lambda a, b: a % b, [-2.5, 2.5], [0.75, 0.75])

# Intrinsics

CASES.pointwise(
    "trig_mix",
    lambda a, b: (
        hl.tan(a)
        + hl.asin(a) * hl.acos(b)
        + hl.atan(a)
        + hl.sinh(a) * hl.cosh(b)
        + hl.asinh(a)
        + hl.acosh(1 + b)
        + hl.atanh(a)
        + hl.atan2(a, b)
        + hl.hypot(a, b)
        + hl.pow(a, b)
    ),
)
CASES.pointwise("lerp", lambda a, b: hl.lerp(a, b, a * b))
CASES.pointwise("mux", lambda a, b: hl.mux(x % 3, [a, b, a * b]))
CASES.pointwise("absd", lambda a, b: hl.absd(a, b))
CASES.pointwise("strict_float", lambda a, b: hl.strict_float(a * b + a))
CASES.pointwise("likely", lambda a: hl.likely(a) * a)
CASES.pointwise(
    "unsafe_promise_clamped_value",
    lambda a: hl.unsafe_promise_clamped(a, like(a, 0), like(a, 1)) * 2,
)
CASES.pointwise("require", lambda a: hl.require(a > 0, a * a))
CASES.pointwise("memoize_tag", lambda a: hl.memoize_tag(a * a, 1))
CASES.pointwise("fract", lambda a: hl.fract(a * 5))
CASES.pointwise("floor", lambda a: hl.floor(a * 5) * a)
CASES.pointwise("round", lambda a: hl.round(a * 5) * a)
CASES.pointwise("cast_through_i32", lambda a: like(a, hl.i32(a * 5)) * a)
CASES.pointwise("cast_through_u8_sat", lambda a: like(a, hl.u8_sat(a * 255)) * a)
CASES.pointwise("is_nan_guard", lambda a: hl.select(hl.is_nan(a), like(a, 0), a * a))


@pytest.mark.parametrize("name", CASES)
def test_arithmetic_conforms(name):
    check(CASES[name])


# These exist only in float32, where differences are too coarse, so each comes with its slope.
APPROXIMATIONS = {
    "fast_exp": (hl.fast_exp, np.exp),
    "fast_log": (hl.fast_log, lambda a: 1 / a),
    "fast_pow": (lambda a: hl.fast_pow(a, 2.5), lambda a: 2.5 * a**1.5),
    "fast_sin": (hl.fast_sin, np.cos),
    "fast_inverse": (hl.fast_inverse, lambda a: -1 / a**2),
    "fast_inverse_sqrt": (hl.fast_inverse_sqrt, lambda a: -0.5 * a**-1.5),
    "erf": (hl.erf, lambda a: 2 / np.pi**0.5 * np.exp(-a * a)),
}


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_an_approximation_has_its_functions_slope(name):
    function, slope = APPROXIMATIONS[name]

    def build(c):
        a = c.buffer("a", W, H, lo=-2, hi=2) if name == "erf" else c.buffer("a", W, H)
        c.ones, c.want = True, {"a": slope(np.float64(c.values["a"]))}
        return define(function(a[x, y])), (W, H)

    check(build, reference_bits=32, tolerance=2e-3)
