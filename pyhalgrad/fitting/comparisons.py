"""The objective of `fit`: a model's output on each pair, compared with the target."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyhalgrad import filters
from pyhalgrad.api import transforms
from pyhalgrad.api.operators import Operator
from pyhalgrad.tracing.values import traced

from .datasets import Pairs
from .objective import ROBUST_LOSSES, Norm, Objective, total
from .targets import Clipped, FitTarget
from .units import Arguments, Model
from .vectors import Params

SQUARED_LOSSES = ("mse", *ROBUST_LOSSES)
LOSSES = ("l1", "ssim", *SQUARED_LOSSES)


@dataclass(frozen=True)
class Comparisons:
    model: Model
    pairs: Pairs
    loss: str | Callable[[Any, Any], Any]
    loss_scale: float
    clipped: Clipped
    penalty: Callable[..., Any] | None
    is_literal: bool = False  # Whether to ignore clipping and masks.
    outputs_as_residuals: bool = False  # For the Jacobian alone, whatever the loss.

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Objective:
        inputs, given, where = self.pairs.load(index)

        @contextlib.contextmanager
        def naming_the_pair() -> Iterator[None]:
            try:
                yield
            except ValueError as error:
                if where and type(error) is ValueError:
                    raise ValueError(f"{where}: {error}") from error
                raise

        raw_types = self.model.raw_types(len(given))
        with naming_the_pair():
            arguments = self.model.arguments(inputs)
            targets = [
                self._matched(
                    FitTarget.of(x, inputs, raw, self.clipped, self.is_literal), arguments
                )
                for x, raw in zip(given, raw_types, strict=True)
            ]
        # The mean is over the samples that count, and the others add 0 to it.
        norms = [Norm(str(self.loss), self.loss_scale, True, t.valid_share) for t in targets]
        if self.outputs_as_residuals:
            norms = [Norm("mse", 1.0, mean=True)] * len(targets)

        def compared(params: Params) -> list[tuple[Any, FitTarget]]:
            with naming_the_pair():
                return _paired(self.model(arguments, params), targets, self.loss)

        def loss(params: Params) -> Any:
            pairs = zip(compared(params), norms, strict=True)
            value = total(self._distance(*pair, norm) for pair, norm in pairs)
            if self.penalty is not None:
                value = value + _scalar("penalty", self.penalty(**params))
            return value

        def residuals(params: Params) -> dict[str, Any]:
            return {str(i): self._residual(*pair) for i, pair in enumerate(compared(params))}

        def check() -> None:
            with traced(order=0):
                pairs = compared(transforms.lift_arguments(self.model.start))
            for i, ((output, target), raw) in enumerate(zip(pairs, raw_types, strict=True)):
                if np.shape(output) == np.shape(target.values):  # A loss function may take others.
                    with naming_the_pair():
                        self.model.require_one_scale(
                            arguments, i, target.values, target.is_scaled, raw is not None
                        )

        return Objective(loss, residuals, lambda key: norms[int(key)], check)

    def _distance(self, output: Any, target: FitTarget, norm: Norm) -> Any:
        if callable(self.loss):
            if not target.is_exact and np.shape(output) == np.shape(target.values):
                output = target.as_recorded(output)
            return _scalar("loss", self.loss(output, target.values))
        # Also for an exact target, so that one program, the prebuilt one, serves both kinds.
        output = target.as_recorded(output)
        if self.loss == "ssim":
            images, axis = (output, target.values), self.model.fixed.get("channel_axis")
            similarity = getattr(filters, "ssim" if target.valid is None else "ssim_map")
            distance = 1 - similarity(*images, channel_axis=axis)
            return distance if target.valid is None else norm.average(distance * target.valid)
        errors = output - target.values
        return norm.average(np.abs(errors)) if self.loss == "l1" else norm(errors)

    def _residual(self, output: Any, target: FitTarget) -> Any:
        if self.outputs_as_residuals:
            is_alike = np.shape(output) == np.shape(target.values)
            return target.as_recorded(output) if is_alike else output
        return (output if target.is_exact else target.as_recorded(output)) - target.values

    def _matched(self, target: FitTarget, arguments: Arguments) -> FitTarget:
        """`target` in float32 if an operator's inputs are, since that program is prebuilt."""
        if callable(self.loss) and target.valid is not None:
            raise TypeError(
                "a 'loss' function cannot be told which samples of 'target' are masked or "
                "transparent. Name a loss, or pass a plain array and apply the mask in the function"
            )
        inputs = arguments.inputs if isinstance(self.model.function, Operator) else ()
        is_single = all(isinstance(x, np.ndarray) and x.dtype == np.float32 for x in inputs)
        if inputs and is_single and isinstance(target.values, np.ndarray):
            return replace(target, values=target.values.astype(np.float32, copy=False))
        return target


def _paired(output: Any, targets: list[FitTarget], loss: Any) -> list[tuple[Any, FitTarget]]:
    outputs = output if isinstance(output, tuple) else (output,)
    if len(outputs) != len(targets):
        raise ValueError(f"'model' returns {len(outputs)} values, but 'target' has {len(targets)}")
    pairs = list(zip(outputs, targets, strict=True))
    for output, target in pairs:
        if output is None:
            raise TypeError("'model' returned None; it must return what is compared with 'target'")
        # A loss function may compare anything. The named ones would broadcast without a word.
        if not callable(loss) and tuple(np.shape(output)) != tuple(np.shape(target.values)):
            raise ValueError(
                f"'target' has shape {tuple(np.shape(target.values))}, "
                f"but the model's output has shape {tuple(np.shape(output))}"
            )
    return pairs


def _scalar(argument: str, value: Any) -> Any:
    if value is None or np.shape(value):
        found = "None" if value is None else f"shape {tuple(np.shape(value))}"
        raise ValueError(f"'{argument}' must return a scalar, not {found}")
    return value
