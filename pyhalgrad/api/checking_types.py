"""Hold the code that users run, in their arguments' own types, against the same code in float64.

The two may differ for three innocent reasons, and an error is reported only once each is ruled out:

- At a kink they may take different sides, and where terms cancel, float32 is noisy. Neither repeats
  itself at nearby points, as a wrong derivative does.
- Rounding may change the function itself, as when `floor(x * 0.1)` picks another pixel. Then the
  differences of the float32 function show it too.
- A slope may be too small to move a float32 output, as far out on a sigmoid.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..tracing import trees
from ..tracing.graph import Graph
from ..tracing.values import FLOAT32, FLOAT64, is_foreign, lift, traced
from .transforms import jit, jvp, vjp

_NEARBY_POINTS = 24  # Noise passes for an error at each with a chance of about 1 in 3.
_NUDGE = 1e-3  # of each element, to reach a nearby point
_STEP = 2e-2  # of the largest element, for differences that float32 can resolve
_GROSS = 0.1  # A relative error this large need not be steady to count.

Arrays = list[np.ndarray]


class CheckedArgument(NamedTuple):
    """An argument that is checked. Its values are handled in float64."""

    value: np.ndarray
    type: Any  # a dtype, or None for Python's numbers and lists
    white: int = 1  # how many integer levels make 1

    def in_own_type(self, value: np.ndarray) -> Any:
        if self.type is None:
            return value.tolist()
        if self.type.kind == "f":
            return np.asarray(value, self.type)
        return np.rint(value * self.white).clip(0, np.iinfo(self.type).max).astype(self.type)

    def rounded(self, value: np.ndarray) -> np.ndarray:
        return np.asarray(np.asarray(self.in_own_type(value), FLOAT64) / self.white)

    @property
    def level(self) -> float:
        """The step between an integer image's values, or 0."""
        return 1 / self.white if self.type is not None and self.type.kind == "u" else 0

    @property
    def scale(self) -> float:
        return np.abs(self.value[np.isfinite(self.value)]).max(initial=0) or 1


class Outcome(NamedTuple):
    type: np.dtype  # the narrowest among the results
    skipped: int  # elements that differ for an innocent reason
    error: float  # the largest among the others, relative to the derivative's typical size


def as_numpy(x: Any) -> Any:
    return np.array(x.tolist(), lift(x).dtype) if is_foreign(x) else x


def in_float64(compute: Callable[[], Any]) -> Arrays:
    with traced(order=0):
        outputs = [lift(y) for y in trees.leaves(compute())]
    return [np.asarray(as_numpy(y)) for y in Graph(outputs, in_float64=True).run()]


def joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(as_numpy(array)) for array in arrays], dtype=FLOAT64)


def parted(values: np.ndarray, like: Sequence[np.ndarray]) -> Arrays:
    parts = np.split(values, np.cumsum([y.size for y in like])[:-1])
    return [part.reshape(y.shape) for part, y in zip(parts, like, strict=True)]


class _Pair(NamedTuple):
    """The same elements from the code for the arguments' own types, and from float64."""

    own: np.ndarray
    exact: np.ndarray

    @property
    def error(self) -> np.ndarray:
        """Infinite where only `own` is not finite; 0 where float64 has nothing to say."""
        error = np.where(np.isfinite(self.own), self.own - self.exact, np.inf)
        return np.where(np.isfinite(self.exact), error, 0)

    @property
    def size(self) -> np.ndarray:
        """What an error is relative to. A small element may be the sum of typical ones."""
        sizes = np.abs(np.where(np.isfinite(self.exact), self.exact, 0))
        return sizes + (np.median(sizes[sizes > 0]) if sizes.any() else 0) + 1e-300


