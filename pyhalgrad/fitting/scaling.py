"""Measuring each parameter's scale, so that a fit does not depend on the units it comes in."""

import math
from collections.abc import Sequence

from .objective import Point
from .run import Run
from .vectors import add, each, inner, peaks

_PROBE = 0.01  # Of a parameter's size: far above float32 rounding, and still local.
_RETRY_FACTOR = 30.0
_TRIES = 8


def curvatures(run: Run, point: Point, batch: Sequence[int] | None = None) -> dict[str, float]:
    """For each parameter, a positive second derivative of the loss along its own gradient.

    It comes from the change in that gradient over a short move, which needs no further program.
    """
    free = run.space.free(point.params, point.gradient)
    gradient = each(lambda slope, mask: slope * mask, point.gradient, free)
    sizes, slopes = peaks(point.params), peaks(gradient)

    def measure(name: str) -> float:
        if not slopes[name]:
            return (abs(point.loss) or 1.0) / (sizes[name] or 1.0) ** 2
        length, secant, growing = _PROBE * (sizes[name] or 1.0), 0.0, True
        for _ in range(_TRIES):
            factors = {key: -length / slopes[name] * (key == name) for key in gradient}
            probe = run.evaluate(run.space.clip(add(point.params, gradient, factors)), batch)
            # Zero gives no hint of a size, and 1 may be far too much.
            if not probe.finite or (not sizes[name] and probe.loss > 2 * abs(point.loss)):
                length, growing = length / _RETRY_FACTOR, False
                continue
            move = add(probe.params, point.params, -1.0)[name]
            change = abs(inner(move, add(probe.gradient, point.gradient, -1.0)[name]))
            secant = change / (inner(move, move) or math.inf)
            if not growing or change >= 1e-3 * abs(inner(move, gradient[name])):
                break
            if probe.loss < point.loss - 1e-3 * abs(point.loss):
                break  # A straight slope, as l1 has, and long enough to matter.
            length *= _RETRY_FACTOR
        # Near an inflection the secant vanishes; the floor keeps Newton's step within reason.
        return max(secant, slopes[name] * _PROBE / length)

    return {name: measure(name) for name in gradient}
