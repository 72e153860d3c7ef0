"""Arrays of PyTorch, JAX and CuPy. A framework is imported only once one of its arrays is met.

The layers below use `lift`, `signature`, `copied`, `ForeignCall` and `under_dynamo`. Each framework
has a module here, with these functions:

- `describe(value, name)`: the shape, and the type that it is computed in;
- `run(program, numbers, arrays)`: the results, as its own arrays; some of `arrays` may be NumPy's;
- `start(program, numbers, arrays)`: phase 0's results and a function that runs phase 1, whose own
  arrays are None here; or None, if the framework has to see each phase as a whole operation;
- `copied(array)`: an array that later changes to this one do not reach.
"""

import importlib
import sys
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any

from ..runtime.forks import compiler_lock
from ..tracing import foreign
from ..tracing.graph import Graph, Resume
from ..tracing.values import OWN_DATA, Traced, leaf
from .program import program_of

_MODULES = {"torch": "in_torch", "jax": "in_jax", "jaxlib": "in_jax", "cupy": "in_cupy"}
_by_type: dict[type, ModuleType] = {}


def _framework(array: Any) -> ModuleType:
    if (kind := type(array)) not in _by_type:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        name = next(_MODULES[package] for package in packages if package in _MODULES)
        with compiler_lock:
            _by_type[kind] = importlib.import_module(f"{__name__}.{name}")
    return _by_type[kind]


def _is_own(data: Any) -> bool:
    return data is None or isinstance(data, OWN_DATA)


def lift(value: Any, name: str) -> Traced:
    shape, dtype = _framework(value).describe(value, name)
    if dtype is None or dtype.kind not in "fiub":
        raise TypeError(f"{name} must be an array of real numbers, not of {value.dtype}")
    if 0 in shape:
        raise ValueError(f"{name} is empty, with shape {shape}; each axis needs at least 1 element")
    result = leaf(value, shape, dtype)
    result.label = name
    return result


def signature(value: Any, name: str) -> Hashable:
    """All that a graph's structure and shapes can depend on."""
    framework = _framework(value)
    return framework, framework.describe(value, name)


class ForeignCall:
    """A graph's program, for arrays of the frameworks and shapes that it was recorded on."""

    warns = False  # Its program does that, when it is first run.
    unread: Sequence[int] = ()

    def __init__(self, graph: Graph) -> None:
        first, *others = (x for x in graph.leaves if not _is_own(x.data))
        self.framework = _framework(first.data)
        for x in others:
            if (other := _framework(x.data)) is not self.framework:
                raise TypeError(
                    f"{x.label} is {other.NOUN}, but {first.label} is {self.framework.NOUN}; one "
                    "call takes arrays of one framework"
                )
        self.program = program_of(graph)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return self.framework.run(self.program, *_split(inputs))

    def start(self, inputs: Sequence[Any]) -> tuple[list[Any], Resume] | None:
        return self.framework.start(self.program, *_split(inputs))


def _split(inputs: Sequence[Any]) -> tuple[tuple[float, ...], list[Any]]:
    numbers = tuple([x for x in inputs if isinstance(x, float)])
    return numbers, [x for x in inputs if not isinstance(x, float)]


def copied(array: Any) -> Any:
    return _framework(array).copied(array)


def under_dynamo() -> ModuleType:
    """The module for calls that torch.compile may be tracing. It can trace this import too."""
    from . import torch_compile

    return torch_compile


foreign.frameworks = sys.modules[__name__]
