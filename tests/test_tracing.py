"""NumPy on traced values: each function against NumPy itself, and its slope against differences."""

import math
from unittest import mock

import halide as hl
import numpy as np
import pytest
import scipy.special
from interpreter import interpreted
from random_numpy import assert_agrees

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.tracing.formulas import ELEMENTWISE
from pyhalgrad.tracing.functions import FUNCTIONS

RNG = np.random.default_rng(0)
A, B = RNG.uniform(0.1, 0.9, (2, 6, 5, 3))
B = B * RNG.choice([-1, 1], B.shape)
BYTES = RNG.integers(0, 256, (6, 5), np.uint8)
UFUNCS = {
    name: getattr(np, name, None) or getattr(scipy.special, name, None) for name in ELEMENTWISE
}
UFUNCS = {name: f for name, f in UFUNCS.items() if isinstance(f, np.ufunc)}
ON_BITS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"}

CALLS = {
    np.where: lambda a, b: np.where(b > 0, a, 2) + np.where(A > 0.5, 1.0, b),
    np.clip: lambda a, b: np.clip(b, -0.3, a) + a.clip(min=0.5) + np.clip(a, None, 0.4),
    np.round: lambda a, b: np.round(a * 3) * b + np.round(b, 1) + round(a.sum(), 1),
    np.around: lambda a, b: np.around(a * 3) * b + a.round(1),
    np.fix: lambda a, b: np.fix(b * 3) * a,
    np.sinc: lambda a, b: np.sinc(b * 3) + np.sinc(a - a),
    np.real: lambda a, b: np.real(a) * b.real,
    np.nan_to_num: lambda a, b: np.nan_to_num(np.log(b)) + np.nan_to_num(a / (b > 0), posinf=2),
    np.isclose: lambda a, b: np.where(np.isclose(a, b, atol=0.3), a, b),
    np.sum: lambda a, b: np.sum(a, (0, -1))[:, None] * b.sum(axis=0, keepdims=True) + np.sum(b > 0),
    np.mean: lambda a, b: np.mean(a, axis=1, keepdims=True) * b.mean() + np.mean(b > 0),
    np.var: lambda a, b: np.var(a, axis=0) + b.var(ddof=1),
    np.std: lambda a, b: np.std(a, axis=0) + b.std(),
    np.max: lambda a, b: np.max(a, axis=-1) * b.max(),
    np.min: lambda a, b: np.min(a, axis=(0, 1)) * b.min(),
    np.amax: lambda a, b: np.amax(a * b),
    np.amin: lambda a, b: np.amin(a * b, 0),
    np.any: lambda a, b: np.where(np.any(b > 0.5, axis=-1, keepdims=True), a, b),
    np.all: lambda a, b: np.where((b > -0.5).all(0), a, b),
    np.dot: lambda a, b: np.dot(a, b[0, 0]) + (a @ b[0].T).sum(-1) + a[0, 0].dot(b[0].T),
    np.vdot: lambda a, b: np.vdot(a, b) + np.vdot(a[0], b[0].T),
    np.linalg.norm: lambda a, b: np.linalg.norm(a, axis=-1) * np.linalg.norm(b),
    np.stack: lambda a, b: np.stack([a, b, A], axis=-2) * np.stack([a.sum(), 2.0, b.sum()]),
    np.concatenate: lambda a, b: (
        np.concatenate([a, b[:2], A]) * np.concatenate([a[0, 0, :1], [1, 2]])
    ),
    np.dstack: lambda a, b: np.dstack([a[..., 0], b]),
    np.hstack: lambda a, b: np.hstack([a, b[:, 1:]]) * np.hstack([a[0, 0, 1:], b[0, 0, 0]]),
    np.vstack: lambda a, b: np.vstack([a[0], b[0, 0]]),
    np.transpose: lambda a, b: np.transpose(a, (2, 0, 1)) * b.transpose(2, 0, 1) + a.T[:, :1, :1],
    np.reshape: lambda a, b: np.reshape(a, (-1, 3)) * b.reshape(3, 10, 3).reshape(30, 1, 3)[:, 0],
    np.ravel: lambda a, b: np.ravel(a) * b.T.flatten(),
    np.broadcast_to: lambda a, b: np.broadcast_to(a[:, :1], (2, 6, 5, 3)) * b,
    np.expand_dims: lambda a, b: np.expand_dims(a, (0, -1)) * b[..., None],
    np.squeeze: lambda a, b: np.squeeze(a[:1]) * b[None, 2:3].squeeze(1),
    np.moveaxis: lambda a, b: np.moveaxis(a * b, -1, 0),
    np.swapaxes: lambda a, b: np.swapaxes(a * b, 0, -1),
    np.flip: lambda a, b: np.flip(a) * np.flip(b, 1),
    np.diff: lambda a, b: np.diff(a, axis=0).sum() * np.diff(b, 2, 1),
    np.full_like: lambda a, b: np.full_like(a, b[0, 0, 0]) * a + np.full_like(b > 0, 0.5, float),
    np.zeros_like: lambda a, b: np.zeros_like(a) + a * b,
    np.ones_like: lambda a, b: np.ones_like(a, np.float32) + a * b,
    np.astype: lambda a, b: np.astype(a * 5, np.int32) * b,
    np.copy: lambda a, b: np.copy(a) * b.copy(),
    np.shape: lambda a, b: a * b * np.shape(a)[0] * len(b),
    np.ndim: lambda a, b: a * b * np.ndim(a),
    np.size: lambda a, b: a * b * np.size(a) / np.size(b, 1),
}
ARITHMETIC = [
    lambda a, b: 2 - a / b + 1 / a - (-b) * abs(b) + (+a),
    lambda a, b: b**2 + b**3 + a**-2 + b**0 + a**0.5 + 2**b + b**2.0 + a ** np.int64(3),
    lambda a, b: b % 0.25 + b // 0.25 + 1 % a + sum(divmod(b, a)),
    lambda a, b: ((a > 0.5) & ~(b <= 0) | (a == b)) * a + (a != b),
    lambda a, b: A * a - B / a + np.float32(2) * b + [1, 2, 3] * a,
    lambda a, b: sum(row * other for row, other in zip(a, b, strict=True)),
    lambda a, b: np.modf(b * 3)[0] * np.modf(a * 3)[1],
]
KEYS = [
    0, -1, (2, -2), (..., 0), (slice(1, None), slice(None, -1)), slice(None, None, -1),
    (slice(None, None, 2), None, slice(-1, 0, -2)), (slice(-3, None), ..., slice(None, None, -1)),
    slice(2, 100), (np.int64(1), 2, 0), (), (None, ..., None), slice(-100, 2),
]  # fmt: skip


