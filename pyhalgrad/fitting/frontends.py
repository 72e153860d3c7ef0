"""`fit` and `least_squares`: their arguments, checked and handed to a solver."""

import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad.api.operators import Operator

from .comparisons import LOSSES, SQUARED_LOSSES, Comparisons
from .datasets import Pairs
from .descent import LearningRate, descend
from .evaluator import Evaluator
from .lbfgs import lbfgs
from .levenberg_marquardt import levenberg_marquardt
from .objective import ROBUST_LOSSES, Norm, Objective, total
from .result import Result
from .run import Options, Run
from .space import Ranges, Space, known_names
from .targets import Clipped
from .undetermined import null_space
from .units import Model
from .vectors import Params, detached, unmasked

_DEFAULT_STEPS = {"lbfgs": 500, "adam": 1000, "sgd": 1000, "lm": 200}

Callback = Callable[[int, Params, float], Any]


def fit(
    model: Callable[..., Any],
    inputs: Any,
    target: Any,
    init: Mapping[str, Any],
    *,
    fixed: Mapping[str, Any] | None = None,
    bounds: Ranges | None = None,
    loss: str | Callable[[Any, Any], Any] = "mse",
    loss_scale: float = 0.1,
    clipped: bool | tuple[float | None, float | None] = True,
    penalty: Callable[..., Any] | None = None,
    method: str = "lbfgs",
    steps: int | None = None,
    tolerance: float | None = None,
    learning_rate: LearningRate = None,
    batch_size: int | None = None,
    seed: int = 0,
    cg_steps: int = 100,
    callback: Callback | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_interval: float = 10.0,
    client: Any = None,
) -> Result:
    """Minimise the loss between `model(inputs, **params, **fixed)` and `target`, from `init`.

    A tuple of `inputs` is unpacked. uint8 and uint16 arrays are scaled to [0, 1], on both sides,
    and the masked samples of a target are left out. For many examples, `inputs` and `target` are
    two folders, or two lists of arrays or paths; the loss is then the mean of the examples' losses.
    Ctrl-C returns the best result so far. The result has no gradient.

    Args:
        bounds: `{name: (low, high)}`; each side is a number, an array or None. A parameter that
            goes straight into a built-in filter also keeps to that filter's valid range.
        loss: "mse", "l1", "ssim", "huber", "cauchy", or a function of the output and the target.
        loss_scale: the error beyond which "huber" and "cauchy" take a pixel for an outlier.
        clipped: whether an integer target's pure black and white stand for anything beyond them;
            or the `(low, high)` at which a target of any type was clipped, after its scaling.
        penalty: a function of `**params` that is added to the loss.
        method: "lbfgs", "adam", "sgd", or "lm" for Levenberg-Marquardt.
        steps: the most steps in all; by default 500, 1000, 1000 and 200 for those methods.
        tolerance: the relative change in the loss, or in the parameters, that counts as none; by
            default what rounding allows.
        learning_rate: for "adam" and "sgd": a number, a dict by name, or a function of the step.
            By default it is measured from the problem, and falls when the loss stops falling.
        batch_size: examples per step of "adam" or "sgd", shuffled by `seed`; by default all.
        cg_steps: for "lm", the most conjugate gradient iterations per solve.
        callback: `callback(step, params, loss)` at the start of each step. It may raise
            `StopIteration` to end the fit.
        progress: whether to show a progress bar; by default only on a terminal.
        checkpoint: a file that the fit is saved to every `checkpoint_interval` seconds and at its
            end, and resumed from if it exists.
        client: a `distributed.Client`, whose workers then load and evaluate the examples.
    """
    _require_callable("model", model)
    _require_choice("method", method, _DEFAULT_STEPS)
    if not callable(loss):
        _require_choice("loss", loss, LOSSES)
    if penalty is not None:
        _require_callable("penalty", penalty)
    if method == "lm" and (loss not in SQUARED_LOSSES or penalty is not None):
        raise ValueError(
            f"method 'lm' needs 'loss' to be one of {', '.join(SQUARED_LOSSES)}, and no 'penalty'; "
            "least_squares takes further terms"
        )
    for argument, value in (("learning_rate", learning_rate), ("batch_size", batch_size)):
        if value is not None and method not in ("adam", "sgd"):
            raise ValueError(f"'{argument}' needs method 'adam' or 'sgd', not {method!r}")
    space = Space.of(init, bounds)
    fixed = _checked_fixed(model, space, fixed)
    pairs = Pairs.of(inputs, target)
    if batch_size is not None and _count("batch_size", batch_size, 1) >= len(pairs):
        batch_size = None
    options = _options(
        method,
        steps,
        tolerance,
        callback,
        progress,
        checkpoint,
        checkpoint_interval,
        batch_size,
        seed,
        has_own_rate=learning_rate is not None,
    )
    cg_steps = _count("cg_steps", cg_steps, 1)
    solver: Callable[..., str] = lbfgs
    if method == "lm":
        solver = functools.partial(levenberg_marquardt, cg_steps=cg_steps)
    elif method != "lbfgs":
        solver = functools.partial(descend, learning_rate=_checked_rate(learning_rate, space))
    examples = Comparisons(
        Model(model, fixed, space.start),
        pairs,
        loss,
        _positive("loss_scale", loss_scale),
        _checked_limits(clipped),
        penalty,
    )
    find = functools.partial(null_space, penalty=penalty, cg_steps=cg_steps)
    run = Run(Evaluator(examples, client), space, options)
    return run.solve(solver, list(init), None if method == "lm" else find)


