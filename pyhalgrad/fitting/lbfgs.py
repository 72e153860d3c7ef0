"""SciPy's L-BFGS-B, on scaled parameters."""

import contextlib
import math
from typing import Any

import numpy as np

from .objective import Point
from .run import Run
from .scaling import curvatures
from .vectors import Params, add, dot, flatten, size, unflatten


class _Stalled(Exception):
    """Ends a round."""


def lbfgs(run: Run, params: Params, state: dict[str, Any]) -> str:
    """Descend in rounds, each scaled afresh, until a whole round gains nothing.

    One failed line search proves little in float32, where a badly scaled step drowns in rounding.
    """
    point = run.evaluate(params)
    run.record(point)
    while True:
        start = point
        point, obstacle = _round(run, start)
        if run.stalled(start, point):
            if obstacle:
                raise run.not_finite(obstacle)
            return "no step lowers the loss further"


def _round(run: Run, start: Point) -> tuple[Point, Point | None]:
    """The point where SciPy stalls, and the last one met on the way that was not finite."""
    from scipy.optimize import Bounds, minimize

    origin, (low, high) = flatten(start.params), run.space.near(start.params).flat_bounds()
    slope = flatten(start.gradient) * flatten(run.space.free(start.params, start.gradient))
    if not slope.any():
        return start, None
    # In these units the Hessian is near the identity and the gradient has length 1, which makes
    # L-BFGS-B's first step Newton's, with or without bounds.
    counts = [size(value) for value in start.params.values()]
    curvature = np.repeat(list(curvatures(run, start).values()), counts)
    loss_unit = float(np.sum(slope * slope / curvature))
    unit = np.sqrt(loss_unit / curvature)
    z_low, z_high = (low - origin) / unit, (high - origin) / unit
    current = trial = lowest = start
    obstacle: Point | None = None
    stalls = 0

    def evaluate(z: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal trial, lowest, obstacle
        if not z.any():
            return 0.0, flatten(start.gradient) * unit / loss_unit
        x = np.where(z <= z_low, low, np.where(z >= z_high, high, origin + z * unit))
        params = unflatten(np.clip(x, low, high), start.params)
        promised = -dot(current.gradient, add(params, current.params, -1.0))
        if run.negligible(current, params, promised):
            raise _Stalled
        trial = run.evaluate(params)
        if trial.finite:
            loss, gradient = trial.loss, flatten(trial.gradient)
            lowest = trial if loss < lowest.loss else lowest
        else:
            # SciPy gives up at NaN. A rise with the slope reversed makes it shorten the step.
            obstacle = trial
            loss, gradient = current.loss + promised, -flatten(current.gradient)
        return (loss - start.loss) / loss_unit, gradient * unit / loss_unit

    def accept(_: np.ndarray) -> None:
        nonlocal current, stalls
        if not trial.finite or trial.loss > current.loss:
            raise _Stalled
        stalls = stalls + 1 if run.stalled(current, trial) else 0
        current = trial
        run.record(current)
        if stalls == 2:
            raise _Stalled

    bounded = np.isfinite(low).any() or np.isfinite(high).any()
    with contextlib.suppress(_Stalled):
        minimize(
            evaluate,
            np.zeros_like(origin),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(z_low, z_high) if bounded else None,
            callback=accept,
            options={"ftol": 0, "gtol": 0, "maxls": 10, "maxiter": math.inf, "maxfun": math.inf},
        )
    if lowest.loss < current.loss:  # A line search that gave up may still have found a way down.
        current = lowest
        run.record(current)
    return current, obstacle