@pytest.fixture(autouse=True)
def without_compiling(request):
    if "compiled" in request.node.name:
        yield
        return
    with interpreted():
        yield


def assert_like_numpy(f, *args, rtol=1e-12):
    with np.errstate(all="ignore"):
        wanted = f(*args)
    got = phg.jit(f)(*args)
    np.testing.assert_allclose(got, wanted, rtol=rtol, atol=rtol / 10, strict=True)


def assert_slopes(f, *args):
    with np.errstate(all="ignore"):
        if np.asarray(f(*args)).dtype.kind != "f":
            return
        tangents = [RNG.normal(size=x.shape) for x in args]
        up, down = (
            f(*(x + s * d for x, d in zip(args, tangents, strict=True))) for s in (1e-7, -1e-7)
        )
    pushed = phg.jvp(f, args, tangents)[1]
    np.testing.assert_allclose(pushed, (up - down) / 2e-7, rtol=1e-5, atol=1e-5)
    cotangent = RNG.normal(size=np.shape(pushed))
    pulled = phg.vjp(f, *args)[1](cotangent)
    assert sum(map(np.vdot, pulled, tangents)) == pytest.approx(np.vdot(cotangent, pushed))


def operands(name, dtype=np.float64):
    if name in ON_BITS:
        return [BYTES, BYTES[::-1] % 8][: UFUNCS[name].nin]
    if name == "ldexp":
        return [B.astype(dtype), (B * 4).astype(np.int32)]
    first = (
        A + 1 if name == "arccosh" else A if name[:3] in ("log", "sqr", "pow", "flo") else B[::-1]
    )
    return [x.astype(dtype) for x in (first, B)[: UFUNCS[name].nin]]


@pytest.mark.filterwarnings("ignore::pyhalgrad.ZeroGradientWarning")
@pytest.mark.parametrize("name", sorted(UFUNCS))
def test_elementwise_functions_match_numpy(name):
    assert_like_numpy(UFUNCS[name], *operands(name))
    assert_like_numpy(UFUNCS[name], *operands(name, np.float32), rtol=1e-5)
    if name != "ldexp":
        assert_slopes(UFUNCS[name], *operands(name))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiled_elementwise_functions_match_numpy(dtype):
    args = {name: tuple(x.ravel() for x in operands(name, dtype)) for name in UFUNCS}
    got = phg.jit(lambda args: {name: UFUNCS[name](*x) for name, x in args.items()})(args)
    tolerance = 1e-5 if dtype is np.float32 else 1e-12
    for name, x in args.items():
        np.testing.assert_allclose(
            got[name], UFUNCS[name](*x), tolerance, tolerance / 10, err_msg=name, strict=True
        )


