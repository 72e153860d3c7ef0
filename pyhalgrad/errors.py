"""The errors and warnings of differentiation."""

from collections.abc import Hashable


class NotDifferentiableError(TypeError):
    """A derivative was asked for that does not exist, or that has no rule."""


class ZeroGradientWarning(UserWarning):
    """Some inputs reach the output only through rounding. `inputs` holds their keys or positions."""

    def __init__(self, message: str, inputs: tuple[Hashable, ...] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs
