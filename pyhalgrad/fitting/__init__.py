"""Fitting parameters to data.

`frontends` turns a user's call into a `Space` of parameters and examples (`objective`). Those of
`fit` are `comparisons` of `datasets`' pairs, whose two sides `units` and `targets` prepare.
A solver (`lbfgs`, `descent`, `levenberg_marquardt`) only chooses where to go next: `run` evaluates
its points, here or on Dask, and keeps the history, the best point and the checkpoint. When the
solver stops, `neighbourhood` checks that it has reached a minimum.
"""

from .frontends import fit, least_squares
from .result import Result

__all__ = ["Result", "fit", "least_squares"]