def test_every_function_has_a_case():
    assert CALLS.keys() == FUNCTIONS.keys()


@pytest.mark.filterwarnings("ignore::pyhalgrad.ZeroGradientWarning")
@pytest.mark.parametrize(
    "f",
    [*CALLS.values(), *ARITHMETIC],
    ids=[*(f.__name__ for f in CALLS), *map(str, range(len(ARITHMETIC)))],
)
def test_array_functions_match_numpy(f):
    assert_like_numpy(f, A, B)
    assert_slopes(f, A, B)


@pytest.mark.parametrize("shape", [(6, 5, 3), (40, 3, 21)])
@pytest.mark.parametrize("key", KEYS, ids=str)
def test_basic_indexing_matches_numpy(key, shape):
    x = RNG.normal(size=shape)
    assert_like_numpy(lambda a: a[key] ** 2, x)
    assert_slopes(lambda a: a[key] ** 2, x)


def test_compiled_views_and_their_gradients_match_the_interpreter():
    def f(a, b):
        views = [a[key] for key in KEYS[2:8]]
        joined = np.concatenate([a, b[::-1]], axis=1).reshape(-1, 6)
        return sum(np.mean(np.sin(v)) for v in views) + np.max(joined, axis=0).sum()

    for shape in [(6, 5, 3), (70, 301, 3)]:
        a, b = RNG.normal(size=(2, *shape))
        value, gradients = phg.value_and_grad(f, (0, 1))(a, b)
        assert value == pytest.approx(f(a, b))
        with interpreted():
            np.testing.assert_allclose(gradients, phg.grad(f, (0, 1))(a, b), atol=1e-12)


@pytest.mark.parametrize("left", ["?", "u1", "u2", "i4", "i8", "f2", "f4", "f8"])
def test_types_promote_as_in_numpy(left):
    x = (BYTES % 7 + 1).astype(left)
    for other in [
        2,
        0.5,
        True,
        np.float32(2),
        np.float64(2),
        x.astype("f4"),
        x.astype("i2"),
        [2.0] * 5,
    ]:
        for f in (np.add, np.multiply, np.divide, np.less, lambda a, b: np.where(a > 2, a, b)):
            assert_like_numpy(f, x, other, rtol=1e-3)
    for f in (np.sum, np.mean, np.max, np.sqrt, lambda a: a < 300, lambda a: a > -1):
        assert_like_numpy(f, x, rtol=1e-2)


def test_integer_division_rounds_down():
    a, b = np.mgrid[-7:8, -3:3] + [[[0]], [[0]]]
    for f in (np.floor_divide, np.remainder, np.fmod):
        assert_like_numpy(f, a, b)


def test_nan_passes_through_compiled_clipping():
    x = np.float32([np.nan, 0.5, 2] * 11)
    assert_like_numpy(lambda a: np.clip(a, 0, 1) + np.maximum(0, a), x)


def test_in_place_arithmetic_leaves_the_argument_alone():
    def f(a):
        a *= 2
        a += 1
        return a

    x = A.copy()
    np.testing.assert_allclose(phg.jit(f)(x), 2 * A + 1)
    np.testing.assert_array_equal(x, A)


def assign(a):
    a[0] = 1


@pytest.mark.parametrize(
    ("f", "advice"),
    [
        (lambda a: a if a.sum() > 0 else -a, "np.where"),
        (lambda a: max(a.sum(), 0), "np.maximum"),
        (lambda a: math.exp(a.sum()), "NumPy's functions"),
        (lambda a: np.array([a, a]), "np.stack"),
        (lambda a: np.float32(a), "astype"),
        (np.sort, "np.sort is not supported.*phg.operator"),
        (np.fft.fft, "np.fft is not supported"),
        (lambda a: a.cumsum(), "np.cumsum is not supported"),
        (lambda a: np.add.reduce(a), "np.add.reduce"),
        (lambda a: np.sum(a, where=a > 0), "np.sum with these arguments"),
        (lambda a: a[a > 0], "mask"),
        (lambda a: a[[0, 1]], "an array"),
        (lambda a: A[a.astype(int)], "np.where"),
        (assign, "assignment"),
        (lambda a: phg.jit(lambda gain: ~(gain > 0))(1.0), "np.logical_not"),
        (lambda a: np.add(A, a, out=A.copy()), r"a = a \+ traced"),
    ],
)
def test_what_cannot_be_traced_says_what_to_use(f, advice):
    with pytest.raises(TypeError, match=advice):
        phg.jit(f)(A)


