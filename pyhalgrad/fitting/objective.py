"""One example's loss, and the fused calls that the solvers make on it.

The calls return tuples of floats and parameter dicts, which `evaluator` averages over examples.
"""

import functools
import math
import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyhalgrad.api import transforms
from pyhalgrad.api.custom import stop_gradient
from pyhalgrad.errors import NotDifferentiableError, ZeroGradientWarning
from pyhalgrad.tracing.graph import Graph
from pyhalgrad.tracing.values import lift, traced

from .vectors import Params, add, detached, each, like, plain, require_untraced, size, to_host

# SciPy's rho: a function of the squared residual, in units of the loss's scale, with slope 1 at 0.
ROBUST_LOSSES: dict[str, Callable[[Any], Any]] = {
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
    "cauchy": np.log1p,
}

_NOISE_OFFSETS = 1 << 16
_WARNING_FILTERS_LOCK = threading.Lock()
# The thread that holds it does not exist in a forked child.
os.register_at_fork(after_in_child=_WARNING_FILTERS_LOCK._at_fork_reinit)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Norm:
    """What residuals r add to the loss: the mean, or half the sum, of s^2 rho((r / s)^2)."""

    loss: str
    scale: float
    mean: bool
    share: float = 1.0  # Of the residuals, those that a mean is over. The others are 0.

    def __call__(self, r: Any) -> Any:
        squares = r * r
        if rho := ROBUST_LOSSES.get(self.loss):
            squares = rho(squares * self.scale**-2) * self.scale**2
        return self.average(squares) if self.mean else 0.5 * np.sum(squares)

    def average(self, values: Any) -> Any:
        return np.mean(values) if self.share == 1 else np.mean(values) / self.share

    def weights(self, r: Any) -> Any:
        """W, for which the gradient is J^T W r and the Gauss-Newton matrix is J^T W J.

        Leaving out rho'' keeps the matrix positive semidefinite, whatever the outliers.
        """
        factor = 2 / (size(r) * self.share) if self.mean else 1.0
        if rho := ROBUST_LOSSES.get(self.loss):
            return factor * transforms.grad(lambda z: np.sum(rho(z)))(r * r * self.scale**-2)
        return factor


@dataclass(frozen=True)
class Objective:
    """Traceable functions of the parameter dict. Only Levenberg-Marquardt needs residuals."""

    loss: Callable[[Params], Any]
    residuals: Callable[[Params], dict[str, Any]]
    norm: Callable[[str], Norm]
    check: Callable[[], None] = lambda: None  # Raises if the data cannot be right for the model.
    # Kept from one call to the next:
    noise: dict[int, Any] = field(default_factory=dict)
    products: list["_Product"] = field(default_factory=list)


@dataclass(frozen=True)
class Point:
    """Parameters, with the loss and its gradient there."""

    params: Params
    loss: float
    gradient: Params
    finite: bool
    refusal: str = ""  # What the model said, if it would not take these parameters.


def total(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, values)


def survey(objective: Objective, params: Params) -> tuple[dict[str, Any], int]:
    """The valid ranges that filters declare for the parameters, and the bytes in the loss's type.

    Refuses a parameter that has no useful gradient.
    """
    objective.check()
    ranges = {}

    def loss(values: Params) -> Any:
        value = objective.loss(values)
        ranges.update({name: x.valid_range for name, x in values.items()})
        return value

    with _WARNING_FILTERS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("error", ZeroGradientWarning)
        try:
            value, _ = transforms.value_and_grad(loss)(params)
        except ZeroGradientWarning as warning:
            names = ", ".join(map(repr, warning.inputs))
            raise NotDifferentiableError(f"cannot fit {names}: {warning}") from None
    require_untraced(value)
    limited = {name: pair for name, pair in ranges.items() if any(map(math.isfinite, pair))}
    return limited, value.dtype.itemsize if hasattr(value, "dtype") else 8


def loss_and_gradient(objective: Objective, params: Params) -> tuple[float, Params]:
    value, gradient = transforms.value_and_grad(objective.loss)(params)
    return float(detached(value)), _ordered(gradient, params)


def products(objective: Objective, params: Params, vectors: list[Params]) -> tuple[Params, ...]:
    """J^T W J v for each v in `vectors`."""
    if not objective.products or objective.products[0].params is not params:
        objective.products[:] = [_Product(objective, params)]
    return tuple(map(objective.products[0], vectors))


class _Product:
    """v -> J^T W J v at `params`. It is traced once, since tracing can outlast the call itself."""

    def __init__(self, objective: Objective, params: Params) -> None:
        self.params = params
        self._slots = {name: lift(value) for name, value in params.items()}
        with traced(order=0):
            at = {name: lift(value) for name, value in params.items()}
            residuals, tangents = transforms.jvp(objective.residuals, (at,), (self._slots,))
            weighted = {k: tangents[k] * objective.norm(k).weights(r) for k, r in residuals.items()}
            (result,) = transforms.vjp(objective.residuals, at)[1](weighted)
        self._graph = Graph([result[name] for name in params])

    def __call__(self, vector: Params) -> Params:
        for name, slot in self._slots.items():
            slot.data = vector[name]
        return _ordered(dict(zip(self.params, self._graph.run(), strict=True)), self.params)


def sampled_diagonal(objective: Objective, params: Params, seeds: range) -> tuple[Params]:
    """An estimate of the diagonal of J^T W J: the mean of (J^T sqrt(W) z)^2 over white noises z.

    Unlike v * (J^T W J v), it is never negative, and its relative error, sqrt(2 / samples), does
    not depend on how strongly the parameters are coupled.
    """

    def projection(values: Params, random: np.random.Generator) -> Any:
        def term(key: str, r: Any) -> Any:
            root = stop_gradient(objective.norm(key).weights(r)) ** 0.5
            return np.sum(r * _noise(objective, np.shape(r), params, random) * root)

        return total(term(key, r) for key, r in objective.residuals(values).items())

    estimate: Params = {}
    for seed in seeds:
        at_seed = functools.partial(projection, random=np.random.default_rng(seed))
        sample = _ordered(transforms.grad(at_seed)(params), params)
        squares = each(lambda x, share: x * x * share, sample, 1 / len(seeds))
        estimate = add(estimate, squares) if estimate else squares
    return (estimate,)


def _noise(
    objective: Objective, shape: tuple[int, ...], params: Params, random: np.random.Generator
) -> Any:
    """A random window on one stretch of noise, so that a sample draws and uploads nothing."""
    count = math.prod(shape)
    if count not in objective.noise:
        uniform = np.random.default_rng(0).random(count + _NOISE_OFFSETS, np.float32)
        white = (uniform - 0.5) * math.sqrt(12)
        foreign = [x for x in params.values() if not isinstance(x, float | np.ndarray)]
        objective.noise[count] = like(white, foreign[0]) if foreign else white
    offset = int(random.integers(_NOISE_OFFSETS))
    return objective.noise[count][offset : offset + count].reshape(shape)


def _ordered(values: Params, params: Params) -> Params:
    """`values` in the order and the form of `params`: NumPy's stay so, whatever the images are.

    They leave autograd here. It would otherwise record how the solver's steps depend on a tensor
    that the model closes over, which is not how the minimum does.
    """
    return {
        name: to_host(values[name]) if isinstance(x, np.ndarray) else plain(detached(values[name]))
        for name, x in params.items()
    }
