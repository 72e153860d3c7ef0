"""Random NumPy programs, run by NumPy and traced. Values, types, shapes and errors must agree.

    python tests/random_numpy.py 0 2000    # these seeds, compiled; prints each failing program

A program is lines of Python on arrays of every real type, with views, second names, writes in
place and closed-over arrays that it overwrites. Results must have NumPy's bits. So a result that
may differ by rounding, such as an exponential or an inexact sum, is compared within a bound and is
used no further. Every fourth program is smooth instead, and its vjp is held against differences.
"""

import argparse
import contextlib
import itertools
import re
import sys
import traceback
import warnings
from dataclasses import dataclass, field

import numpy as np
import scipy.special
from interpreter import interpreted

import pyhalgrad as phg

TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()  # noqa: SIM905
FLOATS = [0.0, -0.0, 1.0, -1.0, np.nan, np.inf, -np.inf, 0.1, 1e-30, 1e30, -3e38, 300.5, 1000.0]
LITERALS = [
    "0", "1", "2", "3", "7", "-1", "-3", "255", "256", "-129", "70000", "2**40", "2**60 + 77",
    "2**63 + 5", "10**30", "True", "0.5", "2.0", "-1.5", "0.1", "np.inf", "np.nan",
    "np.float32(0.25)", "np.float64(3)", "np.int64(2**61 + 1)", "np.uint8(200)", "np.array(5)",
]  # fmt: skip
ULPS = 6
COMPILED_OUTPUTS = 3


def _ufuncs(names):
    return [f"np.{n}(A{', B' * (getattr(np, n).nin - 1)})" for n in names.split()]


# A, V and W are traced arrays; B and C may also be numbers or closed-over arrays. Other capitals
# are filled in to suit A. A call's kind says how far its result may be from NumPy's.
CALLS = {
    "exact": [
        *_ufuncs(
            "add subtract divide floor_divide remainder fmod negative positive conjugate absolute "
            "fabs sign heaviside reciprocal sqrt floor ceil trunc rint less less_equal greater "
            "greater_equal equal not_equal isnan isinf isfinite logical_and logical_or logical_xor "
            "logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift"
        ),
        *(f"A {op} B" for op in "+ - / // % & | ^ << >> < == >=".split()),  # noqa: SIM905
        *(f"B {op} A" for op in "- / // % << >".split()),  # noqa: SIM905
        "-A", "abs(A)", "~A", "divmod(A, B)[BIT]", "np.modf(A)[BIT]", "np.fix(A)", "np.round(A)",
        "np.round(A, DIGITS)", "np.around(A, DIGITS)", "np.where(A, V, B)", "np.where(A > B, C, V)",
        "np.nan_to_num(A)", "np.nan_to_num(A, nan=2.0, posinf=5)", "np.isclose(A, B, 0, 1.5)",
        "np.isclose(A, B, equal_nan=True)", "np.any(A, AXES)", "A.all(AXES, keepdims=True)",
        "np.diff(A, BIT + BIT, AXIS)", "np.stack([A, V], AXIS)", "np.concatenate([A, V, A], AXIS)",
        "np.hstack([A, V])", "np.vstack([A, B])", "np.dstack([A, V])", "np.zeros_like(A)",
        "np.ones_like(A, TYPE)", "np.full_like(A, 3)", "np.copy(A)", "A.copy()", "A.flatten()",
        "A + np.size(A) + np.ndim(A) - len(np.shape(A))",
    ],
    "view": [
        "A", "A[KEY]", "A[KEY]", "A[KEY]", "A[KEY]", "A.T", "np.transpose(A, ORDER)", "A.ravel()",
        "A.reshape(SHAPE)", "np.reshape(A, -1)", "np.flip(A, AXES)", "np.swapaxes(A, AXIS, AXIS)",
        "np.moveaxis(A, AXIS, AXIS)", "np.expand_dims(A, AXIS)", "np.squeeze(A)", "np.real(A)",
        "np.broadcast_to(A, (2, *A.shape))", "A.astype(A.dtype, copy=False)",
    ],
    "cast": ["A.astype(TYPE)", "A.astype(TYPE)", "np.astype(A, TYPE)"],
    "sign": _ufuncs("signbit copysign"),
    "extreme": [
        *_ufuncs("maximum minimum fmax fmin"),
        "np.clip(A, B, C)", "A.clip(max=B)", "np.clip(A, None, None)", "np.max(A, AXES)",
        "A.min(AXES, keepdims=True)", "np.amax(A)", "np.amin(A, AXIS)",
    ],
    "product": ["A * B", "B * A", "np.multiply(A, B)", "np.square(A)"],
    "sum": [
        "np.sum(A, AXES)", "A.sum(AXES, keepdims=True)", "np.mean(A, AXES)", "A.mean()", "A @ V",
        "A @ A.T", "np.dot(A, B)", "np.vdot(A, V)",
    ],
    "spread": ["np.var(A, AXES)", "A.std(AXES, ddof=1)", "np.linalg.norm(A, axis=AXIS)"],
    "rounded": [
        *_ufuncs(
            "exp exp2 expm1 log log2 log10 log1p cbrt hypot power float_power sin cos tan arcsin "
            "arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh deg2rad rad2deg radians "
            "degrees ldexp"
        ),
        "A ** EXPONENT", "A ** EXPONENT", "B ** A", "special.erf(A)", "special.expit(A)",
    ],
    "cancelling": [*_ufuncs("logaddexp logaddexp2"), "np.sinc(A)"],
}  # fmt: skip
WRITES = {
    "exact": [
        *(f"A {op}= B" for op in "+ + - / // % & | ^ << >>".split()),  # noqa: SIM905
        "A[KEY] += B", "A[KEY] -= A[KEY]", "np.subtract(V, B, out=A)", "np.negative(V, A)",
        "np.divmod(V, B, out=(A, None))", "np.round(A, out=A)",
    ],
    "extreme": ["np.clip(V, B, C, out=A)", "np.maximum(A, B, out=A)"],
    "product": ["A *= B", "A *= B", "A[KEY] *= B"],
}  # fmt: skip
KINDS = {"view": 5, "exact": 5, "rounded": 3, "product": 2, "sum": 2, "extreme": 2, "cast": 2}
ERRORS = (TypeError, ValueError, OverflowError, IndexError)
# NumPy's errors that a traced function meets only when it runs, or that are limits of NumPy's own.
NOT_REFUSED_IN_TRACING = "negative integer|assignment|nonzero|0-d|convert|0 cannot"


