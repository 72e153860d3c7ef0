"""Levenberg-Marquardt with Nielsen's damping rule, and bounds by an active set."""

import math
from typing import Any

from .normal_equations import Equations, equations_at
from .objective import Point
from .run import Run
from .vectors import Params, add, dot

_FIRST_DAMPING = 1e-3


def levenberg_marquardt(run: Run, params: Params, state: dict[str, Any], cg_steps: int) -> str:
    state = state or {"damping": _FIRST_DAMPING, "stalls": 0}
    point = run.evaluate(params)
    while True:
        run.record(point, state)
        equations = equations_at(run, point, state.get("diagonal"), cg_steps)
        # One small step may only show that the damping is still high.
        found = state["stalls"] < 2 and _search(run, point, equations, state["damping"])
        if not found:
            run.undetermined = equations.undetermined()
            return "no step lowers the loss further"
        trial, damping, obstacle = found
        stalls = state["stalls"] + 1 if run.stalled(point, trial) else 0
        if stalls and obstacle:
            raise run.not_finite(obstacle)
        point, state = trial, {"damping": damping, "stalls": stalls, "diagonal": equations.diagonal}


def _search(
    run: Run, point: Point, equations: Equations, damping: float
) -> tuple[Point, float, Point | None] | None:
    """Raise the damping until a step lowers the loss, or is too small to.

    Gives the new point, the next damping, and any trial that was not finite.
    """
    growth, obstacle = 2.0, None
    while math.isfinite(damping):
        step = equations.solve(damping)
        unbounded = add(point.params, step)
        if run.negligible(point, unbounded, -dot(point.gradient, step)):
            break
        params = run.space.near(point.params).clip(unbounded)
        step = add(params, point.params, -1.0)
        predicted = -dot(point.gradient, step) - dot(step, equations.product(step)) / 2
        if predicted > 0:
            trial = run.evaluate(params)
            if not trial.finite:
                obstacle = trial
            elif trial.loss < point.loss:
                agreement = min((point.loss - trial.loss) / predicted, 1.0)
                damping *= max(0.1, 1 - (2 * agreement - 1) ** 3)
                return trial, max(damping, run.precision / 8), obstacle
        damping, growth = damping * growth, growth * 2
    if obstacle:
        raise run.not_finite(obstacle)
    return None
