"""Fitting parameters to data.

`frontends` turns a user's call into examples (`objective`, `datasets`) and a `Space` of parameters.
A solver (`lbfgs`, `descent`, `levenberg_marquardt`) only chooses where to go next: `run` evaluates
its points, here or on Dask, and keeps the history, the best point and the checkpoint.
"""

from .frontends import fit, least_squares
from .result import Result

__all__ = ["Result", "fit", "least_squares"]
