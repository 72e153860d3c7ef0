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
from ..ir.simplify import cast, clamp, eq, select
from ..ir.types import I32
from . import arrays
from .lowering import Lowering, Step
from .values import CHANNELS, FLOAT64, OWN, Link, Traced, leaf, lift, unsupported

_COMPILED_OFFSET = 16  # A larger offset probably follows the image's size, so it is passed in.
_BASIC_KEYS = {int, slice, type(None), type(...)}


def _moves_elements(view: Callable[..., Traced]) -> Callable[..., Traced]:
    """A view of an integer image that is being differentiated keeps the real image behind it."""

    @functools.wraps(view)
    def wrapped(x: Any, *args: Any, **options: Any) -> Traced:
        x = lift(x)
        real = arrays.real_behind(x)
        if real is None:
            return view(x, *args, **options)
        return arrays.as_integer(view(real, *args, **options), x.dtype, arrays.WHITE[x.dtype])

    return wrapped


def _strided(lowering: Lowering, step: Step, f: Func, *offsets: Func) -> Func:
    """Each axis of the source is `start + stride * axis`, where a start of None is passed in."""
    given = iter(offsets)
    index = []
    for start, stride, axis in step.params:
        first = cast(I32, next(given).here) if start is None else ZERO + start
        index.append(first if axis is None else first + stride * var(step.ndim - 1 - axis))
    return define(f.name, step.ndim, f[index[::-1]])


def _is_scalar(key: Any) -> bool:
    return not isinstance(key, Traced | list | bool) and not np.ndim(key)


@_moves_elements
def index(x: Traced, key: Any) -> Traced:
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
        from_end = (given or 0) < 0 or (given is None and (k.step or 1) < 0)
        is_passed = not is_channel and (from_end or start > _COMPILED_OFFSET)
        offsets += [leaf(float(start), (), FLOAT64)] if is_passed else []
        compiled = None if is_passed else start
        if isinstance(chosen, range):
            own = (OWN, len(shape))
            links += [(own, (0, axis))] if is_whole else [(own, len(chosen))] * is_channel
            picks.append((compiled, chosen.step, len(shape)))
            shape.append(len(chosen))
        else:
            picks.append((compiled, 0, None))
    return Traced(_strided, tuple(picks), [x, *offsets], shape, x.dtype, links)


@_moves_elements
def transpose(x: Traced, axes: Sequence[int] | None = None) -> Traced:
    order = tuple(reversed(range(x.ndim))) if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"{axes} is not a permutation of {x.ndim} axes")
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


@_moves_elements
def reshape(x: Traced, shape: Any) -> Traced:
    shape = np.broadcast_to(False, x.shape).reshape(shape).shape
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


@_moves_elements
def broadcast_to(x: Traced, shape: Any) -> Traced:
    shape = np.broadcast_to(np.broadcast_to(False, x.shape), shape).shape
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
        pieces.append((eq(var(d), start - 1) if length.equals(1) else var(d) < start, f[place]))
    value = pieces[-1][1]
    for is_inside, piece in reversed(pieces[:-1]):
        value = select(is_inside, piece, value)
    return define("concatenate", step.ndim, value)


def concatenate(items: Sequence[Any], axis: int = 0, is_short: bool = False) -> Traced:
    parts = [lift(item) for item in items]
    dtype = np.result_type(*(part.dtype for part in parts))
    reals = [arrays.real_behind(part) for part in parts]
    if all(real is not None and p.dtype == dtype for real, p in zip(reals, parts, strict=True)):
        return arrays.as_integer(concatenate(reals, axis, is_short), dtype, arrays.WHITE[dtype])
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
    return Traced(
        _joined, axis, [arrays.astype(part, dtype) for part in parts], shape, dtype, links
    )


def expand_dims(x: Any, axis: Any) -> Traced:
    x = lift(x)
    count = x.ndim + (1 if type(axis) is int else np.size(axis))
    new = normalize_axis_tuple(axis, count)
    return index(x, tuple(None if a in new else slice(None) for a in range(count)))


def stack(items: Sequence[Any], axis: int = 0) -> Traced:
    return concatenate([expand_dims(item, axis) for item in items], axis, is_short=True)
