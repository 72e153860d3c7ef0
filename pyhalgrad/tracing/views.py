"""Indexing, and the other operations that only move elements."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..ir.expr import ZERO, Expr, var
from ..ir.func import Func, define
from ..ir.simplify import all_of, cast, clamp, eq, select, within
from ..ir.types import I32
from . import aliases, arrays
from .aliases import View
from .lowering import Lowering, Step
from .values import (
    CHANNELS,
    FLOAT64,
    OWN,
    Follows,
    Link,
    Traced,
    leaf,
    lift,
    same_axes,
    unsupported,
)

_COMPILED_OFFSET = 16  # A larger offset probably follows the image's size, so it is passed in.
_BASIC_KEYS = {int, slice, type(None), type(...)}


def _moved(move: Callable[..., Traced], x: Traced, *args: Any) -> Traced:
    """Of an integer image that is being differentiated, this moves the real image behind it."""
    if arrays.real_behind(x) is None:
        return move(x, *args)
    return arrays.on_reals(lambda real: move(real, *args), [x])


def _same(lowering: Lowering, step: Step, f: Func) -> Func:
    return f


def copy(x: Any) -> Traced:
    """A node of its own, so that writing to one of the two leaves the other alone."""
    value = lift(x)
    result = _moved(lambda v: Traced(_same, None, [v], v.shape, v.dtype, same_axes(v.ndim)), value)
    result.is_weak, result.is_python, result.number = value.is_weak, value.is_python, value.number
    return result


def _starts(picks: Sequence[tuple], offsets: Sequence[Func], extents: Sequence[Expr]) -> list[Expr]:
    """A start of None is passed in, and a negative one counts from the end."""
    given = iter(offsets)
    return [
        cast(I32, next(given).here) if start is None else (n if start < 0 else ZERO) + start
        for (start, *_), n in zip(picks, extents, strict=True)
    ]


def _strided(lowering: Lowering, step: Step, f: Func, *offsets: Func) -> Func:
    """Each axis of the source is `start + stride * axis`."""
    starts = _starts(step.params, offsets, lowering.extents(step.inputs[0])[::-1])
    index = [
        first if axis is None else first + stride * var(step.ndim - 1 - axis)
        for first, (_, stride, axis) in zip(starts, step.params, strict=True)
    ]
    return define(f.name, step.ndim, f[index[::-1]])


def _replaced(lowering: Lowering, step: Step, old: Func, new: Func, *offsets: Func) -> Func:
    """`old`, but for the elements that `_strided` would pick, which are those of `new`."""
    whole, part = (lowering.extents(i)[::-1] for i in step.inputs[:2])
    index, is_picked = [ZERO] * new.rank, []
    starts = _starts(step.params, offsets, whole)
    for source, (first, (_, stride, axis)) in enumerate(zip(starts, step.params, strict=True)):
        here = var(step.ndim - 1 - source)
        distance = first - here if stride < 0 else here - first
        if axis is None:
            is_picked.append(eq(distance, 0))
        elif part[axis] is whole[source] and abs(stride) == 1:
            index[axis] = distance
        else:
            position, last = distance // abs(stride), part[axis] - 1
            is_picked += [within(position, ZERO, last), eq(distance % abs(stride), 0)]
            index[axis] = clamp(position, 0, last)
    return define(old.name, step.ndim, select(all_of(is_picked), new[index[::-1]], old.here))


def _with_replaced(key: Any, old: Traced, new: Traced) -> Traced:
    def replace(old: Traced, new: Traced) -> Traced:
        view = _indexed(old, key)
        links = [((1 if owner == OWN else owner, a), other) for (owner, a), other in view.links]
        inputs = [old, new, *view.inputs[1:]]
        return Traced(
            _replaced, view.params, inputs, old.shape, old.dtype, [*same_axes(old.ndim), *links]
        )

    return arrays.on_reals(replace, [old, new])


def _is_scalar(key: Any) -> bool:
    return not isinstance(key, Traced | list | bool) and not np.ndim(key)


def index(x: Any, key: Any) -> Traced:
    value = lift(x)
    result = _moved(_indexed, value, key)
    if not result.ndim and key is not ... and not (type(key) is tuple and ... in key):
        return result  # An element is a scalar of its own.
    view = View(operator.itemgetter(key), functools.partial(_with_replaced, key))
    return aliases.as_array(aliases.shared(result, x, value, view))


def is_taken_by(view: Any, x: Traced, key: Any) -> bool:
    """Whether `view` is `x[key]`, and was taken with this very key."""
    alias = view.alias if isinstance(view, Traced) else None
    put = alias.view.put if alias and alias.parent is x else None
    return isinstance(put, functools.partial) and put.args[0] is key


def _extent(key: slice, axis: int, length: int) -> int | Follows | None:
    """Of a slice whose ends are each a few elements from an end of the axis, as a pad's are."""
    start, stop, step = key.indices(length)
    ends = [0 if end is None else operator.index(end) for end in (key.start, key.stop)]
    if abs(step) != 1 or max(map(abs, ends)) > _COMPILED_OFFSET:
        return None
    starts_late = step < 0 if key.start is None else ends[0] < 0
    stops_late = step > 0 if key.stop is None else ends[1] < 0
    count = abs(stop - start)
    if starts_late == stops_late:
        return count
    return Follows(((0, axis),), count - length) if stops_late == (step > 0) else None


