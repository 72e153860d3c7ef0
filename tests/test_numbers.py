"""Floats as IEEE 754 and NumPy have them, and integers that wrap or raise."""

import halide as hl
import numpy as np
import pytest
from scipy import special

import pyhalgrad as phg
from pyhalgrad.ir.simplify import apply
from pyhalgrad.ir.types import LIBRARY, ROUNDINGS, Op
from pyhalgrad.tracing import arrays
from pyhalgrad.tracing.values import lift

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

x, y = hl.vars("x y")
REALS = [np.float32, np.float64]
BINARY = {Op.POW, Op.ATAN2, Op.HYPOT, Op.FMOD}
SPECIAL = [0, -0.0, 1, -1, 2, -2, 0.5, 3, -3, np.inf, -np.inf, np.nan]


def elementwise(values, *arguments):
    """Each of `values(*exprs)`, from one pipeline over 1-D arrays."""
    types = {"f": hl.Float, "i": hl.Int, "u": hl.UInt}
    inputs = [
        hl.ImageParam(types[a.dtype.kind](8 * a.itemsize), 1, f"a{i}")
        for i, a in enumerate(arguments)
    ]
    f = hl.Func("f")
    f[x] = tuple(values(*(p[x] for p in inputs)))
    return phg.operator(f, inputs=inputs)(*arguments)


def samples(real, rng):
    """Every size of number that the type has, the special ones, and many of an ordinary size."""
    info = np.finfo(real)
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 4000))
    ordinary = [rng.uniform(-s, s, 4000) for s in (1.1, 12, 1.2 * np.log(info.max))]
    return np.concatenate([sizes * rng.choice([-1, 1], 4000), *ordinary]).astype(real)


def library(monkeypatch, ops, a, b):
    for op in ops:
        monkeypatch.setitem(arrays.ELEMENTWISE, f"ir_{op}", lambda *v, op=op: apply(op, *v))

    def all_of_them(a, b):
        return [
            arrays.elementwise(f"ir_{op}", [lift(a), lift(b)][: 1 + (op in BINARY)], a.dtype)
            for op in ops
        ]

    return dict(zip(ops, phg.jit(all_of_them)(a, b), strict=True))


@pytest.mark.parametrize("real", REALS)
def test_functions_are_within_a_few_units_in_the_last_place(monkeypatch, real):
    rng = np.random.default_rng(0)
    pairs = [v.ravel() for v in np.meshgrid(real(SPECIAL), real(SPECIAL))]
    a = np.concatenate([pairs[0], samples(real, rng), samples(real, rng)])
    b = np.concatenate([pairs[1], samples(real, rng), rng.permutation(samples(real, rng))])
    errors = {}
    for op, got in library(monkeypatch, sorted(LIBRARY), a, b).items():
        wide = np.float64 if real is np.float32 or op is Op.ERF else np.longdouble
        exact = special.erf if op is Op.ERF else getattr(np, "rint" if op is Op.ROUND else op)
        wanted = exact(*[wide(a), wide(b)][: 1 + (op in BINARY)])
        finite = np.isfinite(real(wanted))
        np.testing.assert_array_equal(got[~finite], real(wanted)[~finite], op)
        units = np.abs(got - wanted)[finite] / np.abs(np.spacing(real(wanted)[finite]))
        errors[op] = float(units.max())
    allowed = dict.fromkeys([*ROUNDINGS, Op.FMOD], 0) | {Op.ERF: 16}
    assert {op: n for op, n in errors.items() if not n <= allowed.get(op, 5)} == {}


@pytest.mark.parametrize("real", REALS)
def test_functions_are_exact_where_the_result_is_a_simple_number(monkeypatch, real):
    n = np.arange(-20, 21).astype(real)
    k = np.abs(n) % 11
    cases = {
        Op.LOG2: (2**n, n, n),
        Op.EXP2: (n, n, 2**n),
        Op.LOG10: (10**k, n, k),
        Op.CBRT: (n**3, n, n),
        Op.POW: (k, k % 5, k ** (k % 5)),
        Op.HYPOT: (5 * n, 12 * n, 13 * np.abs(n)),
    }
    a, b, wanted = (np.concatenate(column) for column in zip(*cases.values(), strict=True))
    found = library(monkeypatch, sorted(LIBRARY), a, b)
    for i, op in enumerate(cases):
        part = slice(i * len(n), (i + 1) * len(n))
        np.testing.assert_array_equal(found[op][part], wanted[part], op)


