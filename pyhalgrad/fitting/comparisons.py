"""The objective of `fit`: a model's output on each pair, compared with the target."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyhalgrad import filters
from pyhalgrad.operators import Operator
from pyhalgrad.tracing import as_real

from .datasets import Pairs
from .objective import ROBUST_LOSSES, Norm, Objective, total
from .vectors import Params

SQUARED_LOSSES = ("mse", *ROBUST_LOSSES)
LOSSES = ("l1", "ssim", *SQUARED_LOSSES)


@dataclass(frozen=True)
class Comparisons:
    model: Callable[..., Any]
    pairs: Pairs
    fixed: Mapping[str, Any]
    loss: str | Callable[[Any, Any], Any]
    loss_scale: float
    penalty: Callable[..., Any] | None

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Objective:
        inputs, targets, where = self.pairs.load(index)
        for target in targets:
            if not isinstance(target, numbers.Real) and not hasattr(target, "shape"):
                raise TypeError(f"'target' must hold arrays or paths, not {type(target).__name__}")
        inputs, targets = self._prepared(inputs, targets)
        norm = Norm(str(self.loss), self.loss_scale, mean=True)

        def compared(params: Params) -> list[tuple[Any, Any]]:
            try:
                return _paired(self.model(*inputs, **params, **self.fixed), targets, self.loss)
            except ValueError as error:
                if where and type(error) is ValueError:
                    raise ValueError(f"{where}: {error}") from error
                raise

        def loss(params: Params) -> Any:
            value = total(self._distance(*pair, norm) for pair in compared(params))
            if self.penalty is not None:
                value = value + _scalar("penalty", self.penalty(**params))
            return value

        def residuals(params: Params) -> dict[str, Any]:
            return {str(i): output - target for i, (output, target) in enumerate(compared(params))}

        return Objective(loss, residuals, lambda _: norm)

    def _distance(self, output: Any, target: Any, norm: Norm) -> Any:
        if callable(self.loss):
            return _scalar("loss", self.loss(output, target))
        if self.loss == "ssim":
            similarity = getattr(filters, self.loss)
            return 1 - similarity(output, target, channel_axis=self.fixed.get("channel_axis"))
        return np.mean(np.abs(output - target)) if self.loss == "l1" else norm(output - target)

    def _prepared(self, inputs: tuple[Any, ...], targets: tuple[Any, ...]) -> tuple[Any, Any]:
        """Images converted once rather than at each step, to the form that is prebuilt."""
        if not isinstance(self.model, Operator):
            return inputs, tuple(map(_real, targets))
        scaled = [
            p.dtype is not None and p.dtype.kind == "f" for p in self.model.parameters.values()
        ]
        inputs = tuple(_real(x) if any(scaled[i : i + 1]) else x for i, x in enumerate(inputs))
        targets = tuple(target if self.model.raw_output else _real(target) for target in targets)
        if inputs and all(isinstance(x, np.ndarray) and x.dtype == np.float32 for x in inputs):
            targets = tuple(
                x.astype(np.float32, copy=False) if isinstance(x, np.ndarray) else x
                for x in targets
            )
        return inputs, targets


def _real(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return as_real(value) if hasattr(value, "shape") else value
    return as_real(np.asarray(value, value.dtype.newbyteorder("="), order="C"))


def _paired(output: Any, targets: tuple[Any, ...], loss: Any) -> list[tuple[Any, Any]]:
    outputs = output if isinstance(output, tuple) else (output,)
    if len(outputs) != len(targets):
        raise ValueError(f"'model' returns {len(outputs)} values, but 'target' has {len(targets)}")
    pairs = list(zip(outputs, targets, strict=True))
    for output, target in pairs:
        if output is None:
            raise TypeError("'model' returned None; it must return what is compared with 'target'")
        # A loss function may compare anything. The named ones would broadcast without a word.
        if not callable(loss) and tuple(np.shape(output)) != tuple(np.shape(target)):
            raise ValueError(
                f"'target' has shape {tuple(np.shape(target))}, "
                f"but the model's output has shape {tuple(np.shape(output))}"
            )
    return pairs


def _scalar(argument: str, value: Any) -> Any:
    if value is None or np.shape(value):
        found = "None" if value is None else f"shape {tuple(np.shape(value))}"
        raise ValueError(f"'{argument}' must return a scalar, not {found}")
    return value
