"""One checklist for every built-in operator.

Each new combination of operator, type, layout and derivative compiles, while sizes and values are
free. So every operator runs on its usual channels in float32, and each other check runs by default
on a few; `pytest -m slow` runs it on the rest.
"""

import inspect
from contextlib import nullcontext

import numpy as np
import pytest
from operator_cases import CASES, IMAGES, has_channels
from operator_checks import (
    assert_matches_oracle,
    assert_same_results,
    bound,
    cotangent_for,
    output_and_gradients,
)

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.target import chosen_target

SIZES = [(1, 1), (1, 7), (5, 1), (2, 3), (19, 26), (37, 131)]
every_operator = pytest.mark.parametrize("name", CASES)


def param(*values, quick):
    label = "-".join(",".join(map(str, v.values())) if type(v) is dict else str(v) for v in values)
    return pytest.param(*values, id=label, marks=() if quick else pytest.mark.slow)


def slow_but_for(*quick):
    return pytest.mark.parametrize("name", [param(name, quick=name in quick) for name in CASES])


def with_images(arguments, change):
    return {key: change(value) if key in IMAGES else value for key, value in arguments.items()}


def test_every_operator_has_a_case():
    assert sorted(filters.__all__) == sorted(CASES)


@every_operator
def test_output_and_gradients_match_float64_pytorch_at_every_size(name):
    for size in SIZES:
        assert_matches_oracle(name, CASES[name].arguments(*size), CASES[name].options)


def assert_matches_library(name, options, channels=None):
    case = CASES[name]
    output = bound(name, options)(*case.arguments(19, 26, channels).values())
    expected = case.library(**case.arguments(19, 26, channels, dtype=np.float64), **options)
    inner = (slice(case.margin, -case.margin),) * 2 if case.margin else ()
    np.testing.assert_allclose(output[inner], np.asarray(expected)[inner], atol=case.tolerance)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.library])
def test_output_matches_another_library(name):
    assert_matches_library(name, CASES[name].options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        param(name, options, quick=name in ("convolve", "box_filter", "dilate", "resize"))
        for name, case in CASES.items()
        for options in case.variants
    ],
)
def test_other_options_match(name, options):
    for size in SIZES:
        assert_matches_oracle(name, CASES[name].arguments(*size), options)
    if CASES[name].library:
        assert_matches_library(name, options)


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        param(name, channels, quick=name == "guided_filter" and channels == 1)
        for name, case in CASES.items()
        for channels in case.channels[1:]
    ],
)
def test_other_channel_counts_match(name, channels):
    for size in SIZES:
        assert_matches_oracle(name, CASES[name].arguments(*size, channels), CASES[name].options)


@slow_but_for("tone_curve", "warp_homography")
def test_float64_is_computed_in_float64(name):
    arguments = CASES[name].arguments(19, 26, dtype=np.float64)
    assert_matches_oracle(name, arguments, CASES[name].options, tolerances=(1e-6, 1e-6))


@slow_but_for("tone_curve", "warp_homography", "total_variation")
def test_derivatives_match_differences_to_second_order(name):
    arguments = CASES[name].arguments(6, 7, dtype=np.float64)
    phg.check_grads(bound(name), tuple(arguments.values()), order=2)


@every_operator
@pytest.mark.parametrize("level", [0.0, 1.0, 0.37])
def test_flat_images_have_finite_gradients(name, level):
    arguments = with_images(CASES[name].arguments(19, 26), lambda v: np.full_like(v, level))
    for key, value in output_and_gradients(bound(name), arguments).items():
        assert np.isfinite(value).all(), key


@every_operator
def test_wild_values_leave_the_next_call_unharmed(name):
    arguments = CASES[name].arguments(19, 26)
    before = output_and_gradients(bound(name), arguments)
    for key in (key for key, value in arguments.items() if np.ndim(value)):
        for wild in (np.nan, np.inf, -np.inf, 3e38, -1e12):
            spoilt = arguments[key].copy()
            spoilt.flat[::5] = wild
            is_refused = name in ("bilateral_grid", "local_laplacian") and np.isfinite(wild)
            with pytest.raises(ValueError, match="within") if is_refused else nullcontext():
                found = output_and_gradients(bound(name), {**arguments, key: spoilt})
                assert np.shape(found["output"]) == np.shape(before["output"])
    is_atomic = (target := chosen_target()) and target.device  # A GPU adds in any order.
    after = output_and_gradients(bound(name), arguments)
    assert_same_results(after, before, tolerance=1e-6 if is_atomic else 0)


@every_operator
def test_parameters_have_defaults(name):
    parameters = inspect.signature(getattr(filters, name)).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty]
    assert set(required) <= {*IMAGES, "grid"}


def strided(array):
    """The same values, flipped and with gaps in memory."""
    room = np.full([2 * n for n in array.shape], np.nan, array.dtype)
    view = room[(slice(None, None, -2),) * array.ndim]
    view[...] = array
    return view


@slow_but_for("convolve", "lut3d", "warp", "mse")
@pytest.mark.parametrize("rearrange", [strided, np.asfortranarray])
def test_memory_order_changes_nothing(name, rearrange):
    arguments = CASES[name].arguments(19, 26)
    moved = {key: rearrange(v) if np.ndim(v) else v for key, v in arguments.items()}
    f = bound(name)
    assert_same_results(output_and_gradients(f, moved), output_and_gradients(f, arguments))


@slow_but_for("demosaic", "warp")
def test_channels_first_is_channels_last_transposed(name):
    def planar(values):
        return {
            key: np.moveaxis(v, 2, 0).copy() if has_channels(key, v) else v
            for key, v in values.items()
        }

    arguments = CASES[name].arguments(19, 26)
    expected = output_and_gradients(bound(name), arguments)
    cotangent = planar({"output": cotangent_for(expected["output"])})["output"]
    f = bound(name, {**CASES[name].options, "channel_axis": 0})
    assert_same_results(output_and_gradients(f, planar(arguments), cotangent), planar(expected))


@slow_but_for("color_matrix", "resize", "l1")
def test_a_batch_is_its_images_one_by_one(name):
    """The parameters are shared, so their gradients add up."""
    first, second = (CASES[name].arguments(19, 26, seed=seed) for seed in (0, 1))
    second = {key: (second if key in IMAGES else first)[key] for key in first}
    batch = {k: np.stack([v, second[k]]) if k in IMAGES else v for k, v in first.items()}
    one, two = (output_and_gradients(bound(name), single) for single in (first, second))
    expected = {k: np.stack([v, two[k]]) if k in IMAGES else v + two[k] for k, v in one.items()}
    cotangent = np.stack([cotangent_for(one["output"])] * 2)
    assert_same_results(output_and_gradients(bound(name), batch, cotangent), expected)


@slow_but_for("srgb_decode")
def test_uint8_is_scaled_to_the_unit_range(name):
    arguments = CASES[name].arguments(19, 26)
    key = next(iter(arguments))
    pixels = np.uint8(arguments[key].clip(0, 1) * 255)
    output = bound(name)(*{**arguments, key: pixels}.values())
    expected = bound(name)(*{**arguments, key: pixels / np.float32(255)}.values())
    assert output.dtype == np.float32
    np.testing.assert_allclose(output, expected, atol=5e-5)