def _indexed(x: Traced, key: Any) -> Traced:
    keys = list(key) if isinstance(key, tuple) else [key]
    if not all(type(k) in _BASIC_KEYS or _is_scalar(k) for k in keys):
        raise unsupported("indexing by an array or a mask")
    missing = x.ndim - sum(k is not None and k is not ... for k in keys)
    if missing < 0 or keys.count(...) > 1:
        raise IndexError(f"{key} does not index a traced array of shape {x.shape}")
    gap = keys.index(...) if ... in keys else len(keys)
    keys[gap : gap + 1] = [slice(None)] * missing
    shape: list[int] = []
    links: list[Link] = []
    picks: list[tuple[int | None, int, int | None]] = []
    offsets = []
    for k in keys:
        if k is None:
            links.append(((OWN, len(shape)), 1))
            shape.append(1)
            continue
        axis, length = len(picks), x.shape[len(picks)]
        if not isinstance(k, slice) and not -length <= operator.index(k) < length:
            raise IndexError(f"index {k} is out of bounds for axis {axis} with size {length}")
        chosen = range(length)[k if isinstance(k, slice) else operator.index(k)]
        is_whole = (
            isinstance(k, slice) and k.start is None and k.stop is None and k.step in (None, 1, -1)
        )
        is_channel = length <= CHANNELS and not (is_whole and k.step != -1)
        links += [((0, axis), length)] * is_channel
        start = chosen.start if isinstance(chosen, range) else chosen
        if isinstance(chosen, range) and not chosen:
            raise ValueError(
                f"{k} of an axis of length {length} is empty, and traced arrays cannot be"
            )
        given = k.start if isinstance(k, slice) else k
        from_end = not is_channel and ((given or 0) < 0 or (given is None and (k.step or 1) < 0))
        compiled: int | None = start - length if from_end else start
        if abs(compiled or 0) > _COMPILED_OFFSET:
            offsets.append(leaf(float(start), (), FLOAT64))
            compiled = None
        if isinstance(chosen, range):
            own = (OWN, len(shape))
            extent = (
                (0, axis) if is_whole else len(chosen) if is_channel else _extent(k, axis, length)
            )
            links += [(own, extent)] if extent else []
            picks.append((compiled, chosen.step if abs(chosen.step) < 2**31 else 1, len(shape)))
            shape.append(len(chosen))
        else:
            picks.append((compiled, 0, None))
    return Traced(_strided, tuple(picks), [x, *offsets], shape, x.dtype, links)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Traced:
    value = lift(x)
    rank = value.ndim
    order = tuple(reversed(range(rank))) if axes is None else normalize_axis_tuple(axes, rank)
    if len(order) != rank:
        raise ValueError(f"{axes} is not a permutation of {rank} axes")
    result = _moved(_transposed, value, order)
    result.is_row_major = False
    view = View(
        lambda parent: parent.transpose(order),
        lambda old, new: _moved(_transposed, new, [order.index(axis) for axis in range(rank)]),
    )
    return aliases.shared(result, x, value, view)


def _transposed(x: Traced, order: Sequence[int]) -> Traced:
    picks = tuple((0, 1, order.index(axis)) for axis in range(x.ndim))
    links: list[Link] = [((OWN, new), (0, old)) for new, old in enumerate(order)]
    return Traced(_strided, picks, [x], [x.shape[axis] for axis in order], x.dtype, links)


def _reshaped(lowering: Lowering, step: Step, f: Func) -> Func:
    """Each group of axes is flattened, and cut up again into the source's."""
    old, new = lowering.extents(step.inputs[0])[::-1], lowering.extents(lowering.at)[::-1]
    index: list[Expr] = []
    for sources, targets in step.params:
        position = ZERO
        for axis in targets:
            position = position * new[axis] + var(step.ndim - 1 - axis)
        part = []
        for axis in reversed(sources[1:]):
            part.append(position % old[axis])
            position //= old[axis]
        if len(sources) > 1 or len(targets) > 1:
            position = clamp(position, 0, old[sources[0]] - 1) if sources else position
        index += [*[position] * bool(sources), *reversed(part)]
    return define(f.name, step.ndim, f[index[::-1]])


def _shaped_back(old: Traced, new: Traced) -> Traced:
    return _moved(_in_shape, new, old.shape)