def as_written(a, b, select, minimum, maximum, real):
    return [
        1 - a + real(1e-8),
        (a + real(1e8)) - real(1e8),
        a - a,
        a / a,
        a * real(0),
        real(0) / a,
        a * b / b,
        a / 3,
        minimum(a, b),
        maximum(b, a),
        maximum(a, real(0)),
        minimum(real(1), a),
        *(select(test, real(1), real(0)) for test in (a <= b, a >= b, a < b, a == a, a != b)),
        select(a > 0, real(0), real(1)),
    ]


@pytest.mark.parametrize(("real", "cast"), [(np.float32, hl.f32), (np.float64, hl.f64)])
def test_arithmetic_happens_as_written_and_nan_goes_where_it_does_in_numpy(real, cast):
    values = real([*SPECIAL, *np.random.default_rng(0).normal(size=20)])
    a, b = (v.ravel() for v in np.meshgrid(values, values))

    def number(value):
        return cast(float(np.float32(value)))

    got = elementwise(lambda a, b: as_written(a, b, hl.select, hl.min, hl.max, number), a, b)
    wanted = as_written(a, b, np.where, np.minimum, np.maximum, lambda v: real(np.float32(v)))
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("shape", [(3, 5), (70, 300)])
def test_a_maximum_passes_on_nan_and_a_comparison_skips_it(shape):
    a, f = hl.ImageParam(hl.Float(32), 2, "a"), hl.Func("f")
    r = hl.RDom([(0, a.width())])
    f[y] = (hl.maximum(a[r.x, y]), hl.minimum(a[r.x, y]), hl.argmax(a[r.x, y])[1])
    image = np.random.default_rng(0).random(shape, np.float32)
    image[0, 0] = image[1, -1] = np.nan
    got = phg.operator(f, inputs=[a], shape=shape[:1])(image)
    np.testing.assert_array_equal(got, [image.max(1), image.min(1), np.nanmax(image, 1)])


def test_a_place_has_the_same_bits_in_the_output_and_in_its_gradient():
    a, f = hl.ImageParam(hl.Float(32), 2, "a"), hl.Func("nearest")
    scale = hl.Param(hl.Float(32), "scale")
    u = hl.f32(x) * scale + hl.f32(y) * 0.1
    f[x, y] = hl.BoundaryConditions.repeat_edge(a)[hl.i32(hl.floor(u)), y]
    op = phg.operator(f, inputs=[a, scale])
    image = np.arange(150 * 517, dtype=np.float32).reshape(150, 517)
    rows, columns = np.float32(np.mgrid[:150, :517])
    places = np.floor(columns * np.float32(0.7) + rows * np.float32(0.1))
    output, pullback = phg.vjp(lambda v: op(v, 0.7), image)
    np.testing.assert_array_equal(output, rows * 517 + places)
    counts = np.bincount(np.int64(output).ravel(), minlength=image.size)
    np.testing.assert_array_equal(pullback(np.ones_like(image))[0].ravel(), counts)


def test_a_case_is_the_same_in_the_output_and_in_its_gradient():
    a, b = np.float32(np.random.default_rng(0).integers(1, 200, (2, 90, 310)) / 10)
    c = -(a * b)

    def f(c):
        return np.where(a * b + c > 0, c + 1, 0)

    output, pullback = phg.vjp(f, c)
    assert not output.any() and not pullback(np.ones_like(c))[0].any()


def integer_cases(a, b, whole):
    return [
        a + b,
        a * b,
        (a * 65536) // 65536,
        (a + 1) // 2,
        a * 48271 % 7,
        *(whole(test) for test in (a < b, a + 1 > a, a - b >= 0, a + b == 0, a > 5)),
    ]


