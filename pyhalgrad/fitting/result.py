"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Result:
    """The outcome of `fit` or `least_squares`.

    `params` are the best parameters met, as floats and arrays, and `loss` is their loss.
    `history[k]` is the loss at the start of step k. `converged` says that `params` is a local
    minimum, within the bounds, and `message` says why the fit ended.
    `undetermined` holds only the parameters that the data was found not to determine: True for a
    scalar, and for an array a mask of the elements concerned.
    """

    params: dict[str, Any]
    loss: float
    history: list[float] = field(repr=False)
    converged: bool
    message: str
    undetermined: dict[str, Any] = field(default_factory=dict, repr=False)