def reshape(x: Any, shape: Any) -> Traced:
    value = lift(x)
    shape = np.broadcast_to(False, value.shape).reshape(shape).shape
    take = operator.methodcaller("reshape", shape)
    is_surely_a_view = [n for n in shape if n > 1] == [n for n in value.shape if n > 1]
    view = View(take, _shaped_back) if is_surely_a_view else aliases.may_share(take, _shaped_back)
    return aliases.shared(_moved(_in_shape, value, shape), x, value, view)


def ravel(a: Any) -> Traced:
    """Unlike `reshape`, it copies whatever is not contiguous."""
    value = lift(a)
    result = _moved(_in_shape, value, (value.size,))
    return aliases.shared(result, a, value, aliases.may_share(np.ravel, _shaped_back))


def _in_shape(x: Traced, shape: tuple[int, ...]) -> Traced:
    groups, links = [], list[Link]()
    i = j = 0
    while i < x.ndim or j < len(shape):
        sources, targets = [i] * (i < x.ndim), [j] * (j < len(shape))
        if sources and targets and x.shape[i] != shape[j] and 1 in (x.shape[i], shape[j]):
            sources, targets = (sources, []) if x.shape[i] == 1 else ([], targets)
        while (a := math.prod(x.shape[s] for s in sources)) != (
            b := math.prod(shape[t] for t in targets)
        ):
            (sources if a < b else targets).append((sources if a < b else targets)[-1] + 1)
        if len(sources) == len(targets) == 1:
            links.append(((OWN, j), (0, i)))
        else:
            links += [((OWN, t), shape[t]) for t in targets if shape[t] <= CHANNELS]
            links += [((0, s), x.shape[s]) for s in sources if x.shape[s] <= CHANNELS]
        groups.append((tuple(sources), tuple(targets)))
        i, j = i + len(sources), j + len(targets)
    return Traced(_reshaped, tuple(groups), [x], shape, x.dtype, links)


def broadcast_to(x: Any, shape: Any) -> Traced:
    value = lift(x)
    if isinstance(x, Traced) and not aliases.is_array(x):  # The result is read-only all the same.
        x = value = aliases.as_array(copy(value))
    shape = np.broadcast_to(np.broadcast_to(False, value.shape), shape).shape
    result = _moved(_stretched, value, shape)
    result.is_row_major = False
    return aliases.shared(result, x, value, View(lambda a: np.broadcast_to(a, shape), None))


def _stretched(x: Traced, shape: tuple[int, ...]) -> Traced:
    lead = len(shape) - x.ndim
    kept = [axis for axis in range(x.ndim) if x.shape[axis] == shape[lead + axis]]
    picks = tuple((0, 1, lead + axis if axis in kept else None) for axis in range(x.ndim))
    return Traced(_strided, picks, [x], shape, x.dtype, [((OWN, lead + a), (0, a)) for a in kept])


def _joined(lowering: Lowering, step: Step, *parts: Func) -> Func:
    d = step.ndim - 1 - step.params
    pieces, start = [], ZERO
    for f, source in zip(parts, step.inputs, strict=True):
        length = lowering.extents(source)[d]
        place = [clamp(var(d) - start, 0, length - 1) if i == d else var(i) for i in range(f.rank)]
        start += length
        pieces.append((var(d) < start, f[place]))
    value = pieces[-1][1]
    for is_inside, piece in reversed(pieces[:-1]):
        value = select(is_inside, piece, value)
    return define("concatenate", step.ndim, value)


def concatenate(items: Sequence[Any], axis: int = 0, is_short: bool = False) -> Traced:
    parts = [lift(item) for item in items]
    dtype = np.result_type(*(part.dtype for part in parts))
    parts = [arrays.astype(part, dtype) for part in parts]
    return arrays.on_reals(lambda *reals: _concatenated(reals, axis, is_short), parts)


def _concatenated(parts: Sequence[Traced], axis: int, is_short: bool) -> Traced:
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(*p.shape[:axis], p.ndim, *p.shape[axis + 1 :]) for p in parts}) > 1:
        raise ValueError(f"cannot join arrays of shapes {[part.shape for part in parts]}")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    links: list[Link] = [
        ((OWN, a), (i, a)) for i in range(len(parts)) for a in range(len(shape)) if a != axis
    ]
    if is_short or shape[axis] <= CHANNELS:
        links += [
            ((OWN, axis), shape[axis]),
            *(((i, axis), p.shape[axis]) for i, p in enumerate(parts)),
        ]
    else:
        links.append(((OWN, axis), Follows(tuple((i, axis) for i in range(len(parts))))))
    return Traced(_joined, axis, parts, shape, parts[0].dtype, links)


def expand_dims(x: Any, axis: Any) -> Traced:
    x = x if isinstance(x, Traced) else lift(x)
    count = x.ndim + (1 if type(axis) is int else np.size(axis))
    new = normalize_axis_tuple(axis, count)
    return index(x, tuple(None if a in new else slice(None) for a in range(count)))


def stack(items: Sequence[Any], axis: int = 0) -> Traced:
    return concatenate([expand_dims(item, axis) for item in items], axis, is_short=True)
