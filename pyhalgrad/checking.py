"""Check derivatives against central differences, taken in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .tracing import trees
from .tracing.arrays import WHITE, as_integer
from .tracing.derivatives import mark, with_radii_of
from .tracing.graph import Graph
from .tracing.values import FLOAT64, Traced, is_foreign, lift, traced
from .transforms import argument_name, jvp, vjp

_SAMPLES = 12  # elements of a large input that are also nudged one at a time
_RETRIES = 8

Arrays = list[np.ndarray]


@dataclass
class Finding:
    """`checked` and `kinks` count comparisons of one output element along one direction."""

    input: str
    derivative: str
    checked: int = 0
    kinks: int = 0
    error: float = 0  # the largest, relative to the derivative's typical size


class Report(list[Finding]):
    def __str__(self) -> str:
        return "\n".join(
            f"{f.input}: {f.derivative} {'ok' if f.checked else 'not checked'}, {f.checked} compared, "
            f"{f.kinks} skipped on kinks, largest relative error {f.error:.1e}"
            for f in self
        )

    __repr__ = __str__


def check_grads(
    f: Callable,
    args: Sequence[Any],
    order: int = 1,
    modes: Sequence[str] = ("fwd", "rev"),
    eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Raises AssertionError, naming the input and the element, if a derivative of `f` is wrong.

    Each input is nudged along random directions, and a sample of its elements one at a time. Where
    the two one-sided differences disagree there is a kink, which is counted and skipped.
    """
    modes = (modes,) if isinstance(modes, str) else modes
    if order < 1 or not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(
            f"`order` must be at least 1 and `modes` among 'fwd' and 'rev', not {order} and {modes}"
        )
    if not isinstance(args, tuple | list):
        raise TypeError("`args` must be a tuple, with one item for each argument")
    paths, given = zip(*trees.paths(tuple(args)), strict=True)
    given = tuple(np.asarray(x.tolist() if is_foreign(x) else x) for x in given)
    types = [x.dtype.newbyteorder("=") for x in given]
    point = [np.asarray(x / WHITE.get(t, 1), FLOAT64) for x, t in zip(given, types, strict=True)]

    def flat(*values: Traced) -> list[Traced]:
        seen = (
            as_integer(x, t, WHITE[t]) if t in WHITE else x
            for x, t in zip(values, types, strict=True)
        )
        return [lift(y) for y in trees.leaves(f(*trees.with_leaves(tuple(args), seen)))]

    names = [argument_name(f, path) for path in paths]
    settings = _Settings(tuple(modes), eps or 1e-6, 1e-3 if rtol is None else rtol, atol)
    report = Report()
    _check(flat, point, names, "", order, settings, report)
    return report


class _Settings(NamedTuple):
    modes: tuple[str, ...]
    eps: float
    rtol: float
    atol: float | None


def _in_float64(compute: Callable[[], Any]) -> Arrays:
    with traced(order=0):
        outputs = [lift(y) for y in trees.leaves(compute())]
    return [
        np.asarray(y.tolist() if is_foreign(y) else y)
        for y in Graph(outputs, in_float64=True).run()
    ]


def _joined(arrays: Arrays) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def _check(
    f: Callable,
    point: Arrays,
    names: Sequence[str],
    of: str,
    order: int,
    settings: _Settings,
    report: Report,
) -> None:
    checker = _Checker(f, point, settings)
    for i, name in enumerate(names):
        findings = {mode: Finding(name, mode + of) for mode in settings.modes}
        checker.check_input(i, findings)
        report += findings.values()
    if order > 1:
        tangents = [checker.rng.normal(size=x.shape) for x in point]
        cotangents = [checker.rng.normal(size=y.shape) for y in checker.outputs]
        derivatives = {
            "fwd": lambda *x: jvp(f, x, tangents)[1],
            "rev": lambda *x: list(vjp(f, *x)[1](cotangents)),
        }
        for mode in settings.modes:
            _check(derivatives[mode], point, names, f" of {mode}{of}", order - 1, settings, report)