@dataclass
class Line:
    text: str
    target: str | None = None  # None for a write, and for a line that NumPy refuses
    is_refused: bool = False
    slack: object = None  # the error allowed in each element; None: even a zero's sign must agree


@dataclass
class Program:
    arguments: dict
    closed_over: dict
    lines: list = field(default_factory=list)

    def __str__(self):
        given = (self.arguments | self.closed_over).items()
        head = [f"# {name}: {x.dtype}{list(x.shape)}" for name, x in given]
        return "\n".join(head + [x.text + "  # raises" * x.is_refused for x in self.lines])

    def scope(self, arguments=None):
        arrays = (self.arguments if arguments is None else {}) | self.closed_over
        copies = {name: x.copy(order="K") for name, x in arrays.items()}
        return {"np": np, "special": scipy.special, **copies, **(arguments or {})}

    def run(self, arguments=None):
        scope = self.scope(arguments)
        for line in self.lines:
            if not line.is_refused:
                exec(line.text, scope)
                continue
            with contextlib.suppress(*ERRORS):
                exec(line.text, scope)
                raise AssertionError(f"NumPy refuses `{line.text}`")
        return scope

    @property
    def names(self):
        return [*self.arguments, *(line.target for line in self.lines if line.target)]


class Writer:
    """Adds random lines to a program, trying each in NumPy."""

    def __init__(self, seed):
        self.rng, self.is_smooth = np.random.default_rng(seed), seed % 4 == 3
        sides = [1, 2, 3, 4, 5, 7, 19]
        shape = [self.pick(sides) for _ in range(self.pick([1, 2, 2, 3]))]
        shape[0] = self.pick([shape[0]] * 4 + [70, 300])
        self.types = [self.pick(TYPES), self.pick(TYPES[-2:])]
        if self.is_smooth:
            self.types = self.types[1:]
        shapes = [shape, self.pick([shape, shape, shape[1:]]), shape]
        a, b, k = map(self.array, shapes)
        self.program = Program({"a": a, "b": b}, {"k": k})
        self.usable = ["a", "b"]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def array(self, shape):
        rng, dtype = self.rng, np.dtype(self.pick(self.types))
        if self.is_smooth:
            values = rng.uniform(0.2, 0.9, shape) * self.pick([1, 3, rng.choice([-1, 1], shape)])
        elif dtype.kind == "f":
            values = self.pick([rng.integers(-24, 25, shape) / 4] * 2 + [rng.normal(0, 3, shape)])
            is_special = rng.random(shape) < self.pick([0, 0.3])
            values = np.where(is_special, rng.choice(FLOATS, shape), values)
        elif dtype.kind == "b":
            values = rng.random(shape) < 0.5
        else:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            wide = rng.integers(low, high, shape, dtype, endpoint=True)
            ends = rng.choice(np.array([low, high, high - 1, max(low, -1)], dtype), shape)
            small = rng.integers(self.pick([0, max(low, -9)]), 10, shape, dtype)
            values = np.where(rng.random(shape) < 0.3, self.pick([wide, ends, small]), small)
        return np.array(values, dtype, order=self.pick("CCCF"))

    def variable(self):
        return self.pick(self.usable[-3:] + self.usable)

    def key(self, shape):
        parts = []
        for n in shape[: self.rng.integers(len(shape) + 1) + 1]:
            i, j = (int(i) for i in self.rng.integers(-n, n, 2))
            forms = [":", ":", "::-1", "::2", f"{i}", f"{i}:", f":{j}", f"{i}:{j}", f"{i}::-3"]
            parts += [self.pick(forms)] + ["None"] * (self.rng.random() < 0.1)
        return ", ".join(parts + ["..."] * (not parts or self.rng.random() < 0.2))

    def operand(self):
        number = self.pick(["0.7", "2", "-1.25"] if self.is_smooth else LITERALS)
        return self.pick([self.variable()] * 3 + [f"({number})"] * 2 + ["k"])

    def axes(self, rank):
        return self.pick([None, tuple(i for i in range(rank) if self.rng.random() < 0.6)])

    def filled(self, template, first, scope):
        """The template's text with `first` for A, and the values of its operands."""
        shape, rng, operands = np.shape(scope[first]), self.rng, []
        blanks = {
            "A": lambda: first,
            "V": self.variable,
            "B": self.operand,
            "C": self.operand,
            "KEY": lambda: self.key(shape),
            "BIT": lambda: rng.integers(2),
            "DIGITS": lambda: rng.integers(-2, 3),
            "EXPONENT": lambda: self.pick([0, 1, 2, 3, 4, 5, 11, 70, -1, -2, -7, 0.5, 2.0, 2.4]),
            "TYPE": lambda: repr(self.pick(self.types + TYPES * (not self.is_smooth))),
            "AXIS": lambda: rng.integers(-len(shape), len(shape)) if shape else 1,
            "AXES": lambda: self.axes(len(shape)),
            "ORDER": lambda: rng.permutation(len(shape)).tolist(),
            "SHAPE": lambda: self.pick([shape[::-1], (1, *shape), (-1, *shape[-1:]), (2, -1)]),
        }

        def fill(match):
            text = str(blanks[match[0]]())
            if len(match[0]) == 1:
                operands.append(eval(text, scope))
            return text

        return re.sub(rf"\b({'|'.join(blanks)})\b", fill, template), operands

    def add_line(self):
        program, rng = self.program, self.rng
        if rng.random() < 0.04:
            program.lines.append(Line(self.pick(["k[...] = 1", "k.flat[-1] = 0"])))
            return
        is_write = rng.random() < 0.3
        table = WRITES if is_write else CALLS
        kind = self.pick([kind for kind in table for _ in range(KINDS.get(kind, 1))])
        scope, first, name = program.run(), self.variable(), f"v{len(program.lines)}"
        text, operands = self.filled(self.pick(table[kind]), first, scope)
        operands = [np.array(x) for x in operands]
        line = Line(text if is_write else f"{name} = {text}", None if is_write else name)
        try:
            exec(line.text, scope)
        except ERRORS as error:
            if not re.search(NOT_REFUSED_IN_TRACING, str(error)):
                program.lines.append(Line(text, is_refused=True))
            return
        result = np.asarray(scope[first if is_write else name])
        if not self.is_defined(kind, text, operands, result, scope):
            return
        line.slack = None if self.is_smooth else slack(kind, text, operands, result)
        if line.slack is not None and is_write:
            return
        program.lines.append(line)
        self.usable += [name] * (line.slack is None and not is_write)

    def is_defined(self, kind, text, operands, result, scope):
        """Whether the line can be traced, and NumPy's result is the same on any machine."""
        floats = [x for x in operands if x.dtype.kind == "f"]
        if result.dtype.name not in TYPES or not 0 < result.size < 40_000 or result.ndim > 4:
            return False
        is_huge = any(x.dtype == object for x in operands)  # NumPy may leave it to Python.
        if is_huge and not re.search("[<>=*+] |clip", text):
            return False
        if "where" in text and result.dtype.kind in "iu" and re.search(r"\(-?\d", text):
            return False  # NumPy's own `where` wraps a Python int, which tracing refuses.
        if text.startswith("np.dot") and operands[1].ndim > 2:
            return False
        if text.startswith("np.round") and "out" in text and result.dtype.kind != "f":
            return False  # NumPy does nothing, even if the array is read-only.
        if re.search(r"power| \*\* ", text) and len(operands) == 2:
            base, exponent = (x.astype(float) for x in operands)
            is_root_of_infinity = np.any((base == -np.inf) & (exponent == 0.5))  # NaN, or inf
            if is_root_of_infinity or (self.is_smooth and np.any(base < 0)):
                return False
        part = re.match(r"(\w+\[.*?\]) [-+*]=", text)
        if part and not is_a_view(eval(part[1], scope)):
            return False
        if self.is_smooth:
            sizes = np.abs(result.astype(float))
            is_moderate = np.all((sizes > 1e-2) & (sizes < 1e2))
            return result.dtype.name in self.types and is_moderate
        if kind == "cast" and floats and result.dtype.kind in "iu":
            least = 0 if result.dtype.name in ("uint32", "uint64") else -(2**31)
            return np.all((least < floats[0].astype(float)) & (floats[0].astype(float) < 2**31))
        if kind == "sign":
            return not any(np.isnan(x).any() for x in floats)
        if kind in ("sum", "spread"):  # Whether a partial sum overflows depends on the order.
            largest = 30 if result.dtype == np.float16 else 1e15
            is_safe = all(np.all(np.abs(x[np.isfinite(x)]) < largest) for x in floats)
            is_tiny = any(np.any((x != 0) & (np.abs(x) < 1e-15)) for x in floats)
            is_long = result.dtype == np.float16 and operands[0].size > 60
            return is_safe and not is_tiny and not is_long
        return "reciprocal" not in text or result.dtype.kind == "f" or operands[0].all()


