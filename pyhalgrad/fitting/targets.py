"""A target's samples, with those that say less than their value: clipped, masked or transparent."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyhalgrad.files import images
from pyhalgrad.tracing.values import lift

from .datasets import File
from .units import scaled, white_of

Clipped = bool | tuple[float, float]
UNLIMITED = (-math.inf, math.inf)


@dataclass(frozen=True)
class FitTarget:
    values: Any
    is_scaled: bool  # Whether they were integers, and now lie in [0, 1].
    limits: tuple[float, float]  # A sample at either stands for any value from there on.
    valid: np.ndarray | None  # The samples that count, unless all do.

    @classmethod
    def of(
        cls,
        given: Any,
        inputs: Sequence[Any],
        raw_type: np.dtype | None,
        clipped: Clipped,
        is_literal: bool,
    ) -> "FitTarget":
        """`raw_type` is the integer type in whose units the model's output comes, if any.

        With `is_literal`, every sample counts and means just what it says.
        """
        if isinstance(given, File):
            values, hidden = given.colour, _transparent(given, inputs)
            has_ends = values.dtype.kind in "bu"
            is_scaled = raw_type is None and values.dtype.kind != "f"
            values = images.convert(values, np.float32)
            white = 1 if raw_type is None else np.iinfo(raw_type).max
            values = values if raw_type is None else np.rint(values * white)
        elif isinstance(given, numbers.Real) or hasattr(given, "shape"):
            is_masked = isinstance(given, np.ma.MaskedArray)
            values, hidden = (given.data, given.mask) if is_masked else (given, np.False_)
            has_ends = white_of(values) > 0
            is_scaled = has_ends and raw_type is None
            values, white = (scaled(values), 1) if raw_type is None else (values, white_of(values))
        else:
            raise TypeError(f"'target' must hold arrays or paths, not {type(given).__name__}")
        if is_literal:
            return cls(values, is_scaled, UNLIMITED, None)
        limits = (0.0, float(white)) if clipped and has_ends else UNLIMITED
        limits = clipped if isinstance(clipped, tuple) else limits
        if not hidden.any():
            return cls(values, is_scaled, limits, None)
        if hidden.all():
            raise ValueError("every sample of 'target' is masked or transparent")
        return cls(np.where(hidden, 0, values), is_scaled, limits, ~hidden)

    def as_recorded(self, output: Any) -> Any:
        """`output`, but with the target's own value wherever the target cannot contradict it."""
        (low, high), values = self.limits, self.values
        values = lift(values)  # So that these tests join the pass that computes the loss.
        agrees = ((values <= low) & (output < low)) | ((values >= high) & (output > high))
        if self.valid is not None:
            agrees = agrees | ~lift(self.valid)
        return np.where(agrees, values, output)

    @property
    def is_exact(self) -> bool:
        return self.limits == UNLIMITED and self.valid is None

    @property
    def valid_share(self) -> float:
        return 1.0 if self.valid is None else float(np.count_nonzero(self.valid) / self.valid.size)


def _transparent(target: File, inputs: Sequence[Any]) -> Any:
    """The samples of `target` that have no colour, or whose input at the same place has none."""
    shape = target.colour.shape
    alphas = [x.alpha for x in (target, *inputs) if isinstance(x, File) and x.alpha is not None]
    hidden = np.any([alpha <= 0 for alpha in alphas if alpha.shape == shape[:2]], axis=0)
    if not hidden.any():
        return np.False_
    return np.broadcast_to(hidden[..., None] if len(shape) == 3 else hidden, shape)
