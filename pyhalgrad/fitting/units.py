"""Putting a model's inputs on the scale of its targets, where 1 is white."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyhalgrad.api import transforms
from pyhalgrad.api.operators import Operator
from pyhalgrad.files import images
from pyhalgrad.tracing import as_real, trees
from pyhalgrad.tracing.graph import Graph
from pyhalgrad.tracing.templates import apply_template
from pyhalgrad.tracing.values import Traced, lift, traced

from .datasets import File
from .vectors import Params, to_host, unmasked

_WHITES = {"uint8": 255, "uint16": 65535}
# Data that reaches this is not on a scale where 1 is white, unless its range is high.
_RAW_PEAK = 16.0
# An output and a target whose sizes differ by more are likelier in two units than badly started.
_MISMATCH = 32.0

_COMPARISONS = {"less", "less_equal", "greater", "greater_equal"}
_WITH_LEVELS = {"add", "subtract", "minimum", "maximum"}
_INTEGER_OPERATIONS = {
    *("equal", "not_equal", "left_shift", "right_shift"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
}


def white_of(value: Any) -> int:
    """255 for a uint8 array of any library, 65535 for a uint16 one, and otherwise 0."""
    dtype = getattr(value, "dtype", "")
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    return _WHITES.get(name, 0)


def scaled(value: Any) -> Any:
    """An integer image as floats. A NumPy array also gets the layout that kernels read."""
    if isinstance(value, np.ndarray):
        value = np.asarray(value, value.dtype.newbyteorder("="), order="C")
    return as_real(value) if white_of(value) else value


@dataclass(frozen=True)
class Arguments:
    """What a model is called with, beside its parameters."""

    inputs: tuple[Any, ...]
    fixed: dict[str, Any]
    is_scaled: bool = False  # Whether some were integers, and now lie in [0, 1].
    is_unexamined: bool = False  # Whether some are integers, whose use could not be traced.


@dataclass(frozen=True)
class Model:
    function: Callable[..., Any]
    fixed: Mapping[str, Any]
    start: Params
    # For each set of integer arguments, those that a Python function takes in raw units.
    _raw: dict[tuple, set[Hashable] | None] = field(default_factory=dict)

    def __call__(self, arguments: Arguments, params: Params) -> Any:
        return self.function(*arguments.inputs, **params, **arguments.fixed)

    def raw_types(self, count: int) -> list[np.dtype | None]:
        """For each of `count` outputs, the integer type that a relaxed operator gives as floats."""
        found: list[np.dtype | None] = []
        if isinstance(self.function, Operator) and self.function.raw_output:
            source, _ = next(iter(self.function.variants.values()))
            types = [t for port in source.outputs for t in port.types]
            found = [t.dtype if t.dtype.kind in "iu" else None for t in types]
        return (found + [None] * count)[:count]

    def arguments(self, inputs: Sequence[Any]) -> Arguments:
        """Images are converted once rather than at each step, to the form that is prebuilt."""
        given: dict[Any, Any] = dict(enumerate(inputs)) | dict(self.fixed)
        is_scaled = False
        for key, value in given.items():
            if isinstance(value, File):
                dtype = self._integer_type(key) or np.dtype(np.float32)
                given[key] = images.convert(value.colour, dtype)
                is_scaled |= dtype.kind == "f" and value.colour.dtype.kind != "f"
            else:
                given[key] = unmasked("an input", value)
        integers = {path: x for path, x in trees.paths(given) if white_of(x) and np.ndim(x)}
        if (raw := self._taken_raw(given, integers)) is None:
            return replace(self._split(given), is_scaled=is_scaled, is_unexamined=True)
        if to_scale := integers.keys() - raw:
            given = _with(given, {path: scaled(integers[path]) for path in to_scale})
        if isinstance(self.function, Operator):
            given = {key: x if white_of(x) else scaled(x) for key, x in given.items()}
        return replace(self._split(given), is_scaled=is_scaled or bool(to_scale))

    def _split(self, given: dict[Any, Any]) -> Arguments:
        inputs = tuple(x for key, x in given.items() if key not in self.fixed)
        return Arguments(inputs, {name: given[name] for name in self.fixed})

    def _integer_type(self, key: Any) -> np.dtype | None:
        """That of an operator's input at this position or of this name, if it has one."""
        if not isinstance(self.function, Operator):
            return None
        parameters = self.function.parameters
        parameter = (dict(enumerate(parameters.values())) | parameters).get(key)
        dtype = parameter.dtype if parameter else None
        return dtype if dtype is not None and dtype.kind != "f" else None

    def _taken_raw(self, given: dict[Any, Any], integers: dict[Any, Any]) -> set[Hashable] | None:
        """Those of `integers`, by their paths in `given`, that the model treats as integers.

        None if it does something with them that cannot be traced, such as `table[image]`.
        """
        if isinstance(self.function, Operator) or not integers:
            return {path for path in integers if self._integer_type(path[0]) is not None}
        key = tuple((path, white_of(x)) for path, x in integers.items())
        if key not in self._raw:
            self._raw[key] = self._traced_as_raw(given, integers)
        if (raw := self._raw[key]) is None:
            return None
        # Beside a first input, an array of zeros and ones is a mask rather than a black image.
        return raw | {path for path, x in integers.items() if path != (0,) and _peak(x) == 1}

    def _traced_as_raw(
        self, given: dict[Any, Any], integers: dict[Any, Any]
    ) -> set[Hashable] | None:
        with traced(order=0):
            leaves = {path: lift(x) for path, x in integers.items()}
            try:
                nodes = self._nodes(self._split(_with(given, leaves)))
            except OverflowError:  # Arithmetic that their type cannot hold is meant for floats.
                return set()
            except Exception:  # An error that is the model's own comes again in the fit.
                return None
        return {path for path, x in leaves.items() if _is_used_raw(x, nodes)}

    def _nodes(self, arguments: Arguments) -> list[Traced]:
        """The graph of a call. No parameter looks like a constant in it."""
        with traced(order=0):
            params = {name: +lift(value) for name, value in self.start.items()}
            outputs = trees.leaves(self(arguments, params))
            return Graph([x for x in outputs if isinstance(x, Traced)]).nodes

    def require_one_scale(
        self, arguments: Arguments, index: int, target: Any, is_scaled: bool, is_raw: bool
    ) -> None:
        """Refuse an output and a target of which just one is in an integer type's raw units.

        It takes both data on two scales and an output whose size is far from the target's, since
        either alone may be meant. `is_scaled` and `is_raw` say what is known of the target's units.
        """
        if not (is_scaled or is_raw or arguments.is_scaled or arguments.is_unexamined):
            return
        is_high = not is_scaled and _peak(target) > _RAW_PEAK
        has_raw_data = any(x > _RAW_PEAK for x in self._peaks(arguments))
        may_be_above = not is_high and (has_raw_data or is_raw)
        may_be_below = is_high and not has_raw_data and not (is_raw and arguments.is_scaled)
        if not (may_be_above or may_be_below) or not (goal := np.abs(_finite(target))).any():
            return
        outputs = transforms.jit(lambda params: self(arguments, params))(self.start)
        output = np.abs(_finite(outputs[index] if isinstance(outputs, tuple) else outputs))
        found, wanted = (float(np.mean(x, dtype=float)) if x.size else 0 for x in (output, goal))
        if found > _MISMATCH * wanted if may_be_above else wanted > _MISMATCH * found:
            raise ValueError(
                f"the model's output and 'target' seem to be on different scales: their mean sizes "
                f"are {found:.3g} and {wanted:.3g}. uint8 and uint16 images are scaled to [0, 1], "
                "but other arrays are not, nor are an operator's integer inputs and outputs. "
                "Divide the side in raw units by 255 or 65535, or pass both sides as floats"
            )

    def _peaks(self, arguments: Arguments) -> Iterator[float]:
        """The largest value of each array that the model reads, whether given or closed over."""
        for node in self._nodes(arguments):
            if node.rule is None and node.ndim:
                yield _peak(node.data)


