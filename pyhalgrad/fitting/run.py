"""What every solver shares: evaluation, history, the best point, checkpoints and stopping."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from . import checkpoint
from .checkpoint import FitState
from .evaluator import Evaluator
from .neighbourhood import Neighbourhood
from .objective import Point, loss_and_gradient, survey
from .result import Result
from .space import Space, summary
from .vectors import Params, add, each, fused, peaks


@dataclass(frozen=True)
class Options:
    """The checked arguments of `fit` and `least_squares` that steer a run."""

    method: str
    steps: int
    tolerance: float | None
    callback: Callable[[int, Params, float], Any] | None
    progress: bool | None
    checkpoint: Path | None
    checkpoint_interval: float
    batch_size: int | None = None
    seed: int = 0
    has_own_rate: bool = False


Masks = dict[str, np.ndarray]

# Adam and gradient descent circle a minimum, and count as there with this share of the loss to go.
_DESCENT_SLACK = 1e-3
_CHECK_THE_DATA = "check the data and init; np.ma.masked_invalid(target) leaves out a target's NaN"


class Stop(Exception):
    """Ends a run that has not converged; its text is the result's message."""


class NotFinite(Stop):
    pass


class Run:
    """A solver evaluates any points that it likes, and records one at the start of each step."""

    def __init__(self, evaluator: Evaluator, space: Space, options: Options) -> None:
        self.evaluator, self.options = evaluator, options
        ranges, itemsize = evaluator.first(survey, space.start)
        self.space = space.within(ranges)
        sizes = [x.dtype.itemsize for x in space.start.values() if not isinstance(x, float)]
        # What rounding leaves of a long computation, relative to its result.
        self.precision = 1e-13 if min([itemsize, *sizes]) == 8 else 5e-7
        self.tolerance = self.precision if options.tolerance is None else options.tolerance
        self.history: list[float] = []
        self.undetermined: Masks | None = None
        self._failed_loss = math.nan
        self.snapshot: FitState | None = None
        self._latest: Point | None = None
        self._saved_at = -math.inf
        self._resumed = options.checkpoint is not None and options.checkpoint.exists()
        if options.checkpoint is not None and self._resumed:
            self.snapshot, self.history = checkpoint.load(
                options.checkpoint, self._settings(), space.start
            )

    def solve(
        self,
        solver: Callable[["Run", Params, dict[str, Any]], str],
        names: list[str],
        null_space: Callable[["Run", Point], Masks] | None = None,
    ) -> Result:
        """Call `solver(run, params, state)`, which says why it converged or is stopped.

        `names` is the order in which the user gave the parameters, and sees them. `null_space`
        finds the unknowns that the data does not determine, for a solver that does not.
        """
        from tqdm import tqdm

        options, resumed, self._names = self.options, self.snapshot, names
        params, state = (resumed.params, resumed.state) if resumed else (self.space.start, {})
        if resumed and any(peaks(add(self.space.clip(params), params, -1.0)).values()):
            raise self._unusable("its parameters are outside the bounds")
        self._bar = tqdm(
            desc=options.method,
            total=options.steps,
            initial=len(self.history),
            unit="step",
            disable=None if options.progress is None else not options.progress,
        )
        converged = interrupted = False
        undetermined: Masks = {}
        try:
            reason = solver(self, params, state)
            while lower := (around := self._neighbourhood()).lower_point():
                if options.has_own_rate or options.batch_size is not None:
                    raise Stop(
                        "stopped: the loss no longer changes, but this is not a minimum; try "
                        "another 'learning_rate', or method 'lbfgs'"
                    )
                reason = solver(self, lower.params, {})
            if null_space and not around.is_strict_minimum:
                self.undetermined = null_space(self, around.centre)
            undetermined = {
                name: flat | (self.undetermined or {}).get(name, False)
                for name, flat in around.flat.items()
            }
            is_stranded = all(x.all() for x in around.flat.values())
            if is_stranded and around.centre.loss == self.history[0] != 0:
                raise Stop("stopped: the loss is flat around 'init'; start elsewhere")
            message = f"converged: {reason}{self._held(around.centre.params)}"
            converged = True
        except Stop as stop:
            message = str(stop)
            if isinstance(stop, NotFinite):
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        except KeyboardInterrupt:
            if self.snapshot is None:
                raise
            message, interrupted = f"interrupted at step {self.snapshot.step}", True
        finally:
            self._bar.close()
            self._save()
        return self._result(converged, message, interrupted, undetermined)

    def evaluate(self, params: Params, batch: Sequence[int] | None = None) -> Point:
        try:
            loss, gradient = self.evaluator.mean(loss_and_gradient, params, batch=batch)
        except ValueError as error:
            if batch is not None or not self.history or self._resumed:
                raise
            # The same data has passed before, so it is the parameters that a filter objects to.
            return Point(params, math.nan, {}, False, str(error))
        if self._resumed:
            self._check_resumed(loss, batch)
        norms = [fused(lambda x: np.sum(np.abs(x)), x) for x in gradient.values()]
        return Point(params, loss, gradient, all(map(math.isfinite, [loss, *norms])))

    def record(
        self, point: Point, state: dict[str, Any] | None = None, score: float | None = None
    ) -> None:
        """Start a step at `point`. `state` lets the solver resume here; `score` ranks the point."""
        step, options = len(self.history), self.options
        if not point.finite:
            raise self.not_finite(point)
        best, best_score = point.params, point.loss if score is None else score
        if self.snapshot and self.snapshot.best_score < best_score:
            best, best_score = self.snapshot.best, self.snapshot.best_score
        self.snapshot = FitState(step, point.params, point.loss, state or {}, best, best_score)
        self._latest = point
        if step >= options.steps:
            raise Stop(f"stopped at the limit of {options.steps} steps")
        if time.monotonic() - self._saved_at >= options.checkpoint_interval:
            self._save()
        self.history.append(point.loss)
        self._bar.set_postfix(loss=f"{point.loss:.4g}", refresh=False)
        self._bar.update()
        if options.callback is not None:
            try:
                options.callback(step, self._in_order(point.params), point.loss)
            except StopIteration:
                raise Stop(f"stopped by the callback at step {step}") from None

    def not_finite(self, point: Point) -> Stop:
        step = len(self.history)
        if point.refusal:
            what = f"the model fails ({point.refusal})"
        elif math.isfinite(point.loss):
            what = "the gradient is NaN or infinite"
        else:
            what = f"the loss is {'NaN' if math.isnan(point.loss) else 'infinite'}"
        where = ", ".join(f"{name} = {summary(value)}" for name, value in point.params.items())
        remedy = "bound the parameters or take smaller steps" if step else _CHECK_THE_DATA
        self._failed_loss = point.loss
        return NotFinite(f"stopped at step {step}: {what} at {where}; {remedy}")

    def settled(self, old: Params, new: Params) -> bool:
        """Whether no element moved by more than the tolerance, relative to its size."""
        return max(each(_excess_move, old, new, self.tolerance).values()) <= 0

    def negligible(self, point: Point, params: Params, promised: float) -> bool:
        """Whether a move to `params`, whose slope promises this gain, is too small to try."""
        # The second part ends a descent towards a loss of 0, where every gain is relatively large.
        floor = self.tolerance * min(abs(self.history[0]), 1.0)
        least = self.tolerance / 8 * (abs(point.loss) + floor)
        return promised <= least or self.settled(point.params, params)

    def stalled(self, old: Point, new: Point) -> bool:
        small_gain = old.loss - new.loss <= self.tolerance * abs(new.loss)
        return small_gain or self.settled(old.params, new.params)

    def _neighbourhood(self) -> Neighbourhood:
        """That of the best point. A solver also stops on a plateau, at a saddle, or in a stall."""
        is_descent = self.options.method in ("adam", "sgd")
        slack = max(self.tolerance, _DESCENT_SLACK if is_descent else 0.0)
        return Neighbourhood(
            self.evaluate, self.space, self._best(), self.history[0], self.precision, slack
        )

    def _best(self) -> Point:
        """The best point, evaluated on all the examples."""
        assert self.snapshot is not None and self._latest is not None
        best, last = self.snapshot.best, self.snapshot.params
        if self.options.batch_size is None:
            return self._latest if self._latest.params is best else self.evaluate(best)
        candidates = [best] if last is best else [best, last]
        return min(map(self.evaluate, candidates), key=lambda point: point.loss)

    def _held(self, params: Params) -> str:
        """Words that name the parameters which have an element on a bound."""
        room = each(_least_room, params, self.space.low, self.space.high)
        names = [name for name in self._names if room[name] <= 0]
        return f", with {', '.join(names)} on a bound" if names else ""

    def _result(self, converged: bool, message: str, interrupted: bool, masks: Masks) -> Result:
        if self.snapshot is None:
            return Result(self._in_order(self.space.start), self._failed_loss, [], False, message)
        params, loss = self.snapshot.best, self.snapshot.best_score
        if math.isinf(loss):  # The first pass over the minibatches is not complete.
            loss = self.snapshot.loss
        if self.options.batch_size is not None and not interrupted:
            with contextlib.suppress(KeyboardInterrupt):
                point = self._best()
                params, loss = point.params, point.loss
        found: Params = {name: x if x.ndim else True for name, x in masks.items() if x.any()}
        if found:
            parts = (
                name if x is True else f"{x.sum()} of the {x.size} elements of {name}"
                for name, x in found.items()
            )
            message += f"; the data does not determine {', '.join(parts)}"
        return Result(self._in_order(params), loss, self.history, converged, message, found)

    def _in_order(self, params: Params) -> Params:
        return {name: params[name] for name in self._names}

    def _settings(self) -> dict[str, Any]:
        return {
            "method": self.options.method,
            "parameters": {name: list(np.shape(x)) for name, x in self.space.start.items()},
            "examples": self.evaluator.count,
            "batch_size": self.options.batch_size,
            "seed": self.options.seed,
        }

    def _save(self) -> None:
        if self.options.checkpoint is not None and self.snapshot and not self._resumed:
            checkpoint.save(self.options.checkpoint, self._settings(), self.snapshot, self.history)
            self._saved_at = time.monotonic()

    def _check_resumed(self, loss: float, batch: Sequence[int] | None) -> None:
        """The same parameters must give the same loss, or the saved best point means nothing."""
        saved = self.snapshot
        assert saved is not None
        noise = 1e-10 * abs(self.history[0]) if self.history else 0.0

        def loss_at(params: Params, evaluator: Evaluator, batch: Sequence[int] | None) -> float:
            return evaluator.mean(loss_and_gradient, params, batch=batch)[0]

        def is_as_saved(loss: float) -> bool:
            return math.isclose(loss, saved.loss, rel_tol=1e-4, abs_tol=noise)

        if not is_as_saved(loss):
            # The file may be from a fit of the same data that took its targets at their word.
            literal = self.evaluator.variant(is_literal=True) if self.evaluator.can_vary else None
            if literal is None or not is_as_saved(loss_at(saved.params, literal, batch)):
                raise self._unusable(
                    f"its loss was {saved.loss:.6g} and is now {loss:.6g}, "
                    "so the model, the data or the loss has changed"
                )
            self.snapshot = replace(saved, best_score=loss_at(saved.best, self.evaluator, None))
        self._resumed = False

    def _unusable(self, reason: str) -> ValueError:
        assert self.options.checkpoint is not None
        return checkpoint.unusable(self.options.checkpoint, reason)


def _least_room(x: Any, low: Any, high: Any) -> Any:
    return np.min(np.minimum(x - low, high - x))


def _excess_move(old: Any, new: Any, tolerance: float) -> Any:
    return np.max(np.abs(new - old) - tolerance * np.abs(new))