def is_a_view(x):
    return isinstance(x, np.ndarray) and x.size


def slack(kind, text, operands, result):
    """How far each element may be from NumPy's, or None if it must have the same bits."""
    if result.dtype.kind != "f":
        return None
    info = np.finfo(result.dtype)
    reals = [x.astype(float) for x in operands]
    largest = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in reals]
    rounding = ULPS * (
        float(info.eps) * np.abs(result.astype(float)) + float(info.smallest_subnormal)
    )
    if kind == "extreme":  # Between 0.0 and -0.0, NumPy's choice depends on the machine.
        return 0 if any(np.any(np.signbit(x) & (x == 0)) for x in reals) else None
    if kind == "product":  # An inexact product may fuse with a later sum.
        return None if all(map(is_short, reals)) else 0
    if kind == "sum":
        if all(map(is_short, reals)) and max(largest) < 8 and info.bits > 16 and result.all():
            return None
        terms = operands[0].size if "mean" not in text else 1
        return rounding + 4 * ULPS * float(info.eps) * terms * np.prod(largest)
    if kind == "spread":
        scale = largest[0] ** 2 if "var" in text else largest[0]
        return 8 * rounding + 8 * ULPS * float(info.eps) * scale
    if kind == "cancelling":
        return rounding + ULPS * float(info.eps)
    return rounding if kind == "rounded" else None