def least_squares(
    residuals: Callable[..., Any],
    init: Mapping[str, Any],
    *,
    loss: str | Sequence[str] | Mapping[str, str] = "squared",
    loss_scale: float | Sequence[float] | Mapping[str, float] = 1.0,
    fixed: Mapping[str, Any] | None = None,
    bounds: Ranges | None = None,
    steps: int | None = None,
    tolerance: float | None = None,
    cg_steps: int = 100,
    callback: Callback | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_interval: float = 10.0,
) -> Result:
    """Minimise half the sum of squares of `residuals(**params, **fixed)`, with no Jacobian formed.

    `residuals` returns an array, or several terms as a tuple or a dict. `loss` is "squared",
    "huber" or "cauchy"; these and `loss_scale` mean what SciPy's `loss` and `f_scale` do, and the
    result's loss is SciPy's `cost`. Either may be a tuple or a dict like the terms, to treat each
    in its own way; a term that a dict leaves out takes the default. The rest is as in `fit`.
    """
    _require_callable("residuals", residuals)
    space = Space.of(init, bounds)
    fixed = _checked_fixed(residuals, space, fixed)
    losses = _per_term(loss, lambda x: _require_choice("loss", x, ("squared", *ROBUST_LOSSES)))
    scales = _per_term(loss_scale, functools.partial(_positive, "loss_scale"))
    options = _options("lm", steps, tolerance, callback, progress, checkpoint, checkpoint_interval)
    solver = functools.partial(levenberg_marquardt, cg_steps=_count("cg_steps", cg_steps, 1))

    def terms(params: Params) -> dict[str, Any]:
        returned = residuals(**params, **fixed)
        found = _keyed(returned) or {"0": returned}
        if any(not isinstance(r, numbers.Real) and not hasattr(r, "shape") for r in found.values()):
            raise TypeError("'residuals' must return an array, or a tuple or dict of arrays")
        for argument, given in (("loss", loss), ("loss_scale", loss_scale)):
            keys = _keyed(given).keys()
            if keys - found.keys() or (isinstance(given, tuple | list) and keys != found.keys()):
                raise ValueError(
                    f"'{argument}' is given for the terms {', '.join(keys)}, "
                    f"but 'residuals' returns {', '.join(found)}"
                )
        return found

    def norm(key: str) -> Norm:
        return Norm(losses(key) or "squared", scales(key) or 1.0, mean=False)

    def cost(params: Params) -> Any:
        return total(norm(key)(r) for key, r in terms(params).items())

    return Run(Evaluator([Objective(cost, terms, norm)]), space, options).solve(solver, list(init))


def _keyed(terms: Any) -> dict[str, Any]:
    """A tuple's, list's or dict's items under text keys; nothing for any other value."""
    if isinstance(terms, tuple | list):
        terms = dict(enumerate(terms))
    return {str(key): x for key, x in terms.items()} if isinstance(terms, Mapping) else {}


