"""The damped normal equations (A + damping * D) step = -gradient, where A = J^T W J.

A is reached only through products with vectors. D is its diagonal, averaged over the steps so
far, so that a parameter whose influence is fading stays damped.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .objective import Point, products, sampled_diagonal
from .run import NotFinite, Run
from .vectors import Params, add, dot, each, flatten, size, split, times, unflatten, zeros

# Up to here a product per unknown costs no more than a conjugate gradient solve.
MOST_DENSE_UNKNOWNS = 32
_FIRST_SAMPLES, _LATER_SAMPLES = 12, 4
_CG_REDUCTION = 0.01
# An unknown is undetermined if this much of it lies in A's null space, in units of D.
_NULL_SHARE = 0.01


def _averaged(diagonal: Params, previous: Params | None) -> Params:
    return each(lambda a, b: (a + b) / 2, diagonal, previous) if previous else diagonal


def _require_finite(run: Run, value: float) -> None:
    if not math.isfinite(value):
        raise NotFinite(f"stopped at step {len(run.history)}: J^T J overflows; scale the residuals")


class DenseEquations:
    """For a few unknowns: one product each gives A itself, and then every solve is exact."""

    def __init__(self, run: Run, point: Point, previous: Params | None) -> None:
        self._run, self._params = run, point.params
        self._gradient = flatten(point.gradient)
        basis = [unflatten(row, point.params) for row in np.eye(len(self._gradient))]
        rows = np.array([flatten(row) for row in run.evaluator.mean(products, point.params, basis)])
        _require_finite(run, float(np.abs(rows).sum()))
        self._matrix = (rows + rows.T) / 2
        self.diagonal = _averaged(unflatten(self._matrix.diagonal(), point.params), previous)
        self._free = flatten(run.space.free(point.params, point.gradient)) > 0

    def product(self, vector: Params) -> Params:
        return unflatten(self._matrix @ flatten(vector), self._params)

    def solve(self, damping: float) -> Params:
        diagonal = flatten(self.diagonal)
        active = self._free & (diagonal > 0)
        unit, values, vectors = self._spectrum(active, diagonal)
        step = np.zeros_like(diagonal)
        along = vectors.T @ (unit * self._gradient[active])
        step[active] = -unit * (vectors @ (along / (values + damping)))
        return unflatten(step, self._params)

    def undetermined(self) -> dict[str, np.ndarray]:
        diagonal = self._matrix.diagonal()
        mask = diagonal <= 0
        active = self._free & ~mask
        _, values, vectors = self._spectrum(active, diagonal)
        null = vectors[:, values <= self._run.precision * values.max(initial=0)]
        mask[active] = np.linalg.norm(null, axis=1) > _NULL_SHARE
        return split(mask, self._params)

    def _spectrum(self, active: np.ndarray, diagonal: np.ndarray) -> tuple[np.ndarray, ...]:
        """The units that make `diagonal` 1, and A's eigenvalues and eigenvectors in them."""
        unit = diagonal[active] ** -0.5
        values, vectors = np.linalg.eigh(
            self._matrix[np.ix_(active, active)] * np.outer(unit, unit)
        )
        return unit, np.maximum(values, 0), vectors


class MatrixFreeEquations:
    """Conjugate gradients, preconditioned by a sampled diagonal. Nothing is stored of A.

    `hot` says that there will be enough solves to repay compiling their vector arithmetic.
    """

    def __init__(
        self, run: Run, point: Point, previous: Params | None, cg_steps: int, hot: bool
    ) -> None:
        self._run, self._point, self._cg_steps, self._hot = run, point, cg_steps, hot
        first = _FIRST_SAMPLES * len(run.history)
        seeds = range(first, first + (_LATER_SAMPLES if previous else _FIRST_SAMPLES))
        (self._sample,) = run.evaluator.mean(sampled_diagonal, point.params, seeds)
        self.diagonal = _averaged(self._sample, previous)
        means = each(np.mean, self.diagonal)
        _require_finite(run, sum(means.values()))
        # The floor damps elements that the data barely touches as their array's others are.
        self._damped = each(lambda d, mean: d + 0.01 * mean, self.diagonal, means)
        self._free = run.space.free(point.params, point.gradient)

    def product(self, vector: Params) -> Params:
        return self._run.evaluator.mean(products, self._point.params, [vector])[0]

    def solve(self, damping: float) -> Params:
        return self._solve(times(self._point.gradient, -1.0), damping, _CG_REDUCTION)

    def undetermined(self) -> dict[str, np.ndarray]:
        """Unknowns that no residual depends on, and those in a null vector, if one is found.

        What a solve of A y = A z fails to recover of a random z is such a vector, once checked.
        """
        params, precision = self._point.params, self._run.precision
        diagonal, damped = flatten(self._sample), flatten(self._damped)
        mask = diagonal <= 0
        active = ~mask & (flatten(self._free) > 0)
        z = np.zeros_like(diagonal)
        z[active] = np.random.default_rng(0).normal(size=active.sum()) / np.sqrt(damped[active])
        noise = unflatten(z, params)
        rest = add(noise, self._solve(self.product(noise), precision / 8, precision), -1.0)
        lost = np.abs(flatten(rest)) * np.sqrt(damped) * active
        if lost.max() > _NULL_SHARE and dot(rest, self.product(rest)) <= precision * (lost @ lost):
            mask |= lost > _NULL_SHARE * lost.max()
        return split(mask, params)

    def _solve(self, right: Params, damping: float, reduction: float) -> Params:
        added = times(self._damped, damping)
        # A zero in the preconditioner keeps a bound or untouched unknown out of every direction.
        inverse = each(_inverse, self.diagonal, added, self._free)
        return conjugate_gradients(
            self.product, added, inverse, right, reduction, self._cg_steps, self._hot
        )


Equations = DenseEquations | MatrixFreeEquations


def equations_at(run: Run, point: Point, previous: Params | None, cg_steps: int) -> Equations:
    """`previous` is the last step's diagonal."""
    if sum(map(size, point.params.values())) <= MOST_DENSE_UNKNOWNS:
        return DenseEquations(run, point, previous)
    return MatrixFreeEquations(run, point, previous, cg_steps, hot=True)


def _inverse(diagonal: Any, added: Any, free: Any) -> Any:
    return np.where(diagonal > 0, free / (diagonal + added), 0 * free)


def conjugate_gradients(
    product: Callable[[Params], Params],
    added: Params,
    inverse: Params,
    right: Params,
    reduction: float,
    steps: int,
    hot: bool,
) -> Params:
    """Solve (A + diag(added)) x = right, until the residual has shrunk by `reduction`."""

    def apply(a_p: Any, p: Any, added: Any) -> Any:
        q = a_p + added * p
        return q, np.sum(p * q)

    def advance(x: Any, r: Any, p: Any, q: Any, inverse: Any, length: float) -> Any:
        r = r - length * q
        return x + length * p, r, np.sum(r * r * inverse)

    def turn(p: Any, r: Any, inverse: Any, keep: float) -> Any:
        return r * inverse + keep * p

    x, r = zeros(right), right
    p = each(turn, x, r, inverse, 0.0, hot=hot)
    error = dot(r, p)
    goal = error * reduction**2
    for _ in range(steps):
        if not error > goal:
            break
        q, parts = each(apply, product(p), p, added, hot=hot)
        curvature = sum(parts.values())
        if not curvature > 0:  # Only rounding is left.
            break
        x, r, parts = each(advance, x, r, p, q, inverse, error / curvature, hot=hot)
        previous, error = error, sum(parts.values())
        p = each(turn, p, r, inverse, error / previous, hot=hot)
    return x
