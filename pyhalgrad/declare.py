"""Generator inputs that also state their role, default and valid range.

Each class is the plain Halide declaration plus facts for the Python layer, so a generator that
uses them is still an ordinary generator. A filter's signature, its argument checks and the bounds
that `fit` keeps to are all read from here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import halide as hl


class Image(hl.InputBuffer):
    """An image `[x, y, c]`. Callers may leave out the channel axis, move it, or lead with a batch.

    `channels` lists the channel counts accepted; by default any for the first image, and the
    first image's for later ones. Later images have the first one's size unless `any_size`.
    """

    def __init__(self, channels: Sequence[int] | None = None, *, any_size: bool = False) -> None:
        super().__init__(hl.Float(32), 3)
        self.channel_counts = channels
        self.any_size = any_size


class Plane(hl.InputBuffer):
    """One value `[x, y]` for each pixel of the first image."""

    def __init__(self) -> None:
        super().__init__(hl.Float(32), 2)


class Array(hl.InputBuffer):
    """A parameter array of NumPy shape `shape`, where None is any extent.

    With a batch of images it is shared, or has a leading batch axis of its own. `default` makes
    the value used when the argument is left out.
    """

    def __init__(self, *shape: int | None, default: Callable[[], Any] | None = None) -> None:
        super().__init__(hl.Float(32), len(shape))
        self.shape = shape
        self.default = default


class Scalar(hl.InputScalar):
    """A differentiable number in `[low, high]`."""

    def __init__(self, default: float, low: float = -math.inf, high: float = math.inf) -> None:
        super().__init__(hl.Float(32))
        self.default, self.low, self.high = default, low, high


class Count(hl.InputScalar):
    """A keyword-only integer in `[low, high]`, read at run time, so a new value never recompiles.

    With a default of None the generator sees -1, and derives the value itself.
    """

    def __init__(self, default: int | None, low: int, high: int) -> None:
        super().__init__(hl.Int(32))
        self.default, self.low, self.high = default, low, high


class Option(hl.GeneratorParam):
    """A keyword-only setting that is compiled in: one of `choices`, such as a range or names."""

    def __init__(self, default: int | str | bool, choices: Sequence[Any]) -> None:
        super().__init__(default)
        self.default, self.choices = default, choices
