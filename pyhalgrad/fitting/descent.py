"""Adam and plain gradient descent, on all the examples or on minibatches."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .objective import Point
from .run import Run, Stop
from .scaling import curvatures
from .vectors import Params, add, each, peaks, times, zeros

LearningRate = float | Mapping[str, float] | Callable[[int], float] | None

_BETA1, _BETA2 = 0.9, 0.999
# The usual 1e-8 exceeds a pixel's gradient in a mean over megapixels, and would freeze it.
_EPSILON = 1e-15
_ADAM_SHARE = 0.05  # Of a parameter's size, per step.
_ADAM_PERIOD = 10  # Its momentum's memory: over fewer steps a rising loss means nothing.


def descend(run: Run, params: Params, state: dict[str, Any], learning_rate: LearningRate) -> str:
    """Progress is judged by the mean loss over a period of whole passes through the examples.

    Without `learning_rate` the rates come from the parameters' scales, and are halved after each
    period that brings no gain.
    """
    adam, count = run.options.method == "adam", run.evaluator.count
    batch_size = run.options.batch_size or count
    per_pass = math.ceil(count / batch_size)
    period = per_pass * math.ceil(_ADAM_PERIOD / per_pass) if adam else per_pass
    if not state:
        state = {"gain": 1.0, "sum": 0.0, "settled": False, "anchor": params}
        state |= {"previous": math.inf, "lowest": math.inf}
        if adam:
            state |= {"mean": zeros(params), "square": zeros(params)}

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> list[int]:
        return np.random.default_rng([run.options.seed, epoch]).permutation(count).tolist()

    for step in itertools.count(len(run.history)):
        epoch, position = divmod(step, per_pass)
        batch = order(epoch)[position * batch_size :][:batch_size] if per_pass > 1 else None
        point = run.evaluate(params, batch)
        # Minibatches' losses do not compare, so the last period's mean stands for its successors.
        run.record(point, state, score=state["previous"] if batch else None)
        if state["settled"]:
            break
        state = dict(state)
        if learning_rate is None and "rates" not in state:
            state["rates"] = _natural_rates(run, point, batch)
        rates = _rates(learning_rate, state, step, params)
        if adam:
            bias1, bias2 = 1 - _BETA1 ** (step + 1), 1 - _BETA2 ** (step + 1)
            params, state["mean"], state["square"] = each(
                _adam,
                params,
                point.gradient,
                state["mean"],
                state["square"],
                times(rates, 1 / bias1),
                1 / bias2,
                hot=True,
            )
        else:
            params = add(params, point.gradient, times(rates, -1.0))
        params = (run.space.near(point.params) if learning_rate is None else run.space).clip(params)
        state["sum"] += point.loss * (len(batch) if batch else count)
        if (step + 1) % period == 0:
            loss = state["sum"] / (count * period // per_pass)
            flat = abs(loss - state["previous"]) <= run.tolerance * abs(loss)
            state["settled"] = flat or run.settled(state["anchor"], params)
            if loss < state["lowest"]:
                state |= {"gain": state["gain"] * 1.1, "lowest": loss}
            elif loss >= state["previous"]:
                state["gain"] /= 2
            state |= {"sum": 0.0, "previous": loss, "anchor": params}
    lowest = min(run.history)
    if per_pass == 1 and point.loss - lowest > max(
        0.01 * (run.history[0] - lowest), run.precision**2
    ):
        raise Stop("stopped: stuck above an earlier loss; lower 'learning_rate'")
    return "the loss no longer changes"


def _adam(x: Any, slope: Any, mean: Any, square: Any, rate: float, unbias: float) -> Any:
    mean = _BETA1 * mean + (1 - _BETA1) * slope
    square = _BETA2 * square + (1 - _BETA2) * slope * slope
    return x - rate * mean / (np.sqrt(square * unbias) + _EPSILON), mean, square


def _rates(learning_rate: LearningRate, state: dict[str, Any], step: int, params: Params) -> Params:
    if learning_rate is None:
        return times(state["rates"], state["gain"])
    if isinstance(learning_rate, Mapping):
        return {name: float(learning_rate[name]) for name in params}
    rate = learning_rate(step) if callable(learning_rate) else learning_rate
    return dict.fromkeys(params, float(rate))


def _natural_rates(run: Run, point: Point, batch: Sequence[int] | None) -> Params:
    curvature = curvatures(run, point, batch)
    if run.options.method == "sgd":
        # Together the parameters then take at most half of Newton's step.
        return {name: 0.5 / (len(curvature) * value) for name, value in curvature.items()}
    sizes, slopes = peaks(point.params), peaks(point.gradient)
    return {
        name: _ADAM_SHARE * (max(sizes[name], slopes[name] / curvature[name]) or 1.0)
        for name in sizes
    }