def test_bad_shapes_and_indices_fail_as_in_numpy():
    with pytest.raises(ValueError, match="broadcast"):
        phg.jit(lambda a: a + a.T)(A)
    with pytest.raises(IndexError, match=r"6.*axis 0"):
        phg.jit(lambda a: a[6])(A)


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


class InDegrees(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *args, **options):
        return NotImplemented


ENTRIES = {
    "an argument": lambda x: phg.jit(lambda a: a.mean())(x),
    "a primal": lambda x: phg.grad(lambda a: a.mean())(x),
    "an operand": lambda x: phg.grad(lambda gain: np.mean(gain * x))(1.0),
    "a function's operand": lambda x: phg.jit(lambda a: np.stack([a, x]))(A[0]),
    "a tangent": lambda x: phg.jvp(np.sin, (A[0],), (x,)),
    "a cotangent": lambda x: phg.vjp(np.sin, A[0])[1](x),
    "an image": lambda x: filters.vignette(x, 0.5),
}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("enter", ENTRIES.values(), ids=ENTRIES)
def test_arrays_that_compute_differently_are_refused(enter):
    np.testing.assert_equal(enter(A[0].view(Tagged)), enter(A[0]))
    with pytest.raises(TypeError, match="mask would be lost"):
        enter(np.ma.masked_less(A[0], 0.5))
    for kind in (np.matrix, InDegrees):
        with pytest.raises(TypeError, match=f"is a {kind.__name__}.*np.asarray"):
            enter(A[0].view(kind))


def test_what_an_array_would_misrepresent_is_refused():
    moved = hl.Buffer(A[0])
    moved.set_min([0, 2])
    with pytest.raises(ValueError, match="starts at 2 in its dimension 1"):
        phg.grad(np.sum)(moved)
    with pytest.raises(TypeError, match="masked"):
        phg.jit(lambda a: a + np.ma.masked)(A)
    with pytest.raises(TypeError, match="real number"):
        phg.jit(np.sum)(A.astype(pytest.importorskip("ml_dtypes").float8_e5m2))


def test_compiled_calls_keep_the_gradients_of_a_list_of_tensors():
    torch = pytest.importorskip("torch")
    gains = [torch.tensor(gain, requires_grad=True) for gain in (1.0, 2.0, 3.0)]
    phg.jit(lambda a: np.sum(a * gains))(A).backward()
    np.testing.assert_allclose([gain.grad for gain in gains], A.sum((0, 1)), 1e-6)


def test_a_ufunc_is_not_taken_for_numpys_by_its_name():
    impostor = mock.Mock(np.ufunc, __name__="square")
    with pytest.raises(TypeError, match="not supported"):
        phg.jit(lambda a: a.__array_ufunc__(impostor, "__call__", a))(A)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "u8"])
