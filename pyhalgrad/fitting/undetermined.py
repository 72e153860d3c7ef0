"""Finding the unknowns that the data does not determine, for solvers that never form J^T J."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from pyhalgrad import transforms

from .normal_equations import equations_at
from .objective import Point
from .run import Masks, NotFinite, Run
from .space import Space
from .vectors import Params, flatten, split, unflatten


def null_space(run: Run, point: Point, penalty: Callable[..., Any] | None, cg_steps: int) -> Masks:
    """The unknowns that can move, alone or together, without changing the model's output.

    The loss plays no part in that. An unknown that the penalty depends on is determined by it.
    """
    origin, (low, high) = flatten(point.params), run.space.flat_bounds()
    penalised = np.zeros(len(origin), bool) if penalty is None else _reached(penalty, point.params)
    if penalised.all():
        return {}
    outputs = copy.copy(run)
    outputs.evaluator = run.evaluator.variant(outputs_as_residuals=True)
    if penalised.any():
        pinned = (unflatten(np.where(penalised, origin, x), point.params) for x in (low, high))
        outputs.space = Space(run.space.start, *pinned)
    # An iteration costs about what a step does, so this keeps the search in proportion to the fit.
    cg_steps = min(cg_steps, max(2 * len(run.history), 30))
    try:
        masks = equations_at(outputs, point, None, cg_steps, hot=False).undetermined()
    except NotFinite:  # The output's slope is not finite at some sample that the loss leaves out.
        return {}
    return {name: masks[name] & ~x for name, x in split(penalised, point.params).items()}


def _reached(penalty: Callable[..., Any], params: Params) -> np.ndarray:
    """The elements that `penalty` depends on. Its slope may be 0 at `params` itself."""
    origin = flatten(params)
    nudges = np.random.default_rng(0).uniform(0.01, 0.02, len(origin))
    nearby = unflatten(origin + nudges * np.where(origin == 0, 1, origin), params)
    return flatten(transforms.grad(lambda values: penalty(**values))(nearby)) != 0