def is_short(x):
    """Whether any product of two such numbers is exact in float32."""
    finite = x[np.isfinite(x)]
    return np.all((finite * 4 % 1 == 0) & (np.abs(finite) < 512))


def random_program(seed):
    writer = Writer(seed)
    for _ in range(40):
        if sum(not line.is_refused for line in writer.program.lines) < 10:
            writer.add_line()
    return writer.program


def assert_agrees(name, got, wanted, allowed):
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
        f"{name} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
    )
    is_right = got == wanted
    if wanted.dtype.kind == "f":
        if allowed is None:
            is_right &= np.signbit(got) == np.signbit(wanted)
        else:
            is_right |= np.isfinite(wanted) & (np.abs(got.astype(float) - wanted) <= allowed)
        is_right |= np.isnan(got) & np.isnan(wanted)
    wrong = ~np.asarray(is_right)
    assert not wrong.any(), (
        f"{name} at {np.argwhere(wrong)[:3].tolist()} is {got[wrong][:3]}, not {wanted[wrong][:3]}"
    )


def shortened(program):
    """Without its last lines, for as long as tracing says that it cannot know NumPy's layout."""

    def trace(*values):
        scope = program.run(dict(zip(program.arguments, values, strict=True)))
        for name in program.names:
            scope[name].copy()

    while True:
        try:
            phg.jit(trace)(*program.arguments.values())
            return program
        except TypeError as error:
            if "may or may not share memory" not in str(error):
                raise
            program.lines.pop()


