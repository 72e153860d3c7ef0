"""Each part of Halide's language, against the same computation in NumPy and its differences."""

import halide as hl
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.special
from interpreter import interpreted
from pipelines import define, either, pointwise, x, y  # noqa: F401

import pyhalgrad as phg

H, W = 7, 10
ROWS, COLUMNS = np.mgrid[:H, :W]
BC = hl.BoundaryConditions
CASES = {}  # by group and name: a Func of the inputs, and the same in NumPy


def case(group, expected):
    def add(build):
        CASES.setdefault(group, {})[build.__name__] = build, expected

    return add


def formula(group, name, value, expected):
    CASES.setdefault(group, {})[name] = (lambda a, b, p: define(value(a, b, p))), expected


def updated(start, *updates):
    f = define(start)
    for update in updates:
        index, value = update(f)
        f[index] = value
    return f


formula(
    "indices",
    "edges_written_as_selects",
    lambda a, b, p: (
        a[hl.select(x > 0, x - 1, 0), y] * b[x, hl.select(y + 2 >= b.height(), 0, y + 2)]
    ),
    lambda a, b, p: (
        a[ROWS, np.maximum(COLUMNS - 1, 0)] * b[np.where(ROWS + 2 >= H, 0, ROWS + 2), COLUMNS]
    ),
)


def blurred(padded, b):
    r = hl.RDom([(-2, 5)])
    return hl.sum(padded[x + r.x, y - 1] * b[r.x + 2, 0])


for name, mode in {
    "repeat_edge": "edge",
    "repeat_image": "wrap",
    "mirror_image": "symmetric",
    "mirror_interior": "reflect",
}.items():
    formula(
        "boundaries",
        name,
        lambda a, b, p, name=name: blurred(getattr(BC, name)(a), b),
        lambda a, b, p, mode=mode: scipy.signal.correlate(
            np.pad(a, ((1, 0), (2, 2)), mode)[:-1], b[:1, :5], "valid"
        ),
    )
formula(
    "boundaries",
    "constant_exterior",
    lambda a, b, p: BC.constant_exterior(a, p)[x + 2, y - 1] * b[x, y],
    lambda a, b, p: np.pad(a, 2, constant_values=p)[1:-3, 4:] * b,
)