def test_python_ints_beyond_a_type_never_wrap(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    x = np.array([low, 1, 100, high - 1, high], dtype)
    for n in (low - 1, high + 1, 10**30):
        for f in (np.less, np.equal, lambda a, n: np.clip(a, min(n, 0), max(n, 7)), np.divide):
            assert_like_numpy(f, x, n)
        for f in (np.multiply, np.maximum, np.full_like, lambda a, n: np.where(a, a, n)):
            with pytest.raises(OverflowError, match="out of bounds"):
                phg.jit(f)(x, n)


@pytest.mark.parametrize(
    "f",
    [
        lambda gain: (gain > 0) + (gain > 1),
        lambda gain: (np.exp(gain) > 0) + (gain > 1),
        lambda gain: (gain > 0) & (gain > 1),
        lambda gain: -(gain > 9) + 200,
        lambda gain: np.where(gain > 1, 200, 1),
        lambda gain: np.greater(gain, 1) * 200,
        lambda gain: round(gain * 30),
    ],
)
def test_integers_from_python_floats_have_the_types_that_python_and_numpy_give(f):
    assert_like_numpy(lambda a, gain: a * f(gain), BYTES, 2.5)


def test_compiled_integers_that_depend_on_values_are_checked():
    scaled = phg.jit(lambda a, gain: a + (gain > 1) * 300)
    np.testing.assert_array_equal(scaled(BYTES, 0.5), BYTES, strict=True)
    with pytest.raises(ValueError, match="out of bounds for uint8: 300"):
        scaled(BYTES, 1.5)
    x = np.int32([[3, -7, 2]] * 7)
    np.testing.assert_array_equal(phg.jit(np.power)(x, x + 28), x ** (x + 28), strict=True)
    with pytest.raises(ValueError, match=r"negative integer powers.* -7"):
        phg.jit(np.power)(x, x)


@pytest.mark.parametrize("wrap", [int, np.uint64, lambda n: np.array(n, np.uint64)])
def test_compiled_64_bit_scalars_keep_their_bits(wrap):
    x, seed, f = hl.Var("x"), hl.Param(hl.UInt(64), "seed"), hl.Func("f")
    f[x] = seed - hl.u64(x)
    counted = phg.operator(f, inputs=[seed], shape=(3,))
    for n in (5, 2**53 + 1, 2**60 + 77, 2**60 + 78, 2**64 - 1):
        wanted = np.uint64([n, n - 1, n - 2])
        np.testing.assert_array_equal(counted(wrap(n)), wanted, strict=True)
        got = phg.jit(lambda a, n: (n - a[0], a[1] == n))(np.uint64([[0, 1, 2], wanted]), wrap(n))
        np.testing.assert_equal(got, (wanted, [True, False, False]))
    assert_like_numpy(lambda a: a + (-(2**62) - 1), np.int64([1, 2]), rtol=0)


def test_integers_do_not_wrap_in_norm_and_isclose():
    assert_like_numpy(np.linalg.norm, BYTES)
    assert_like_numpy(lambda a, b: np.isclose(a, b, atol=40), BYTES, BYTES[::-1].copy())


def exact_cases(dtype):
    """Arguments for which each function's result is a float exactly, or NumPy's is well defined."""
    n, ends = np.arange(-20, 21), np.finfo(dtype)
    edges = [0.0, -0.0, 0.1, 1, -1, 2.5, -7, 1e20, ends.max, ends.tiny, np.inf, -np.inf, np.nan]
    pairs = [x.ravel() for x in np.meshgrid(edges, edges)]
    cases = {
        np.log2: [2.0**n],
        np.log10: [10.0 ** np.arange(11)],
        np.exp2: [n],
        np.cbrt: [n**3],
        np.power: [n, n % 5],
        np.hypot: [np.ldexp(side, n * 6) for side in (3.0, 4.0)],
        np.mean: [np.full(49, 3)],
        np.var: [np.full(49, 3)],
        **dict.fromkeys([np.remainder, np.floor_divide, np.fmod, np.heaviside], pairs),
        **dict.fromkeys([np.sign, np.negative, np.rint, np.modf], pairs[:1]),
    }
    cases = {f: tuple(x.astype(dtype) for x in args) for f, args in cases.items()}
    return cases | {
        np.ldexp: (pairs[0].astype(dtype), np.resize([0, 3, -130, 200, 1100, -(2**31)], 169))
    }


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiled_functions_are_exact_where_numpys_are(dtype):
    cases = exact_cases(dtype)
    found = phg.jit(lambda cases: {f: f(*args) for f, args in cases.items()})(cases)
    with np.errstate(all="ignore"):
        for f, args in cases.items():
            # In float32, NumPy itself misses some of these whole numbers.
            wanted = np.rint(f(*args)) if f in (np.log10, np.cbrt) else f(*args)
            assert_agrees(f.__name__, found[f], wanted, None)


@pytest.mark.parametrize(
    ("f", "slope", "points"),
    [
        (scipy.special.expit, lambda x: 0.25 / np.cosh(x / 2) ** 2, [-80, -50, 0, 20, 80]),
        (lambda x: np.logaddexp(x, 0), scipy.special.expit, [-80, -1, 0, 80, 1e30]),
        (
            np.sinc,
            lambda x: -np.pi * scipy.special.spherical_jn(1, np.pi * x),
            [0, 1e-4, 4e-3, 0.3],
        ),
        (lambda x: np.hypot(x, x), lambda x: np.sign(x) * 2**0.5, [-1e30, 1e-30, 0, 2]),
        (lambda x: x % 0.5 + np.modf(x)[0], lambda x: 2 + 0 * x, [-1, 0, 0.25, 3]),
        (lambda x: x**-7, lambda x: -7 * x**-8, [-3, 0.01, 2e4]),
    ],
)
def test_compiled_float32_slopes_are_accurate_at_awkward_points(f, slope, points):
    x = np.float32(points)
    np.testing.assert_allclose(phg.grad(lambda x: f(x).sum())(x), slope(x.astype(float)), 2e-6)