class _Checker:
    def __init__(self, f: Callable, point: Arrays, settings: _Settings) -> None:
        self.f, self.point, self.settings = f, point, settings
        self.rng = np.random.default_rng(0)
        self.outputs = self.value(point)
        self.base = _joined(self.outputs)
        self.weights = self.rng.uniform(0.5, 1.5, self.base.size) * self.rng.choice(
            [-1, 1], self.base.size
        )

    def value(self, at: Arrays) -> Arrays:
        def held() -> list[Traced]:
            pairs = [(mark(lift(x))[0], lift(base)) for x, base in zip(at, self.point, strict=True)]
            return [with_radii_of(y, pairs) for y in self.f(*(m for m, _ in pairs))]

        return _in_float64(held)

    def differences(
        self, i: int, direction: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each output element: the slope, the error to allow, and whether it is smooth there."""
        x = self.point[i]
        step = self.settings.eps * (np.abs(x[np.isfinite(x)]).max(initial=0) or 1)

        def nudged(by: float) -> np.ndarray:
            try:
                return _joined(
                    self.value([*self.point[:i], x + by * direction, *self.point[i + 1 :]])
                )
            except ValueError:  # past the end of a parameter's range
                return np.full(self.base.shape, np.nan)

        with np.errstate(invalid="ignore"):
            right, left = (nudged(step) - self.base) / step, (self.base - nudged(-step)) / step
            slope, bend = (right + left) / 2, np.abs(right - left)
            sizes = np.abs(self.base[np.isfinite(self.base)])
            noise = 2e-13 * (np.abs(self.base) + (sizes.mean() if sizes.size else 0)) / step
            noise = noise if self.settings.atol is None else self.settings.atol
            calm = np.abs(slope[(bend < np.abs(slope)) & (np.abs(slope) > noise)])
            allowed = noise + self.settings.rtol * (
                np.abs(slope) + (0.01 * np.median(calm) if calm.size else 0)
            )
            return slope, allowed, bend <= np.maximum(allowed, 1e-3 * np.abs(slope))

    def excess(
        self, mode: str, i: int, direction: np.ndarray, found: tuple
    ) -> tuple[float, float, float, float]:
        """The worst error over its allowance, the relative error, and the two values there."""
        slope, allowed, smooth = found
        if mode == "fwd":
            tangents = [direction if j == i else np.zeros_like(x) for j, x in enumerate(self.point)]
            ours = _joined(_in_float64(lambda: jvp(self.f, self.point, tangents)[1]))[smooth]
            theirs, allowed = slope[smooth], allowed[smooth]
        else:
            # Signs that follow the slopes keep the sum from cancelling, so no error hides in it.
            weights = np.where(
                smooth, np.abs(self.weights) * np.sign(np.where(slope == 0, self.weights, slope)), 0
            )
            parts = np.split(weights, np.cumsum([y.size for y in self.outputs])[:-1])
            cotangents = [
                part.reshape(y.shape) for part, y in zip(parts, self.outputs, strict=True)
            ]
            gradient = _in_float64(lambda: vjp(self.f, *self.point)[1](cotangents))[i]
            ours = np.array([np.vdot(gradient[direction != 0], direction[direction != 0])])
            theirs = np.array([weights[smooth] @ slope[smooth]])
            allowed = np.array([np.abs(weights[smooth]) @ allowed[smooth]])
        error = np.nan_to_num(np.abs(ours - theirs), nan=np.inf)
        worst = np.argmax(error - allowed)
        relative = error.max() / (np.abs(theirs).max() + allowed.max() + 1e-300)
        return error[worst] - allowed[worst], relative, ours[worst], theirs[worst]

    def check_input(self, i: int, findings: dict[str, Finding]) -> None:
        x = self.point[i]
        chosen = np.unique([0, x.size - 1, *self.rng.permutation(x.size)[:_SAMPLES]])
        for position in chosen:
            unit = np.zeros_like(x)
            unit.flat[position] = 1
            self.compare(i, unit, self.differences(i, unit), findings)
        if x.size > len(chosen):
            # Kinks can cancel along one direction, but hardly along two.
            first, second = self.rng.normal(size=(2, *x.shape))
            slope, allowed, smooth = self.differences(i, first)
            self.compare(
                i, first, (slope, allowed, smooth & self.differences(i, second)[2]), findings
            )

    def compare(
        self, i: int, direction: np.ndarray, found: tuple, findings: dict[str, Finding]
    ) -> None:
        smooth = found[2]
        for mode, finding in findings.items():
            finding.kinks += int((~smooth).sum())
            if not smooth.any():
                continue
            excess, relative, *_ = self.excess(mode, i, direction, found)
            if excess > 0:
                self.locate(mode, i, direction, smooth, finding)
                finding.kinks += 1
            else:
                finding.checked += int((smooth & (found[0] != 0)).sum()) or 1
                finding.error = max(finding.error, relative)

    def locate(
        self, mode: str, i: int, direction: np.ndarray, smooth: np.ndarray, finding: Finding
    ) -> None:
        """Halve a failing direction down to one element. Kinks in disguise do not survive that."""
        pending, budget = [np.flatnonzero(direction)], _RETRIES * 2 * direction.size.bit_length()
        while pending and (budget := budget - 1):
            positions, part = pending.pop(), np.zeros_like(direction)
            part.flat[positions] = direction.flat[positions] if len(positions) > 1 else 1
            slope, allowed, still = self.differences(i, part)
            if not (smooth & still).any():
                continue
            excess, _, ours, theirs = self.excess(mode, i, part, (slope, allowed, smooth & still))
            if excess > 0 and len(positions) == 1:
                element = tuple(map(int, np.unravel_index(positions[0], direction.shape)))
                raise AssertionError(
                    f"the {finding.derivative} derivative with respect to '{finding.input}' is wrong at element "
                    f"{element}: it gives {ours:.9g}, but finite differences give {theirs:.9g}"
                )
            pending += np.array_split(positions, 2) if excess > 0 else []
