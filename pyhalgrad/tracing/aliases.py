"""Arrays that share memory, and writing to them in place.

The graph's nodes never change. A write makes a new node and notes it as the array's present value,
which `lift` returns from then on. A view remembers its parent and how it was taken:

    red = image[..., 0]    # red's parent is image
    red *= gain            # image's value is now `image`, with [..., 0] replaced by `red * gain`
    image[0]               # and any other view is taken again, from that value

A node that serves as a present value must never reach the user's code, which could write to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..ir.walk import postorder
from .values import Traced, lift, tracing

_LAYOUT_IS_UNKNOWN = (
    "this array may or may not share memory with one that was changed in place: whether NumPy's "
    "reshape and ravel copy depends on the order in memory. Write `x = x + y` for `x += y`, or "
    "reshape a copy."
)


class View(NamedTuple):
    """How an array comes from its parent, if the two do share memory."""

    take: Callable[[Any], Any] | None  # of a traced value or of a NumPy array
    put: Callable[[Traced, Traced], Traced] | None  # the parent with new elements; None: read-only
    doubt: str | None = None  # if they may not share: the error for a result that depends on it


class Alias:
    """The state of an array that is a view, or that has been written to."""

    __slots__ = ("parent", "seen", "value", "view", "writes")

    def __init__(
        self, parent: Traced | None = None, seen: Traced | None = None, view: Any = None
    ) -> None:
        self.parent, self.view = parent, view
        self.seen = seen  # the parent's value that `value` belongs to
        self.value: Traced | str | None = (
            None  # None: the node itself. A string: the error to raise.
        )
        self.writes = tracing.writes  # when `value` was last known to be the present one


def is_array(x: Traced) -> bool:
    """A scalar cannot be written to, but an array with no axes can."""
    return bool(x.ndim) or x.alias is not None


def as_array(x: Traced) -> Traced:
    if not is_array(x):
        x.alias = Alias()
    return x


def shared(result: Traced, parent: Any, seen: Traced, view: View) -> Traced:
    """Note that `result` is a view of `parent`, whose present value is `seen`."""
    if isinstance(parent, Traced) and is_array(parent):
        result.alias = Alias(parent, seen, view)
    return result


def may_share(take: Callable[[Any], Any], put: Callable[[Traced, Traced], Traced]) -> View:
    """What NumPy gives as a view or as a copy, depending on the strides."""
    return View(take, put, _LAYOUT_IS_UNKNOWN)


def _value(x: Traced) -> Traced:
    value = x.alias.value if x.alias else None
    if isinstance(value, str):
        raise TypeError(value)
    return x if value is None else value


def _set(x: Traced, value: Traced | str) -> None:
    x.alias = x.alias or Alias()
    if x.alias.value is None:
        tracing.rewritten.append(x)
    if isinstance(value, Traced):
        value.alias = None
    x.alias.value, x.number = value, None


def _lineage(x: Traced) -> list[Traced]:
    """The array that owns the memory, then each view down to `x`."""
    found = [x]
    while (alias := found[-1].alias) and alias.parent is not None:
        found.append(alias.parent)
    return found[::-1]


def _is_row_major(x: Traced) -> bool:
    """Whether NumPy would surely have `x` in C order. Its results lie as their operands do."""
    for node in postorder([x], lambda n: n.inputs if n.is_row_major is None else ()):
        if node.is_row_major is None:
            node.is_row_major = all(i.is_row_major for i in node.inputs)
    return bool(x.is_row_major)


def _sure_lineage(x: Traced) -> list[Traced]:
    """`_lineage`, once NumPy has shown on a stand-in which of the doubtful views are copies."""
    lineage = _lineage(x)
    aliases: list[Any] = [y.alias for y in lineage[1:]]
    if not any(a.view.doubt for a in aliases) or not _is_row_major(lineage[0]):
        return lineage
    array = np.empty(lineage[0].shape, bool)
    for alias in aliases:
        if alias.view.take is None:
            break
        parent, array = array, alias.view.take(array)
        alias.view = alias.view._replace(doubt=None)
        if not np.may_share_memory(parent, array):
            alias.parent = None
    return _lineage(x)


def present(x: Traced) -> Traced:
    """The node that has the elements of `x`, after all the writes so far."""
    if x.alias.writes != tracing.writes:
        for y in _sure_lineage(x):
            alias = y.alias
            if alias is None:
                continue
            if alias.parent is not None and (now := _value(alias.parent)) is not alias.seen:
                if alias.view.doubt:
                    raise TypeError(alias.view.doubt)
                _set(y, alias.view.take(alias.parent))
                alias.seen = now
            alias.writes = tracing.writes
    return _value(x)


def write(x: Traced, value: Traced) -> None:
    """Replace the elements of `x`. `value` is a new node of its shape and type."""
    lift(x)
    lineage = _sure_lineage(x)
    values = [value]
    for y in lineage[:0:-1]:
        if y.alias.view.doubt:
            break
        if y.alias.view.put is None:
            raise ValueError("output array is read-only: it is a view from np.broadcast_to")
        values.append(y.alias.view.put(y.alias.seen, values[-1]))
    top = lineage[-len(values)]
    if top is not lineage[0]:
        forbid(lineage[0], top.alias.view.doubt)
        top.alias.parent = None
    for y, new, parents in zip(lineage[::-1], values, [*values[1:], None], strict=False):
        _set(y, new)
        y.alias.seen = parents
    tracing.writes += 1


def forbid(x: Traced, error: str) -> None:
    """Make any later use of the memory of `x` raise a TypeError."""
    _set(_sure_lineage(x)[0], error)
    tracing.writes += 1


def is_written(x: Traced) -> bool:
    return x.alias is not None and x.alias.value is not None


def forget() -> None:
    """An array and its later values refer to each other, which would keep their data alive."""
    while tracing.rewritten:
        alias = tracing.rewritten.pop().alias
        alias.value, alias.seen = "a traced value was used after its function had returned", None
        tracing.writes += 1
