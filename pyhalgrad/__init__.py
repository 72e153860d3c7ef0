"""A gradient compiler for Halide image pipelines."""

import pkgutil

# Python started in a checkout finds this folder first. What the build adds, the extensions and the
# generators, is then in the installed or built copy.
__path__ = pkgutil.extend_path(__path__, __name__)

# `frameworks` is loaded now: a child forked during a later import would wait on it for ever.
from . import filters, frameworks  # noqa: F401
from .api.checking import check_grads
from .api.custom import custom_jvp, stop_gradient
from .api.explaining import explain
from .api.operators import operator
from .api.profiling import profile
from .api.transforms import grad, hessian, hvp, jacobian, jit, jvp, value_and_grad, vjp
from .api.tuning import tune
from .errors import NotDifferentiableError, ZeroGradientWarning
from .files.images import imread, imwrite
from .fitting import Result, fit, least_squares
from .runtime.threads import get_num_threads, set_num_threads

__all__ = [
    "NotDifferentiableError",
    "Result",
    "ZeroGradientWarning",
    "check_grads",
    "custom_jvp",
    "explain",
    "filters",
    "fit",
    "get_num_threads",
    "grad",
    "hessian",
    "hvp",
    "imread",
    "imwrite",
    "jacobian",
    "jit",
    "jvp",
    "least_squares",
    "operator",
    "profile",
    "set_num_threads",
    "stop_gradient",
    "tune",
    "value_and_grad",
    "vjp",
]
