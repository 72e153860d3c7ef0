"""Check derivatives against central differences in float64, and then in their own types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..tracing import trees
from ..tracing.arrays import WHITE, as_integer
from ..tracing.derivatives import ArgumentName, mark, with_radii_of
from ..tracing.values import FLOAT32, FLOAT64, Traced, lift
from .checking_types import (
    Arrays,
    CheckedArgument,
    OwnTypeChecker,
    as_numpy,
    in_float64,
    joined,
    parted,
)
from .operators import Operator
from .transforms import jvp, vjp

_SAMPLES = 12  # elements of a large input that are also nudged one at a time
_RETRIES = 8
_STRETCH = 100  # of the step, for a second opinion on an element that seems wrong


@dataclass
class Finding:
    """`checked` and `kinks` count comparisons of one output element along one direction."""

    input: str
    derivative: str
    checked: int = 0
    kinks: int = 0
    error: float = 0  # the largest, relative to the derivative's typical size
    # For a first derivative: how the code for the arguments' own types compares with float64.
    own_type: str = ""
    own_skipped: int = 0
    own_error: float = 0

    def __str__(self) -> str:
        text = (
            f"{self.input}: {self.derivative} {'ok' if self.checked else 'not checked'}, "
            f"{self.checked} compared, {self.kinks} skipped on kinks, "
            f"largest relative error {self.error:.1e}"
        )
        own = f"; as run in {self.own_type}, {self.own_error:.1e} with {self.own_skipped} skipped"
        return text + own if self.own_type else text


class Report(list[Finding]):
    def __str__(self) -> str:
        return "\n".join(map(str, self))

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
    the two one-sided differences disagree there is a kink, which is counted and skipped. That is in
    float64. The first derivatives for the arguments' own types are then held against those.
    """
    modes = (modes,) if isinstance(modes, str) else modes
    if order < 1 or not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(
            f"`order` must be at least 1 and `modes` among 'fwd' and 'rev', not {order} and {modes}"
        )
    if eps is not None and not eps > 0:
        raise ValueError(f"`eps` must be positive, not {eps}")
    if not isinstance(args, tuple | list):
        raise TypeError("`args` must be a tuple, with one item for each argument")
    listed = list(trees.paths(tuple(args)))
    given = [as_numpy(x) for _, x in listed]
    found = [_start(f, path, x) for (path, _), x in zip(listed, given, strict=True)]
    moving = {i: start for i, start in enumerate(found) if start is not None}
    if not moving:
        raise ValueError("`args` holds no float, and no uint8 or uint16 image, to check")
    arguments = list(moving.values())

    def flat(*values: Traced) -> list[Traced]:
        seen = list(given)
        for i, x in zip(moving, values, strict=True):
            seen[i] = x
        return [lift(y) for y in trees.leaves(f(*trees.with_leaves(tuple(args), seen)))]

    def of_reals(*values: Traced) -> list[Traced]:
        """`f` may write to its arguments, so it gets copies."""
        pairs = zip(arguments, values, strict=True)
        return flat(
            *(as_integer(x, a.type, a.white) if a.white > 1 else x.copy() for a, x in pairs)
        )

    names = [str(ArgumentName(f, listed[i][0])) for i in moving]
    settings = _Settings(
        tuple(dict.fromkeys(modes)), eps or 1e-6, 1e-3 if rtol is None else rtol, atol
    )
    report = Report()
    _check(of_reals, [a.value for a in arguments], names, "", order, settings, report)
    # Float64 is a sharper reference than differences are.
    own = OwnTypeChecker(flat, of_reals, arguments, settings.rtol / 10, atol or 0)
    for finding, (i, mode) in zip(report, product(range(len(names)), settings.modes), strict=False):
        type, finding.own_skipped, finding.own_error = own.check(mode, i, names[i])
        finding.own_type = type.name
    own.check_values()
    return report