@pytest.mark.parametrize(("whole", "cast"), [(np.int32, hl.i32), (np.int64, hl.i64)])
def test_integers_from_arrays_wrap(whole, cast):
    info = np.iinfo(whole)
    values = whole([0, 1, -1, 7, 40000, -70000, info.max, info.min, info.max - 1, info.max // 2])
    a, b = (v.ravel() for v in np.meshgrid(values, values))
    got = elementwise(lambda a, b: integer_cases(a, b, cast), a, b)
    np.testing.assert_array_equal(got, integer_cases(a, b, whole))


def test_a_shift_by_any_count_is_defined():
    a, by = (v.ravel() for v in np.meshgrid(np.int32([5, -5]), np.int32([0, 3, 31, 32, 99])))
    got = elementwise(lambda a, by: [a << by, a >> by, a << -by], a, by)
    np.testing.assert_array_equal(got, [a << by, a >> by, a >> by])


def test_a_float_past_an_integer_type_stays_at_that_end():
    values = np.float32([3.9, -3.9, 1e20, -1e20, np.inf, 300])
    got = elementwise(
        lambda a: [
            hl.clamp(hl.i32(a), -9, 9),
            hl.saturating_cast(hl.Int(32), a),
            hl.saturating_cast(hl.Int(64), a),
            hl.saturating_cast(hl.UInt(64), a),
            hl.saturating_cast(hl.UInt(8), a),
        ],
        values,
    )
    assert got[0].tolist() == [3, -3, 9, -9, 9, 9]
    for found in got[1:]:
        low, high = np.iinfo(found.dtype).min, np.iinfo(found.dtype).max
        assert found.tolist() == [3, max(-3, low), high, low, high, min(300, high)]


def test_a_hash_of_positions_wraps_in_the_output_and_in_the_gradient():
    a, f = hl.ImageParam(hl.Float(32), 2, "a"), hl.Func("shuffled")
    f[x, y] = a[((x * 73856093) ^ (y * 19349663)) % a.width(), y]
    image = np.arange(120 * 300, dtype=np.float32).reshape(120, 300)
    rows, columns = np.int32(np.mgrid[:120, :300])
    places = rows * 300 + ((columns * 73856093) ^ (rows * 19349663)) % 300
    output, pullback = phg.vjp(phg.operator(f, inputs=[a]), image)
    np.testing.assert_array_equal(output, places)
    counts = np.bincount(places.ravel(), minlength=image.size)
    np.testing.assert_array_equal(pullback(np.ones_like(image))[0].ravel(), counts)


def test_arithmetic_on_a_count_from_pixels_is_checked_for_each_item_of_a_batch():
    c, a, f = hl.Var("c"), hl.ImageParam(hl.Float(32), 3, "a"), hl.Func("scaled")
    f[x, y, c] = hl.f32(hl.i32(a[0, 0, 0]) * 1000 + x)
    op, images = phg.operator(f, inputs=[a], channel_axis=-1, images=["a"]), np.ones((2, 5, 6, 3))
    np.testing.assert_array_equal(op(images)[1, 0, :, 0], 1000 + np.arange(6))
    images[1] = 3e6
    with pytest.raises(ValueError, match="int32 arithmetic in 'scaled' overflows"):
        op(images)


def test_an_index_that_a_parameter_makes_overflow_is_refused():
    a, step, f = hl.ImageParam(hl.Float(32), 1, "a"), hl.Param(hl.Int(32), "step"), hl.Func("far")
    f[x] = a[(x * step + 1) % a.width()]
    op, values = phg.operator(f, inputs=[a, step]), np.arange(50, dtype=np.float32)
    np.testing.assert_array_equal(op(values, 40_000_001), (np.arange(50) * 40_000_001 + 1) % 50)
    with pytest.raises(ValueError, match="int32 arithmetic in 'far' overflows"):
        op(values, 50_000_000)


@pytest.mark.parametrize("exponent", [2.4, 1 / 2.2, -0.7, 2.999, 0.01])
def test_a_constant_float32_power_matches_float64_for_any_bits(exponent):
    anything = np.random.default_rng(0).integers(1, 255 << 23, 20000, np.int32).view(np.float32)
    ends = [np.nan, np.inf, -np.inf, 0, -0.0, -1, 1, 1e-45, 1e-39, 3.4e38]
    values = np.concatenate([ends, np.linspace(0, 2, 2001), anything], dtype=np.float32)
    with np.errstate(all="ignore"):
        wanted = np.float32(np.power(values, np.float32(exponent), dtype=float))
    found = phg.jit(lambda a: a**exponent)(values)
    np.testing.assert_allclose(found, wanted, rtol=6e-7, atol=3e-45)