def _per_term(given: Any, checked: Callable[[Any], Any]) -> Callable[[str], Any]:
    if isinstance(given, tuple | list | Mapping):
        return {key: checked(value) for key, value in _keyed(given).items()}.get
    value = checked(given)
    return lambda _: value


def _options(
    method: str,
    steps: int | None,
    tolerance: float | None,
    callback: Callback | None,
    progress: bool | None,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_interval: float,
    batch_size: int | None = None,
    seed: int = 0,
    has_own_rate: bool = False,
) -> Options:
    if callback is not None:
        _require_callable("callback", callback)
    if checkpoint is not None and not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"'checkpoint' must be a file's path, not {checkpoint!r}")
    return Options(
        method,
        _DEFAULT_STEPS[method] if steps is None else _count("steps", steps, 0),
        None if tolerance is None else _positive("tolerance", tolerance, or_zero=True),
        callback,
        progress,
        None if checkpoint is None else Path(checkpoint).absolute(),
        _positive("checkpoint_interval", checkpoint_interval, or_zero=True),
        None if batch_size is None else int(batch_size),
        _count("seed", seed, 0),
        has_own_rate,
    )


def _checked_fixed(function: Any, space: Space, fixed: Any) -> dict[str, Any]:
    """`fixed` as a dict, once it and `init` are known to name parameters of `function`."""
    if fixed is not None and not isinstance(fixed, Mapping):
        raise TypeError(f"'fixed' must be a dict from names to values, not {fixed!r}")
    fixed = {name: detached(unmasked(f"fixed[{name!r}]", x)) for name, x in (fixed or {}).items()}
    if both := sorted(fixed.keys() & space.start.keys()):
        raise ValueError(f"{both[0]!r} is in both 'init' and 'fixed'")
    if isinstance(function, Operator):
        real = [n for n, p in function.parameters.items() if p.kind not in ("count", "option")]
        accepted = {"init": real, "fixed": [*function.parameters, "channel_axis"]}
    else:
        declared = inspect.signature(function).parameters
        if any(p.kind is p.VAR_KEYWORD for p in declared.values()):
            return fixed
        accepted = {"init": list(declared), "fixed": list(declared)}
    for argument, given in (("init", space.start), ("fixed", fixed)):
        for name in given:
            if name not in accepted[argument]:
                expected = ", ".join(accepted[argument])
                raise ValueError(f"'{argument}' names {name!r}; expected some of: {expected}")
    return fixed


def _checked_rate(rate: LearningRate, space: Space) -> LearningRate:
    if rate is None or callable(rate):
        return rate
    if not isinstance(rate, Mapping):
        return _positive("learning_rate", rate)
    if missing := space.start.keys() - known_names("learning_rate", rate, space.start).keys():
        raise ValueError(f"'learning_rate' has no entry for {', '.join(sorted(missing))}")
    return {name: _positive("learning_rate", value) for name, value in rate.items()}


def _checked_limits(clipped: Any) -> Clipped:
    if isinstance(clipped, bool | np.bool_):
        return bool(clipped)
    if isinstance(clipped, tuple | list) and len(clipped) == 2:
        low: Any = -math.inf if clipped[0] is None else clipped[0]
        high: Any = math.inf if clipped[1] is None else clipped[1]
        if all(isinstance(x, numbers.Real) for x in (low, high)) and low < high:
            return float(low), float(high)
    raise ValueError(f"'clipped' must be True, False or (low, high), in order, not {clipped!r}")


def _require_callable(argument: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"'{argument}' must be a function, not {type(value).__name__}")


def _require_choice(argument: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"'{argument}' must be one of {', '.join(choices)}, not {value!r}")
    return value


def _count(argument: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"'{argument}' must be an integer of at least {least}, not {value!r}")
    return int(value)


def _positive(argument: str, value: Any, or_zero: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not (
        0 < float(value) < math.inf or (or_zero and value == 0)
    ):
        least = "0 or more" if or_zero else "more than 0"
        raise ValueError(f"'{argument}' must be a finite number, {least}, not {value!r}")
    return float(value)