class OwnTypeChecker:
    """`own` takes the arguments in their own types, and `exact` takes them in float64."""

    def __init__(
        self,
        own: Callable,
        exact: Callable,
        arguments: Sequence[CheckedArgument],
        rtol: float,
        atol: float,
    ) -> None:
        self.own, self.exact, self.arguments, self.atol = own, exact, arguments, atol
        self.rng = np.random.default_rng(0)
        self.point = [a.value for a in arguments]
        self.outputs = [np.asarray(as_numpy(y)) for y in self.own_outputs(self.point)]
        types = [x.dtype for x in self.outputs] + [a.type for a in arguments]
        reals = [t for t in types if t is not None and t.kind == "f"]
        self.type = min(reals, key=lambda t: t.itemsize, default=FLOAT64)
        # Even a float64 result may come of float32 arrays that the function closes over.
        self.epsilon = max(float(np.finfo(t).eps) for t in (self.type, FLOAT32))
        self.rtol = max(rtol, 16 * self.epsilon)
        self.is_finite = np.isfinite(joined(self.outputs))
        self.cotangent = self.random(self.is_finite.shape) * self.is_finite
        self.tangents = [self.random(x.shape) for x in self.point]
        self.gradients: tuple[Arrays, list[_Pair]] | None = None

    def random(self, shape: tuple[int, ...]) -> np.ndarray:
        """Values that any float type holds exactly, none of them near 0."""
        return np.asarray(self.rng.integers(64, 192, shape) / 128 * self.rng.choice([-1, 1], shape))

    def in_own_types(self, at: Arrays) -> list[Any]:
        return [a.in_own_type(x) for a, x in zip(self.arguments, at, strict=True)]

    def own_outputs(self, at: Arrays) -> list[Any]:
        return jit(lambda *x: self.own(*map(lift, x)))(*self.in_own_types(at))

    def values(self, at: Arrays) -> _Pair:
        exact = in_float64(lambda: self.exact(*map(lift, at)))
        if [y.shape for y in exact] != [y.shape for y in self.outputs]:
            raise ValueError("the output's shape depends on the arguments' values")
        return _Pair(joined(self.own_outputs(at)), joined(exact))

    def derivative(self, mode: str, i: int, at: Arrays) -> _Pair:
        if mode == "fwd":
            tangents = [t * (j == i) for j, t in enumerate(self.tangents)]
            own = jvp(self.own, self.in_own_types(at), tangents)[1]
            exact = joined(in_float64(lambda: jvp(self.exact, at, tangents)[1]))
            return _Pair(joined(own), np.where(self.is_finite, exact, np.nan))
        if self.gradients is None or self.gradients[0] is not at:
            cotangents = parted(self.cotangent, self.outputs)
            own = vjp(self.own, *self.in_own_types(at))[1](cotangents)  # in two phases
            both = zip(own, in_float64(lambda: vjp(self.exact, *at)[1](cotangents)), strict=True)
            self.gradients = at, [_Pair(joined([a]), joined([b])) for a, b in both]
        own, exact = self.gradients[1][i]
        # An output that has overflowed has no cotangent here, but 0 times its slope is still NaN.
        return _Pair(own, np.where(np.isfinite(own) | self.is_finite.all(), exact, np.nan))

    def moved(self, i: int, step: Any) -> Arrays:
        value = self.arguments[i].rounded(self.point[i] + step)
        return [*self.point[:i], value, *self.point[i + 1 :]]

    def is_valid(self, at: Arrays) -> bool:
        with contextlib.suppress(ValueError):  # past the end of a parameter's range
            return bool(self.values(at))
        return False

    def nearby_points(self) -> Iterator[Arrays]:
        signs = [
            [s for s in (-1, 1) if x.ndim or self.is_valid(self.moved(i, s * _NUDGE * a.scale))]
            for i, (a, x) in enumerate(zip(self.arguments, self.point, strict=True))
        ]
        for _ in range(_NEARBY_POINTS):
            point = []
            for a, allowed in zip(self.arguments, signs, strict=True):
                x = a.value
                sign = self.rng.choice(allowed or [0], x.shape)
                # A root refuses less than 0.
                sign = np.where(x == 0, max(allowed, default=0), sign)
                size = max(_NUDGE, 4 * self.epsilon) * np.where(x == 0, a.scale, np.abs(x))
                step = np.maximum(size * self.rng.uniform(0.1, 1, x.shape), a.level)
                point.append(a.rounded(x + sign * step))
            yield point

    def is_off(self, pair: _Pair) -> np.ndarray:
        limits = np.finfo(self.type)
        allowed = self.rtol * pair.size + self.atol + limits.tiny
        return (np.abs(pair.error) > allowed) & (np.abs(pair.exact) < limits.max / 2)

    def stays_off(self, first: _Pair, measure: Callable[[Arrays], _Pair]) -> np.ndarray:
        """The elements whose error is steady, or gross, at the point and all round it."""
        steady = self.is_off(first)
        gross, count = steady & (np.abs(first.error) > _GROSS * first.size), 0
        for at in self.nearby_points() if steady.any() else ():
            try:
                pair = measure(at)
            except ValueError:
                continue
            ratio = pair.error / first.error
            steady &= self.is_off(pair) & (ratio > 0.5) & (ratio < 2)
            gross &= np.abs(pair.error) > _GROSS * pair.size
            count += 1
            if not (steady | gross).any():
                break
        return (steady | gross) & (count > _NEARBY_POINTS // 2)

    def is_explained(self, i: int, direction: np.ndarray, weights: np.ndarray, gap: float) -> bool:
        """Whether rounding in the function accounts for a `gap` in `weights @ J @ direction`."""
        argument = self.arguments[i]
        step = max(_STEP * argument.scale, 2 * argument.level)
        ends = [self.moved(i, sign * step * direction) for sign in (1, -1)]
        up, down = (self.values(at if self.is_valid(at) else self.point) for at in ends)
        used = np.isfinite(up.error + down.error) & np.isfinite(up.exact + down.exact)
        weights = weights[used]
        drift = weights @ (up.error - down.error)[used] / (2 * step)
        sizes = np.abs(weights * up.exact[used])
        size = max(sizes[(up.exact != down.exact)[used]].sum(), sizes.max(initial=0))
        return gap <= 4 * abs(drift) + 8 * self.epsilon * size / argument.scale

    def check(self, mode: str, i: int, name: str) -> Outcome:
        with np.errstate(all="ignore"):
            pair = self.derivative(mode, i, self.point)
            wrong = self.stays_off(pair, lambda at: self.derivative(mode, i, at))
            error = np.where(wrong, pair.error, 0)
            signs, gap = np.sign(error), np.abs(error).sum()
            if mode == "fwd":
                direction, weights, like = self.tangents[i], signs, self.outputs
            else:
                like = [self.point[i]]
                direction, weights = parted(signs, like)[0], self.cotangent
            if wrong.any() and not self.is_explained(i, direction, weights, gap):
                what = f"the {mode} derivative with respect to '{name}'"
                raise self.failure(what, "output " * (mode == "fwd"), pair, error, like)
            relative = np.abs(pair.error / pair.size)
        agrees = relative <= self.rtol
        return Outcome(self.type, int((~agrees).sum()), relative[agrees].max(initial=0))

    def check_values(self) -> None:
        """Rounding may change any one output, but it does not scale nearly all of them one way."""
        with np.errstate(all="ignore"):
            pair = self.values(self.point)
            floor = self.rtol * max(a.scale for a in self.arguments)
            off = self.is_off(pair) & self.is_finite & (np.abs(pair.error) > floor)
            enough = max(0.9 * np.count_nonzero(np.abs(pair.exact) > floor), 16)
            signs = np.sign(pair.error * pair.exact)
            if abs(signs[off].sum()) >= enough:
                wrong = off & self.stays_off(pair, self.values)
                if wrong.sum() >= enough:
                    error = np.where(wrong, pair.error, 0)
                    raise self.failure("the output", "", pair, error, self.outputs)

    def failure(
        self, what: str, owner: str, pair: _Pair, error: np.ndarray, like: Arrays
    ) -> AssertionError:
        worst = np.argmax(np.abs(error) / pair.size)
        parts = parted(np.arange(error.size) == worst, like)
        element = next(tuple(map(int, found)) for part in parts for found in np.argwhere(part))
        return AssertionError(
            f"{what} is wrong in {self.type} at {owner}element {element}: it gives "
            f"{pair.own[worst]:.9g}, but in float64 it gives {pair.exact[worst]:.9g}"
        )
