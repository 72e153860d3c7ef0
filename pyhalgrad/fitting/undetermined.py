"""Finding the unknowns that the data does not determine, for solvers that never form J^T J."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from pyhalgrad.api import transforms

from .normal_equations import MOST_DENSE_UNKNOWNS, DenseEquations, MatrixFreeEquations
from .objective import Point
from .run import Masks, NotFinite, Run
from .space import Space
from .vectors import Params, flatten, split, unflatten

# A product with J^T J costs about what a step does. These keep the search in proportion to a fit.
_PRODUCTS_PER_STEP, _MOST_PRODUCTS = 4, 256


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
    budget = np.clip(_PRODUCTS_PER_STEP * len(run.history), MOST_DENSE_UNKNOWNS, _MOST_PRODUCTS)
    try:
        if len(origin) <= budget:
            masks = DenseEquations(outputs, point, None).undetermined()
        else:
            steps = min(cg_steps, int(budget))
            masks = MatrixFreeEquations(outputs, point, None, steps, hot=False).undetermined()
    except NotFinite:  # The output's slope is not finite at some sample that the loss leaves out.
        return {}
    return {name: masks[name] & ~x for name, x in split(penalised, point.params).items()}


def _reached(penalty: Callable[..., Any], params: Params) -> np.ndarray:
    """The elements that `penalty` depends on. Its slope may be 0 at `params` itself."""
    origin = flatten(params)
    nudges = np.random.default_rng(0).uniform(0.01, 0.02, len(origin))
    nearby = unflatten(origin + nudges * np.where(origin == 0, 1, origin), params)
    return flatten(transforms.grad(lambda values: penalty(**values))(nearby)) != 0