def _start(f: Callable, path: tuple, given: Any) -> CheckedArgument | None:
    """None for an argument that is held fixed."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "fiu":
        # This refuses what `asarray` would strip of a mask.
        lift(given, f"'{ArgumentName(f, path)}'")
    x = np.asarray(given)
    type = x.dtype.newbyteorder("=")
    if isinstance(f, Operator) and len(path) == 1 and path[0] < len(f.parameters):
        parameter = list(f.parameters.values())[path[0]]
        if parameter.dtype is not None and parameter.dtype.kind != "f":
            own = type if type in WHITE or type.kind == "f" else FLOAT32
            return (
                CheckedArgument(x.astype(FLOAT64), own) if f.is_relaxed and parameter.ndim else None
            )
    if type in WHITE:
        return CheckedArgument(np.asarray(x / WHITE[type]), type, WHITE[type])
    is_pythons = isinstance(given, int | float | list) and not isinstance(given, np.generic)
    is_real = type.kind == "f" or (type.kind == "i" and is_pythons)
    return CheckedArgument(x.astype(FLOAT64), None if is_pythons else type) if is_real else None


class _Settings(NamedTuple):
    modes: tuple[str, ...]
    eps: float
    rtol: float
    atol: float | None


class _Slopes(NamedTuple):
    """What differences along one direction say about each output element."""

    slope: np.ndarray
    allowed: np.ndarray  # the error that a derivative may have
    uncertain: np.ndarray  # the error that the differences may have, which is far smaller
    smooth: np.ndarray


class _Verdict(NamedTuple):
    is_wrong: bool
    is_suspect: bool  # within what is allowed, but one wrong element among many would look so
    error: float
    ours: float
    theirs: float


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
        self.base = joined(self.outputs)
        self.weights = self.rng.uniform(0.5, 1.5, self.base.size) * self.rng.choice(
            [-1, 1], self.base.size
        )

    def value(self, at: Arrays) -> Arrays:
        def held() -> list[Traced]:
            pairs = [(mark(lift(x))[0], lift(base)) for x, base in zip(at, self.point, strict=True)]
            return [with_radii_of(y, pairs) for y in self.f(*(m for m, _ in pairs))]

        return in_float64(held)

    def differences(self, i: int, direction: np.ndarray, stretch: float = 1) -> _Slopes:
        x = self.point[i]
        step = stretch * self.settings.eps * (np.abs(x[np.isfinite(x)]).max(initial=0) or 1)

        def nudged(by: float) -> np.ndarray:
            try:
                return joined(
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
            smooth = bend <= np.maximum(allowed, 1e-3 * np.abs(slope))
            return _Slopes(slope, allowed, noise + bend + 1e-7 * np.abs(slope), smooth)

    def judge(self, mode: str, i: int, direction: np.ndarray, found: _Slopes) -> _Verdict:
        slope, allowed, uncertain, smooth = found
        theirs, allowed, uncertain = slope[smooth], allowed[smooth], uncertain[smooth]
        if mode == "fwd":
            tangents = [direction if j == i else np.zeros_like(x) for j, x in enumerate(self.point)]
            ours = joined(in_float64(lambda: jvp(self.f, self.point, tangents)[1]))[smooth]
        else:
            # Signs that follow the slopes keep the sum from cancelling, so no error hides in it.
            signs = np.sign(np.where(slope == 0, self.weights, slope))
            weights = np.where(smooth, np.abs(self.weights) * signs, 0)
            cotangents = parted(weights, self.outputs)
            gradient = in_float64(lambda: vjp(self.f, *self.point)[1](cotangents))[i]
            ours = np.array([np.vdot(gradient[direction != 0], direction[direction != 0])])
            weights = weights[smooth]
            # Outputs that the nudge left unchanged add no error, however many they are.
            moved = np.abs(weights) * (theirs != 0)
            allowed = np.array([max(moved @ allowed, allowed.max())])
            uncertain = np.array([max(np.linalg.norm(moved * uncertain), uncertain.max())])
            theirs = np.array([weights @ theirs])
        error = np.nan_to_num(np.abs(ours - theirs), nan=np.inf)
        worst = np.argmax(error - allowed)
        is_wrong = error[worst] > allowed[worst]
        relative = error.max() / (np.abs(theirs).max() + allowed.max() + 1e-300)
        is_suspect = is_wrong or (error > uncertain).any()
        return _Verdict(is_wrong, is_suspect, relative, ours[worst], theirs[worst])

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
            found = self.differences(i, first)
            smooth = found.smooth & self.differences(i, second).smooth
            self.compare(i, first, found._replace(smooth=smooth), findings)

    def compare(
        self, i: int, direction: np.ndarray, found: _Slopes, findings: dict[str, Finding]
    ) -> None:
        for mode, finding in findings.items():
            finding.kinks += int((~found.smooth).sum())
            if not found.smooth.any():
                continue
            verdict = self.judge(mode, i, direction, found)
            if verdict.is_wrong or (verdict.is_suspect and np.count_nonzero(direction) > 1):
                tries = _RETRIES if verdict.is_wrong else 1
                self.locate(mode, i, direction, found.smooth, finding, tries)
            if verdict.is_wrong:
                finding.kinks += 1
            else:
                finding.checked += int((found.smooth & (found.slope != 0)).sum()) or 1
                finding.error = max(finding.error, verdict.error)

    def agrees_at_a_longer_step(
        self, mode: str, i: int, direction: np.ndarray, smooth: np.ndarray
    ) -> bool:
        """Where terms cancel, as in `1 - cos(x)`, differences are noisier than it seems."""
        near, far = (self.differences(i, direction, stretch) for stretch in (1, _STRETCH))
        smooth = smooth & near.smooth
        before, after = (
            self.judge(mode, i, direction, found._replace(smooth=smooth)) for found in (near, far)
        )
        has_shrunk = abs(after.ours - after.theirs) < abs(before.ours - before.theirs) / 10
        is_rounded_zero = before.theirs == 0 and abs(before.ours) < 1e-14
        return has_shrunk or is_rounded_zero or not after.is_wrong

    def locate(
        self, mode: str, i: int, along: np.ndarray, smooth: np.ndarray, finding: Finding, tries: int
    ) -> None:
        """Halve a failing direction down to one element. Kinks in disguise do not survive that."""
        pending, budget = [np.flatnonzero(along)], tries * 2 * (along.size.bit_length() + 2)
        while pending and (budget := budget - 1):
            positions, part = pending.pop(), np.zeros_like(along)
            part.flat[positions] = along.flat[positions] if len(positions) > 1 else 1
            found = self.differences(i, part)
            if not (smooth & found.smooth).any():
                continue
            verdict = self.judge(mode, i, part, found._replace(smooth=smooth & found.smooth))
            if len(positions) > 1:
                pending += np.array_split(positions, 2) if verdict.is_suspect else []
            elif verdict.is_wrong and not self.agrees_at_a_longer_step(mode, i, part, smooth):
                element = tuple(map(int, np.unravel_index(positions[0], along.shape)))
                raise AssertionError(
                    f"the {finding.derivative} derivative with respect to '{finding.input}' is "
                    f"wrong at element {element}: it gives {verdict.ours:.9g}, but finite "
                    f"differences give {verdict.theirs:.9g}"
                )
