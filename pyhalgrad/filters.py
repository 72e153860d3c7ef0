"""The built-in operators. Each is the generator in the file of its name, read on first use."""

import importlib
import pkgutil

from . import generators as _files  # type: ignore[attr-defined]
from .api.operators import Operator
from .runtime.forks import compiler_lock

__all__ = sorted(
    m.name for m in pkgutil.iter_modules(_files.__path__) if not m.name.startswith("_")
)


def __getattr__(name: str) -> Operator:
    if name not in __all__:
        raise AttributeError(f"there is no filter {name!r}; they are {', '.join(__all__)}")
    with compiler_lock:
        members = vars(importlib.import_module(f"{_files.__name__}.{name}")).values()
    [generator] = (
        m for m in members if getattr(m, "_halide_registered_name", None) == f"pyhalgrad_{name}"
    )
    return globals().setdefault(name, Operator(generator, name=name))


def __dir__() -> list[str]:
    return __all__
