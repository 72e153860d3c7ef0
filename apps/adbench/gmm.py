"""The log posterior of a Gaussian mixture with a Wishart prior, and its gradient."""

from pathlib import Path
from typing import NamedTuple

import halide as hl
import numpy as np
from scipy.special import multigammaln

import pyhalgrad as phg

from ._shared import F64, Numbers, define, within


class Problem(NamedTuple):
    log_weights: np.ndarray  # (K,)
    means: np.ndarray  # (K, D)
    # (K, D (D + 1) / 2): of each triangular factor of a precision matrix, the log of the diagonal,
    # then what lies below it, column by column.
    factors: np.ndarray
    points: np.ndarray  # (N, D)
    gamma: float  # The prior's scale and its extra degrees of freedom.
    freedom: float


def read(path: Path) -> Problem:
    numbers = Numbers(path)
    d, k, n = numbers.sizes(3)
    arrays = numbers.take(k), numbers.take(k, d), numbers.take(k, d * (d + 1) // 2)
    return Problem(*arrays, numbers.take(n, d), *numbers.take(2).tolist())


def log_sum_exp(name: str, source: hl.Func, outer: tuple[hl.Var, ...], count: hl.Expr) -> hl.Func:
    """Over `source`'s last dimension. The peak only guards against overflow, and cancels."""
    r = hl.RDom([(0, count)])
    peak = define(f"{name}_peak", outer, hl.maximum(source[(*outer, r.x)]))
    shift = phg.stop_gradient(peak[outer])
    return define(name, outer, shift + hl.log(hl.sum(hl.exp(source[(*outer, r.x)] - shift))))


@hl.generator(name="adbench_gmm")
class Mixture:
    """The log posterior, less the terms that depend on no parameter."""

    log_weights = hl.InputBuffer(F64, 1)
    means = hl.InputBuffer(F64, 2)
    factors = hl.InputBuffer(F64, 2)
    points = hl.InputBuffer(F64, 2)
    gamma = hl.InputScalar(F64)
    freedom = hl.InputScalar(F64)
    output = hl.OutputScalar(F64)

    def generate(self) -> None:
        row, column, k, n = hl.vars("row column k n")
        size, count, components = self.points.width(), self.points.height(), self.means.height()
        d, every_k, every_n = (hl.RDom([(0, extent)]).x for extent in (size, components, count))

        packed = size + column * (2 * size - column - 1) // 2 + row - column - 1
        below = hl.select(row > column, self.factors[within(packed, self.factors, 0), k], 0)
        entry = hl.select(row == column, hl.exp(self.factors[row, k]), below)
        factor = define("factor", (column, row, k), entry)
        log_det = define("log_det", (k,), hl.sum(self.factors[d, k]))

        offset = define("offset", (n, column, k), self.points[column, n] - self.means[column, k])
        white = define("white", (n, row, k), hl.sum(factor[d, row, k] * offset[n, d, k]))
        distance = hl.sum(white[n, d, k] * white[n, d, k])
        joint = define("joint", (n, k), self.log_weights[k] + log_det[k] - distance / 2)
        likelihood = log_sum_exp("likelihood", joint, (n,), components)
        weights = define("weights", (k,), self.log_weights[k])
        total_weight = log_sum_exp("total_weight", weights, (), components)

        r = hl.RDom([(0, size), (0, size)])
        norm = hl.sum(factor[r.x, r.y, k] * factor[r.x, r.y, k])
        prior = define(
            "prior", (k,), self.gamma * self.gamma / 2 * norm - self.freedom * log_det[k]
        )
        self.output[()] = (
            hl.sum(likelihood[every_n]) - count * total_weight[()] + hl.sum(prior[every_k])
        )


def constant(problem: Problem) -> float:
    """The normalising constants of the Gaussians and of the prior."""
    (n, d), k = problem.points.shape, len(problem.means)
    degrees = d + problem.freedom + 1
    wishart = degrees * d * np.log(problem.gamma / np.sqrt(2)) - multigammaln(degrees / 2, d)
    return -n * d / 2 * np.log(2 * np.pi) - k * wishart


_value_and_grad = phg.value_and_grad(phg.operator(Mixture), argnums=(0, 1, 2))


def differentiate(problem: Problem) -> tuple[np.ndarray, ...]:
    """The objective, then its gradients for the log weights, the means and the factors."""
    value, gradients = _value_and_grad(*problem)
    return value + constant(problem), *gradients