def function_of(program, names):
    def f(*values):
        scope = program.run(dict(zip(program.arguments, values, strict=True)))
        return tuple(scope[name] for name in names)

    return f


def check_values(program, names):
    wanted, allowed = program.run(), {line.target: line.slack for line in program.lines}
    got = phg.jit(function_of(program, names))(*program.arguments.values())
    for name, value in zip(names, got, strict=True):
        assert_agrees(name, value, wanted[name], allowed.get(name))


def check_slopes(program, names, rng):
    """The pullback of a random cotangent, along a random direction. False if that is on a kink."""
    point = list(program.arguments.values())
    outputs, pullback = phg.vjp(function_of(program, names), *point)
    cotangents = tuple(rng.normal(size=np.shape(y)).astype(y.dtype) for y in outputs)
    directions = [rng.normal(size=x.shape) for x in point]
    terms = [g * d for g, d in zip(pullback(cotangents), directions, strict=True)]
    lines = [Line(x.text.replace("float32", "float64")) for x in program.lines if not x.is_refused]
    wide = Program({}, {"k": program.closed_over["k"].astype(float)}, lines)

    def value(step):
        moved = (x.astype(float) for x in point)
        scope = wide.run(
            {
                name: np.add(x, step * d, out=x)
                for name, x, d in zip(program.arguments, moved, directions, strict=True)
            }
        )
        return np.concatenate([np.ravel(scope[name]) for name in names])

    is_single = point[0].dtype == np.float32
    step, tolerance = (1e-5, 3e-4) if is_single else (1e-6, 1e-6)
    weights = np.concatenate([np.ravel(c) for c in cotangents])
    values = [value(step * i) for i in (-2, -1, 0, 1, 2)]
    slopes = [(b - a) / step for a, b in itertools.pairwise(values)]
    size = np.abs(weights) @ (np.abs(slopes[1]) + np.abs(values[2]))
    if not np.abs(weights) @ np.abs(np.diff(slopes, 2, 0)).sum(0) < 0.1 * tolerance * size:
        return False
    assert_agrees("the output", np.concatenate([np.ravel(y) for y in outputs]).astype(float),
                  values[2], tolerance * (1 + np.abs(values[2]).max()))  # fmt: skip
    got, wanted = sum(map(np.sum, terms)), weights @ (slopes[1] + slopes[2]) / 2
    assert abs(got - wanted) <= tolerance * size, f"the slope is {got}, not {wanted}"
    return True


def check(seed, compiled=True):
    """Every variable in the interpreter, and the last few compiled."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program, rng = random_program(seed), np.random.default_rng(seed)
        try:
            names = shortened(program).names
            last = list(dict.fromkeys([*names[-2:], *rng.permutation(names)]))[:COMPILED_OUTPUTS]
            for manner, chosen in [(interpreted, names), (contextlib.nullcontext, last)]:
                with manner():
                    if seed % 4 == 3:
                        check_slopes(program, chosen, rng)
                    else:
                        check_values(program, chosen)
                if not compiled:
                    break
        except Exception as error:
            error.add_note(f"in the program of seed {seed}:\n{program}")
            raise


def main():
    parser = argparse.ArgumentParser(description="Hold traced NumPy against NumPy.")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--interpreted", action="store_true", help="compile nothing")
    options = parser.parse_args()
    failed = []
    for seed in range(options.first, options.end):
        print(f"seed {seed}", end="\r", file=sys.stderr)  # It stays in sight after a crash.
        try:
            check(seed, not options.interpreted)
        except Exception:
            failed.append(seed)
            traceback.print_exc(limit=-2, file=sys.stdout)
            sys.stdout.flush()
    print(f"{options.end - options.first - len(failed)} passed, {len(failed)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