for name, index in {
    "flipped": lambda i, j: (W - 1 - i, j),
    "strided": lambda i, j: (2 * (i // 3) + 1, j // 2),
    "shuffled": lambda i, j: (i // 2 + 5 * (j % 2), i % 2 + j // 2),
    "transposed": lambda i, j: (j, i % H),
    "diagonal": lambda i, j: (j, j),
    "sheared": lambda i, j: ((i + j) // 2, j),
    "mosaic": lambda i, j: (i ^ 1, j & -2),
    "shifted": lambda i, j: (i >> j % 3, j),
    "quadratic": lambda i, j: (i * i % W, 3 + 0 * j),
}.items():
    formula(
        "indices",
        name,
        lambda a, b, p, index=index: a[index(x, y)] * b[x, y],
        lambda a, b, p, index=index: a[index(COLUMNS, ROWS)[::-1]] * b,
    )


@case(
    "data",
    lambda a, b, p: scipy.ndimage.map_coordinates(
        a, [ROWS, COLUMNS + 3 * b - 1], order=1, mode="nearest"
    ),
)
def warp_bounded_by_its_boundary_alone(a, b, p):
    edge, u = BC.repeat_edge(a), x + 3 * b[x, y] - 1
    i = hl.i32(hl.floor(u))
    return define(hl.lerp(edge[i, y], edge[i + 1, y], u - i))


@case("data", lambda a, b, p: np.interp(a * (W - 1), np.arange(W), b[0]))
def lookup_table(a, b, p):
    u = a[x, y] * (W - 1)
    i = hl.clamp(hl.i32(u), 0, W - 2)
    return define(hl.lerp(b[i, 0], b[i + 1, 0], u - i))


@case(
    "data", lambda a, b, p: p + (ROWS == 1) * np.bincount((a * W).astype(int).ravel(), b.ravel(), W)
)
def histogram(a, b, p):
    r = hl.RDom([(0, W), (0, H)])
    place = hl.clamp(hl.i32(a[r.x, r.y] * W), 0, W - 1), 1
    return updated(p, lambda f: (place, f[place] + b[r.x, r.y]))


@case("data", lambda a, b, p: a * b[1, np.hypot(COLUMNS - 4, ROWS - 3).astype(int)])
def radial_table(a, b, p):
    return define(a[x, y] * b[hl.i32(hl.hypot(hl.f32(x - 4), hl.f32(y - 3)) + 1 / 64), 1])


@case("data", lambda a, b, p: (a * b)[ROWS & 5, np.minimum(np.int32(COLUMNS * 1.25), W - 1)])
def indices_that_halide_bounds_only_at_the_boundary(a, b, p):
    product = define(BC.repeat_edge(a)[x, y] * BC.repeat_edge(b)[x, y])
    return define(product[hl.i32(hl.floor(x * 1.25)), y & 5])


def last_write_wins(a, b, p):
    result = a.copy()
    for i in range(W):
        result[range(H), (a[:, i] * 4).astype(int)] = b[:, i] ** 2
    return result


@case("data", last_write_wins)
def overwriting_scatter(a, b, p):
    r = hl.RDom([(0, W)])
    return updated(a[x, y], lambda f: ((hl.clamp(hl.i32(a[r.x, y] * 4), 0, 3), y), b[r.x, y] ** 2))


@case("updates", lambda a, b, p: np.where(COLUMNS == 2, (a * a * b)[:, 5:6] * p, a * a * b))
def in_place(a, b, p):
    return updated(
        a[x, y], lambda f: ((x, y), f[x, y] ** 2 * b[x, y]), lambda f: ((2, y), f[5, y] * p)
    )


@case("updates", lambda a, b, p: np.cumsum(a * (b > 0.5), axis=1))
def where_on_data_and_a_pure_variable(a, b, p):
    r = hl.RDom([(0, W)])
    r.where(r.x <= x)
    r.where(b[r.x, y] > 0.5)
    return updated(0.0, lambda f: ((x, y), f[x, y] + a[r.x, y]))


@case("updates", lambda a, b, p: scipy.ndimage.correlate1d(a * a, np.ones(3), mode="constant"))
def where_keeps_a_read_in_bounds(a, b, p):
    r = hl.RDom([(-1, 3)])
    r.where((x + r.x >= 0) & (x + r.x < a.width()))
    return updated(0.0, lambda f: ((x, y), f[x, y] + a[x + r.x, y] ** 2))


@case(
    "updates",
    lambda a, b, p: scipy.ndimage.correlate1d(a, p ** np.arange(-3, 4) ** 2, mode="nearest"),
)
def extent_from_a_parameter(a, b, p):
    n = hl.i32(hl.ceil(4 * p))
    r = hl.RDom([(-n, 2 * n + 1)])
    return define(hl.sum(BC.repeat_edge(a)[x + r.x, y] * hl.pow(p, hl.f32(r.x * r.x))))


@case("scans", lambda a, b, p: a.cumsum(0).cumsum(1))
def integral_image(a, b, p):
    r = hl.RDom([(0, W), (0, H)])
    i, j = r.x, r.y
    return updated(0.0, lambda f: ((i, j), a[i, j] + f[i - 1, j] + f[i, j - 1] - f[i - 1, j - 1]))


@case("scans", lambda a, b, p: scipy.signal.lfilter([1], [1, -p, 0.25], a[::-1], axis=0)[::-1])
def upward_second_order_filter(a, b, p):
    j = H - 1 - hl.RDom([(0, H)]).x
    return updated(0.0, lambda f: ((x, j), a[x, j] + p * f[x, j + 1] - 0.25 * f[x, j + 2]))


def rotations(a, b, p):
    result, z = np.empty_like(a), 0
    for i in range(W):
        z = z * np.exp(1j * b[:, i]) + a[:, i]
        result[:, i] = z.real * z.imag
    return result


@case("scans", rotations)
def tuple_recurrence(a, b, p):
    f, i = define((0.0, 0.0)), hl.RDom([(0, W)]).x
    u, v, cos, sin = f[i - 1, y][0], f[i - 1, y][1], hl.cos(b[i, y]), hl.sin(b[i, y])
    f[i, y] = (u * cos - v * sin + a[i, y], u * sin + v * cos)
    return define(f[x, y][0] * f[x, y][1])


for name, reduce, expected in [
    ("maximum", hl.maximum, np.max),
    ("minimum", hl.minimum, np.min),
    ("product", hl.product, np.prod),
    ("argmin", lambda e: hl.argmin(e)[1], np.min),
]:
    formula(
        "reductions",
        name,
        lambda a, b, p, reduce=reduce: reduce(a[hl.RDom([(0, W)]).x, y] + p) * b[x, y],
        lambda a, b, p, expected=expected: expected(a + p, axis=1, keepdims=True) * b,
    )


@case("reductions", lambda a, b, p: np.take_along_axis(b, a.argmax(0)[None], 0) * a)
def argmax_as_an_index(a, b, p):
    best = hl.argmax(a[x, hl.RDom([(0, H)]).x])
    return define(b[x, hl.clamp(best[0], 0, H - 1)] * a[x, y])


@case("reductions", lambda a, b, p: scipy.special.softmax(a / p))
def softmax_of_everything(a, b, p):
    r, top, total = hl.RDom([(0, W), (0, H)]), hl.Func(), hl.Func()
    top[()] = hl.maximum(a[r.x, r.y])
    weight = define(hl.exp((a[x, y] - top[()]) / p))
    total[()] = hl.sum(weight[r.x, r.y])
    return define(weight[x, y] / total[()])


INTRINSICS = {
    "trigonometry": (
        lambda u, v: hl.tan(u) * hl.asin(v) + hl.acos(u) * hl.atan(v) + hl.atan2(u, -v),
        lambda u, v: np.tan(u) * np.arcsin(v) + np.arccos(u) * np.arctan(v) + np.arctan2(u, -v),
    ),
    "hyperbolic": (
        lambda u, v: (
            hl.sinh(u) * hl.asinh(v) + hl.cosh(u) * hl.acosh(1 + v) + hl.tanh(u) * hl.atanh(v)
        ),
        lambda u, v: (
            np.sinh(u) * np.arcsinh(v) + np.cosh(u) * np.arccosh(1 + v) + np.tanh(u) * np.arctanh(v)
        ),
    ),
    "powers": (
        lambda u, v: hl.pow(u, v) + hl.hypot(u, v) * hl.log(v) + hl.pow(u - v, 3) + hl.erf(u - v),
        lambda u, v: u**v + np.hypot(u, v) * np.log(v) + (u - v) ** 3 + scipy.special.erf(u - v),
    ),
    "approximations": (
        lambda u, v: (
            hl.fast_exp(u) * hl.fast_log(v)
            + hl.fast_pow(u, v)
            + hl.fast_inverse(u) * hl.fast_inverse_sqrt(v)
        ),
        lambda u, v: np.exp(u) * np.log(v) + u**v + 1 / u / np.sqrt(v),
    ),
    "steps": (
        lambda u, v: hl.fract(5 * u) * hl.ceil(3 * v) + -u % v + hl.round(4 * u) * hl.absd(u, v),
        lambda u, v: 5 * u % 1 * np.ceil(3 * v) + -u % v + np.round(4 * u) * abs(u - v),
    ),
    "hints": (
        lambda u, v: hl.mux(x % 3, [hl.likely(u), hl.require(u > 0, u * v), hl.memoize_tag(v, 7)]),
        lambda u, v: np.choose(COLUMNS % 3, [u, u * v, v]),
    ),
    "strict": (lambda u, v: hl.strict_float(u * v - u / v), lambda u, v: u * v - u / v),
}
for name, (value, expected) in INTRINSICS.items():
    formula(
        "intrinsics",
        name,
        lambda a, b, p, value=value: value(a[x, y], b[x, y]),
        lambda a, b, p, expected=expected: expected(a, b),
    )


def check(cases, dtype, tolerance):
    """The cases are the outputs of one pipeline."""
    inputs = [*(hl.ImageParam(hl.Float(32), 2, n) for n in "ab"), hl.Param(hl.Float(32), "p")]
    outputs = tuple(define(build(*inputs)[x, y]) for build, _ in cases.values())
    operator, rng = phg.operator(outputs, inputs=inputs), np.random.default_rng(0)
    point = (*np.float64(rng.uniform(0.1, 0.9, (2, H, W)).astype(np.float32)), 0.625)
    tangents = (*rng.normal(size=(2, H, W)), 0.5)
    cotangents = tuple(rng.normal(size=(len(cases), H, W)))

    @phg.jit
    def derivatives(*point):
        return *phg.jvp(operator, point, tangents), phg.vjp(operator, *point)[1](cotangents)

    values, pushed, pulled = derivatives(*map(dtype, point))
    for (name, (_, expected)), value, tangent in zip(cases.items(), values, pushed, strict=True):
        up, down = (
            expected(*(u + s * d for u, d in zip(point, tangents, strict=True)))
            for s in (1e-7, -1e-7)
        )
        assert value.dtype == dtype
        np.testing.assert_allclose(value, expected(*point), tolerance, tolerance, err_msg=name)
        np.testing.assert_allclose(tangent, (up - down) / 2e-7, 1e-4, 1e-4, err_msg=name)
    assert sum(map(np.vdot, pulled, tangents)) == pytest.approx(
        np.vdot(cotangents, pushed), 10 * tolerance
    )
    return operator, point


@pytest.mark.parametrize("group", CASES)
def test_compiled_values_and_derivatives_match_numpy(group):
    check(CASES[group], np.float32, 2e-5)


@pytest.mark.parametrize("group", CASES)
def test_float64_is_exact_and_second_order_is_right(group):
    with interpreted():
        operator, point = check(CASES[group], np.float64, 1e-12)

        def loss(*args):
            return sum(np.sum(np.sin(output)) for output in operator(*args))

        tangents, gradient = (
            (*np.random.default_rng(1).normal(size=(2, H, W)), 1.0),
            phg.grad(loss, (0, 1, 2)),
        )
        up, down = (
            gradient(*(u + s * d for u, d in zip(point, tangents, strict=True)))
            for s in (1e-7, -1e-7)
        )
        for got, a, b in zip(phg.hvp(loss, point, tangents), up, down, strict=True):
            np.testing.assert_allclose(
                got, (a - b) / 2e-7, rtol=1e-4, atol=1e-5 * np.abs(got).max()
            )


@pytest.mark.usefixtures("either")
@pytest.mark.filterwarnings("error")
def test_loops_that_reread_and_overwrite_their_state_to_second_order():
    a, r = hl.ImageParam(hl.Float(32), 1, "a"), hl.RDom([(0, 4), (0, 3)])
    passes, chase, counts = define(a[x], x), define(a[x], x), define(0, x)
    passes[r.x] = hl.min(passes[r.x], 1) * hl.cos(passes[r.x + 1])
    chase[r.x] = hl.sqrt(chase[hl.clamp(hl.i32(chase[r.x] * 5), 0, 4)] * chase[r.x])
    counts[hl.clamp(hl.i32(a[r.x] * 5), 0, 4)] += 1
    for f in (passes, chase, define(a[x] * counts[x], x)):
        point = np.array([0.89, 0.23, 0.12, 0.29, 0.58])
        assert all(
            found.checked for found in phg.check_grads(phg.operator(f, inputs=[a]), (point,), 2)
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tuples_elements_are_updated_at_once(dtype):
    a, r = hl.ImageParam(hl.Float(32), 1, "a"), hl.RDom([(1, 3)])
    f = define((a[x], a[x]), x)
    f[x] = (hl.sin(f[x][1]) * r.x, hl.cos(f[x][0]) * a[x])
    u = v = start = np.linspace(0, 1, 21, dtype=dtype)
    for step in (1, 2, 3):
        u, v = np.sin(v) * step, np.cos(u) * start
    np.testing.assert_allclose(phg.operator(f, inputs=[a])(start), [u, v], atol=1e-5)


def test_noise_is_the_same_in_both_passes():
    noisy = pointwise(lambda a: a * hl.random_float())
    noise, pullback = phg.vjp(noisy, np.ones(500, np.float32))
    assert noise.std() > 0.25
    np.testing.assert_array_equal(pullback(np.ones(500))[0], noise)


def test_fast_sine_and_cosine_have_their_slopes():
    angles = np.linspace(-7, 7, 57, dtype=np.float32)
    with interpreted():
        _, slope = phg.jvp(
            pointwise(lambda a: hl.fast_sin(a) + hl.fast_cos(a)), (angles,), (angles * 0 + 1,)
        )
    np.testing.assert_allclose(slope, np.cos(angles) - np.sin(angles), atol=1e-4)


INTEGER_FORMULAS = [
    lambda a, b: a + b * a - 3,
    lambda a, b: a // b + a % b,
    lambda a, b: (a >> 2) ^ (b << 1) | a & ~b,
    lambda a, b: hl.cast(a.type(), hl.absd(a, b)) + hl.cast(a.type(), hl.abs(hl.i32(a) // 2)),
    lambda a, b: hl.lerp(a, b, hl.u8(b)),
    lambda a, b: hl.cast(
        a.type(), hl.lerp(hl.u8(a), hl.u8(b), 0.3) ^ hl.lerp(hl.u8(a), hl.u8(b), hl.u16(a) * 77)
    ),
    lambda a, b: hl.cast(a.type(), hl.u8_sat(hl.f32(a) * 1.5)) + hl.cast(a.type(), hl.i8_sat(b)),
    lambda a, b: hl.popcount(a) + hl.count_leading_zeros(b | 1) + hl.count_trailing_zeros(a | 64),
    lambda a, b: hl.div_round_to_zero(a, b | 1) + hl.mod_round_to_zero(a, b | 1),
]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32"])
def test_integer_arithmetic_matches_halide(dtype):
    type = (hl.UInt if dtype[0] == "u" else hl.Int)(np.dtype(dtype).itemsize * 8)
    a, b = (hl.ImageParam(type, 1, name) for name in "ab")
    f = define(tuple(formula(a[x], b[x]) for formula in INTEGER_FORMULAS), x)
    data = np.random.default_rng(0).integers(-100, 100, (2, 200)).astype(dtype)
    with interpreted():
        got = phg.operator(f, inputs=[a, b])(*data)
    wanted = np.empty((len(got), 200), dtype)
    f.compile_to_callable([a, b])(*data, *wanted)
    for i, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        np.testing.assert_array_equal(ours, theirs, err_msg=str(i), strict=True)


COSINES = {
    21: (-0.00036669251092078, 0.000270064862399231),
    401: (-2.2911801638083815e-69, 1.687031797366739e-69),
}


def cosines_traced(n):
    def f(v):
        for _ in range(n):
            v = np.cos(v)
        return v

    return f


def cosines_unrolled(n):
    def formula(v):
        for _ in range(n):
            v = hl.cos(v)
        return v

    return pointwise(formula, hl.Float(64))


def cosines_scanned(n):
    a, r = hl.ImageParam(hl.Float(64), 1, "a"), hl.RDom([(1, n)])
    f = define(a[x])
    f[x, r.x] = hl.cos(f[x, r.x - 1])
    return phg.operator(define(f[x, n], x), inputs=[a])


@pytest.mark.usefixtures("either")
@pytest.mark.parametrize("n", COSINES)
@pytest.mark.parametrize("form", [cosines_traced, cosines_unrolled, cosines_scanned])
def test_a_long_chain_keeps_nine_digits(form, n):
    chain, (slope, curvature) = form(n), COSINES[n]

    def f(v):
        return np.sum(chain(v) ** 2)

    np.testing.assert_allclose(phg.grad(f)([1, 1]), [slope] * 2, rtol=1e-9)
    np.testing.assert_allclose(phg.hessian(f)([1, 1]), curvature * np.eye(2), rtol=1e-9)