def _peak(values: Any) -> float:
    return float(np.fmax.reduce(to_host(values), axis=None))


def _finite(values: Any) -> np.ndarray:
    host = to_host(values)
    is_finite = np.isfinite(host)
    return host if is_finite.all() else host[is_finite]


def _with(tree: Any, changes: Mapping[Any, Any]) -> Any:
    """`tree` with new leaves at some paths."""
    return trees.with_leaves(tree, (changes.get(path, x) for path, x in trees.paths(tree)))


def _is_used_raw(image: Traced, nodes: Sequence[Traced]) -> bool:
    """Whether a function shows that it knows `image` to hold integers.

    It does if it divides them by their white, tests them as labels, hands them to an operator's
    integer input, or meets them with a level in their units, as in `image > 200` or `255 - image`.
    """
    white = white_of(image)
    divisors = np.array([white, white + 1, white / 2, (white + 1) / 2])
    raw = {image}  # The values that are in its units.
    for node in nodes:
        if raw.isdisjoint(node.inputs):
            continue
        name = node.params[0] if type(node.params) is tuple and node.params else None
        numbers = [n for n in map(_constant, node.inputs) if n is not None]
        is_integer = any(x in raw and x.dtype.kind in "iu" for x in node.inputs)
        if node.rule is apply_template:
            if is_integer:
                return True
        elif (
            (name in _INTEGER_OPERATIONS and is_integer and numbers != [0])
            or (name in _COMPARISONS and any(n > 1 for n in numbers))
            or (name in _WITH_LEVELS and any(abs(n) > _RAW_PEAK for n in numbers))
            or (name == "divide" and any(np.isclose(n, divisors).any() for n in numbers))
            or (name == "multiply" and any(np.isclose(n * divisors, 1).any() for n in numbers))
        ):
            return True
        elif node.dtype.kind != "b":
            raw.add(node)
    return False


def _constant(x: Traced) -> float | None:
    """The number that `x` is, if it is a constant, or one that has only been converted."""
    while type(x.params) is tuple and x.params[:1] == ("astype",):
        x = x.inputs[0]
    return x.number if x.rule is None else None
