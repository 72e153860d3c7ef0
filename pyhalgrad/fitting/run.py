"""What every solver shares: evaluation, history, the best point, checkpoints and stopping."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import checkpoint
from .checkpoint import Snapshot
from .evaluator import Evaluator
from .objective import loss_and_gradient, survey
from .result import Result
from .space import Space, summary
from .vectors import Params, add, each, fused, peaks


@dataclass(frozen=True)
class Point:
    params: Params
    loss: float
    gradient: Params
    finite: bool
    refusal: str = ""  # What the model said, if it would not take these parameters.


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
        self.undetermined: dict[str, np.ndarray] | None = None
        self._failed_loss = math.nan
        self.snapshot: Snapshot | None = None
        self._without_gradient = set(space.start)
        self._saved_at = -math.inf
        self._resumed = options.checkpoint is not None and options.checkpoint.exists()
        if options.checkpoint is not None and self._resumed:
            self.snapshot, self.history = checkpoint.load(
                options.checkpoint, self._settings(), space.start
            )

    def solve(
        self, solver: Callable[["Run", Params, dict[str, Any]], str], names: list[str]
    ) -> Result:
        """Call `solver(run, params, state)`, which says why it converged or is stopped.

        `names` is the order in which the user gave the parameters, and sees them.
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
        try:
            message = f"converged: {solver(self, params, state)}"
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
        return self._result(converged, message, interrupted)

    def evaluate(self, params: Params, batch: Sequence[int] | None = None) -> Point:
        try:
            loss, gradient = self.evaluator.mean(loss_and_gradient, params, batch=batch)
        except ValueError as error:
            if batch is not None or not self.history or self._resumed:
                raise
            # The same data has passed before, so it is the parameters that a filter objects to.
            return Point(params, math.nan, {}, False, str(error))
        # A sum, because a compiled maximum need not pass NaN on.
        norms = {name: fused(lambda x: np.sum(np.abs(x)), x) for name, x in gradient.items()}
        self._without_gradient -= {name for name, norm in norms.items() if norm}
        return Point(params, loss, gradient, all(map(math.isfinite, [loss, *norms.values()])))

    def record(
        self, point: Point, state: dict[str, Any] | None = None, score: float | None = None
    ) -> None:
        """Start a step at `point`. `state` lets the solver resume here; `score` ranks the point."""
        step, options = len(self.history), self.options
        if self._resumed:
            self._check_resumed(point)
        if not point.finite:
            raise self.not_finite(point)
        best, best_score = point.params, point.loss if score is None else score
        if self.snapshot and self.snapshot.best_score < best_score:
            best, best_score = self.snapshot.best, self.snapshot.best_score
        self.snapshot = Snapshot(step, point.params, point.loss, state or {}, best, best_score)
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
        remedy = "bound the parameters or take smaller steps" if step else "check the data and init"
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

    def _result(self, converged: bool, message: str, interrupted: bool) -> Result:
        if self.snapshot is None:
            return Result(self._in_order(self.space.start), self._failed_loss, [], False, message)
        params, loss = self.snapshot.best, self.snapshot.best_score
        if math.isinf(loss):  # The first pass over the minibatches is not complete.
            loss = self.snapshot.loss
        if self.options.batch_size is not None and not interrupted:
            with contextlib.suppress(KeyboardInterrupt):
                candidates = [params] + [self.snapshot.params] * (
                    self.snapshot.params is not params
                )
                point = min(map(self.evaluate, candidates), key=lambda point: point.loss)
                params, loss = point.params, point.loss
        masks = self.undetermined
        if masks is None:  # If the start was perfect, a zero gradient says nothing.
            names = sorted(self._without_gradient) if converged and any(self.history) else []
            masks = {name: np.ones(np.shape(params[name]), bool) for name in names}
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

    def _check_resumed(self, point: Point) -> None:
        """The same parameters must give the same loss, or the saved best point means nothing."""
        assert self.snapshot is not None
        saved = self.snapshot.loss
        noise = 1e-10 * abs(self.history[0]) if self.history else 0.0
        if not math.isclose(point.loss, saved, rel_tol=1e-4, abs_tol=noise):
            raise self._unusable(
                f"its loss was {saved:.6g} and is now {point.loss:.6g}, "
                "so the model, the data or the loss has changed"
            )
        self._resumed = False

    def _unusable(self, reason: str) -> ValueError:
        assert self.options.checkpoint is not None
        return checkpoint.unusable(self.options.checkpoint, reason)


def _excess_move(old: Any, new: Any, tolerance: float) -> Any:
    return np.max(np.abs(new - old) - tolerance * np.abs(new))
