"""The errors and warnings of differentiating and compiling."""

import inspect
from collections.abc import Hashable


class NotDifferentiableError(TypeError):
    """A derivative was asked for that does not exist, or that has no rule."""


class CompileError(RuntimeError):
    """Halide or the C compiler could not make a program's machine code."""


class ZeroGradientWarning(UserWarning):
    """Some inputs reach the output only through rounding. `inputs` has their keys or places."""

    def __init__(self, message: str, inputs: tuple[Hashable, ...] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


def callers_level() -> int:
    """The `stacklevel` at which a warning points at the code that called this package."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    return level
