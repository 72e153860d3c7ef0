"""Which of a plain pipeline's 3-D inputs are images, when the user has not said.

Halide declares a photograph and a filter bank alike, but `channel_axis` may move the axes of the
photograph alone. The evidence is how the pipeline indexes each input, and the arrays' shapes. Where
that leaves two readings, the call raises.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from ..frontend.generators import Port
from ..ir.expr import MAX_RANK, VARS, VARYING, Expr
from ..ir.func import Func, Kind
from ..ir.types import Op
from ..ir.walk import funcs, postorder, reads_of
from ..tracing.templates import Template
from ..tracing.values import CHANNELS

LONGEST_TABLE = 64  # the longest side of a kernel or a table, as opposed to an image
CHANNELS_FIRST = -3

Shape = tuple[int, ...]


class Access(IntEnum):
    """How a pipeline indexes an input, from the least like an image to the most."""

    TABLE = auto()  # lut[r, g, b], at indices that come from data
    INTERLEAVED = auto()  # image[c, x, y], where the output is indexed [x, y] or [x, y, c]
    OTHER = auto()  # kernel[r.x, r.y, c] or bank[1, 2, c]
    GRID = auto()  # grid[x / 8, y / 8, z], where z comes from data
    SAMPLED = auto()  # texture[u, v, c], where u or v comes from data
    PIXELS = auto()  # image[x + 1, y, c], or image[r.x, r.y, c] in a sum over the whole of it


_FROM_DATA = VARS + 1  # a bit beside those of the variables


class _Indices:
    """The mask of the variables in an index. A read of data counts as `_FROM_DATA` alone."""

    def __init__(self) -> None:
        self.masks: dict[Expr, int] = {}

    def __call__(self, index: Expr) -> int:
        for e in postorder([index], self._parts):
            if e not in self.masks:
                self.masks[e] = self._mask(e)
        return self.masks[index]

    def _parts(self, e: Expr) -> Sequence[Expr]:
        if e in self.masks:
            return ()
        return (
            (*e.args, e.func.values[0]) if e.op is Op.READ and e.func.kind is Kind.MAP else e.args
        )

    def _mask(self, e: Expr) -> int:
        if not e.mask & VARYING or e.op in (Op.VAR, Op.RVAR):
            return e.mask & VARS
        mask, operands = 0, list(e.args)
        if e.op is Op.READ and e.func.kind is Kind.MAP:
            body = self.masks[e.func.values[0]]
            mask, operands = body & _FROM_DATA, [a for d, a in enumerate(e.args) if body >> d & 1]
        elif e.op in (Op.READ, Op.SELF):
            return _FROM_DATA
        for operand in operands:
            mask |= self.masks[operand]
        return mask


def _origins(outputs: Sequence[Func]) -> dict[Func, list[set[Hashable]]]:
    """What moves each dimension of each Func: "data", a "sweep", or a dimension of an output.

    A sweep is an RDom variable whose extent is not constant, and that is neither an offset, as in
    `x + r.x`, nor a channel.
    """
    origins = {f: [set[Hashable]() for _ in range(f.rank)] for f in funcs(outputs)}
    for f in outputs:
        for d, found in enumerate(origins[f]):
            found.add(d)
    variables_of = _Indices()
    for f in reversed(origins):
        indices = [(r.func, d, variables_of(i)) for r in reads_of(f) for d, i in enumerate(r.args)]
        sweeps = 0
        for d, (low, high) in enumerate(f.domain):
            sweeps |= (low.op is not Op.CONST or high.op is not Op.CONST) << MAX_RANK + d
        for _, d, mask in indices:
            if d > 1 or (mask & VARS).bit_count() > 1:
                sweeps &= ~mask
        for producer, d, mask in indices:
            found = origins[producer][d]
            found.update(*(own for k, own in enumerate(origins[f]) if mask >> k & 1))
            found.update(["data"] if mask & _FROM_DATA else [], ["sweep"] if mask & sweeps else [])
    return origins


@lru_cache(maxsize=32)
def accesses(template: Template) -> list[Access]:
    origins = _origins([output.func for output in template.program.outputs])
    return [_access(*origins.get(f, ())) for f in template.inputs]


def _access(*dimensions: set[Hashable]) -> Access:
    x, y, c, *_ = (*dimensions, *[set[Hashable]()] * 3)
    position = {0, 1, "sweep"}
    if x & position and y & position:
        return Access.GRID if "data" in c else Access.PIXELS
    if x & {*position, "data"} and y & {*position, "data"}:
        return Access.TABLE if "data" in c else Access.SAMPLED
    return Access.INTERLEAVED if 0 in y and 1 in c else Access.OTHER


class _Reading(NamedTuple):
    """An array's extents in Halide's first three dimensions, under one order of its axes."""

    width: int
    height: int
    channels: int

    @classmethod
    def of(cls, shape: Shape, channel_axis: int) -> "_Reading":
        if len(shape) == 2:
            return cls(shape[1], shape[0], 1)
        sides = list(shape[-3:])
        channels = sides.pop(channel_axis)
        return cls(sides[1], sides[0], channels)

    @property
    def is_large(self) -> bool:
        return min(self.width, self.height) > LONGEST_TABLE >= self.channels

    @property
    def has_long_sides(self) -> bool:
        """Whether neither its width nor its height could be a count of channels."""
        return min(self.width, self.height) > CHANNELS

    def likeness(self, main: "_Reading") -> int:
        """How much its third dimension looks like channels, in a call whose image is `main`."""
        return 2 if self.channels == main.channels else int(self.channels <= CHANNELS)


class _Input(NamedTuple):
    access: Access
    moved: _Reading  # as an image
    plain: _Reading  # with its axes reversed
    fixed: Mapping[int, int]  # the extents that the pipeline declares

    @property
    def prominence(self) -> tuple:
        moved = self.moved
        is_shaped_so = moved.channels <= CHANNELS or moved.is_large
        return min(self.access, Access.SAMPLED), is_shaped_so, moved.width * moved.height

    def is_image_alone(self) -> bool | None:
        """For the input that is most like an image. None if it may be either."""
        if self.access is Access.TABLE:
            return None if self.moved.channels <= CHANNELS and self.moved.has_long_sides else False
        return self.access >= Access.GRID or self.moved.channels <= CHANNELS or None

    def is_image_beside(self, other: "_Input") -> bool | None:
        """None if it may be either."""
        (access, moved, plain, fixed), main = self, other.moved
        fits = [all(r[d] == n for d, n in fixed.items() if d < 3) for r in (moved, plain)]
        if fits[0] != fits[1]:
            return fits[0]
        if access is Access.TABLE:
            return self.is_image_alone()
        if moved[:2] == main[:2]:
            return access >= Access.GRID or moved.likeness(main) > 0 or None
        if moved.is_large:
            return True
        suits_better = moved.has_long_sides and moved.likeness(main) > plain.likeness(main)
        if access >= Access.SAMPLED and suits_better:
            return True
        if access in (Access.GRID, Access.PIXELS) or moved.likeness(main):
            return None
        is_square_only_if_moved = moved.width == moved.height and plain.width != plain.height
        return None if is_square_only_if_moved or min(moved[:2]) > moved.channels else False


def _verdicts(
    template: Template, ports: Sequence[Port], shapes: Sequence[Shape], channel_axis: int
) -> dict[int, bool | None]:
    """Whether each 3-D input is an image, judged beside the input that is most like one."""
    inputs = {}
    for i, (port, shape) in enumerate(zip(ports, shapes, strict=True)):
        if port.rank in (2, 3) and len(shape) >= 2:
            own = shape if port.rank == 3 else shape[-2:]
            moved, plain = _Reading.of(own, channel_axis), _Reading.of(own, CHANNELS_FIRST)
            inputs[i] = _Input(accesses(template)[i], moved, plain, template.fixed_extents[i])
    main = max(inputs.values(), key=lambda x: x.prominence)
    verdicts: dict[int, bool | None] = {}
    for i, x in inputs.items():
        if ports[i].rank == 3:
            is_grey = len(shapes[i]) == 2
            verdicts[i] = is_grey or (x.is_image_alone() if x is main else x.is_image_beside(main))
    return verdicts


def _looks_channels_last(shape: Shape) -> bool:
    return len(shape) >= 3 and shape[-1] <= CHANNELS < min(shape[-3:-1])


def images_among(
    template: Template,
    ports: Sequence[Port],
    shapes: Sequence[Shape],
    channel_axis: int | None,
    stated: Collection[str] | None,
) -> set[int]:
    """The positions of the inputs that follow `channel_axis`, which counts from the last axis."""
    if channel_axis != CHANNELS_FIRST:
        _refuse_channels_last(template, ports, shapes, channel_axis, stated)
    candidates = {i for i, port in enumerate(ports) if port.rank == 3}
    if channel_axis is None:
        return set()
    if stated is not None:
        return {i for i in candidates if ports[i].name in stated}
    # Channels first, both readings are one. A bad axis or shape is left to `image_layout` to name.
    fewest_axes = min((len(shapes[i]) for i in candidates), default=0)
    if channel_axis not in (-1, -2) or fewest_axes < 2:
        return candidates
    verdicts = _verdicts(template, ports, shapes, channel_axis)
    images = [ports[i].name for i, verdict in verdicts.items() if verdict]
    for i, verdict in verdicts.items():
        if verdict is None:
            raise ValueError(
                f"'{ports[i].name}' has shape {shapes[i]}, and may be an image, whose channels are "
                "at channel_axis, or a parameter array, whose axes are its dimensions reversed. "
                f"Tell phg.operator which: images={[*images, ports[i].name]} or images={images}. "
                "In pyhalgrad_add_module the keyword is IMAGES."
            )
    return {i for i, verdict in verdicts.items() if verdict}


def _refuse_channels_last(
    template: Template,
    ports: Sequence[Port],
    shapes: Sequence[Shape],
    channel_axis: int | None,
    stated: Collection[str] | None,
) -> None:
    """Raises for an image that looks channels-last, and whose axes are about to be reversed."""
    for i, ((name, _, rank), shape) in enumerate(zip(ports, shapes, strict=True)):
        is_reversed = rank == len(shape) == 4 or (rank == 3 and channel_axis is None)
        if not is_reversed or not _looks_channels_last(shape) or 0 in template.fixed_extents[i]:
            continue
        access = accesses(template)[i]
        if stated is not None:
            is_image = name in stated
        elif rank == 3 and access in (Access.OTHER, Access.GRID):
            is_image = bool(_verdicts(template, ports, shapes, -1)[i])
        else:
            is_image = access >= Access.SAMPLED
        if is_image:
            remedy = (
                "Pass channel_axis=-1 for (H, W, C)."
                if rank == 3
                else "channel_axis moves the axes of 3-D inputs only, so transpose this one."
            )
            raise ValueError(
                f"'{name}' has shape {shape}, which looks channels-last, but with its axes "
                f"reversed it has a width of {shape[-1]}. {remedy} If the reversed order is meant, "
                "as in (C, H, W) for f[x, y, c], pass channel_axis=0."
            )
