"""How an operator's arrays map onto its Halide dimensions, and what shape its results have."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.exceptions import AxisError

from .. import declare
from ..frontend.generators import Port
from ..tracing.templates import Layout, Template
from ..tracing.values import CHANNELS, OWN, Axis, Link
from .axes import CHANNELS_FIRST, LONGEST_TABLE, Shape, images_among


def plain_layout(rank: int, batched: bool = False) -> Layout:
    return Layout(tuple(reversed(range(batched, rank + batched))), 0 if batched else None)


def _from_the_end(channel_axis: int | None, images: Iterable[Shape]) -> int | None:
    """With a batch `(N, C, H, W)`, channel_axis=1 also stands for a shared image `(C, H, W)`."""
    is_batched = any(len(shape) == 4 for shape in images)
    is_valid = channel_axis is not None and is_batched <= channel_axis < 3 + is_batched
    return channel_axis - 3 - is_batched if is_valid else channel_axis  # type: ignore[operator]


def image_layout(name: str, shape: Shape, channel_axis: int | None) -> Layout:
    """Where `[x, y, c]` and the batch are in an image."""
    if not 2 <= len(shape) <= 4:
        raise ValueError(
            f"'{name}' must be an image of shape (H, W), (H, W, C) or (N, H, W, C), not {shape}"
        )
    if len(shape) == 2:
        return Layout((1, 0, None))
    if channel_axis is None and shape[-1] > CHANNELS:
        raise ValueError(
            f"'{name}' has shape {shape}, whose last axis is too long to be taken for channels. "
            "Say where they are with channel_axis, as in channel_axis=0 for (C, H, W). "
            "A batch of grey images has the shape (N, H, W, 1)."
        )
    channel = -1 if channel_axis is None else channel_axis
    if not -len(shape) <= channel < len(shape) or (len(shape) == 4 and channel % 4 == 0):
        raise AxisError(f"channel_axis={channel} is no channel axis of '{name}', of shape {shape}")
    channel %= len(shape)
    y, x = (axis for axis in range(len(shape) - 3, len(shape)) if axis != channel)
    return Layout((x, y, channel), 0 if len(shape) == 4 else None)


@dataclass
class Geometry:
    """The layouts of a call's inputs and outputs, and what is known about their axes."""

    names: list[str] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    inputs: list[Layout] = field(default_factory=list)
    outputs: list[Layout] = field(default_factory=list)
    results: list[Shape] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    batch: Axis | None = None

    def extent(self, i: int, d: int) -> int:
        axis = self.inputs[i].axes[d]
        return 1 if axis is None else self.shapes[i][axis]

    def link(self, i: int, d: int, other: Axis | int | str | None) -> None:
        if (axis := self.inputs[i].axes[d]) is not None:
            self.links.append(((i, axis), 1 if other is None else other))

    def axis(self, i: int, d: int) -> Axis | None:
        axis = self.inputs[i].axes[d]
        return None if axis is None else (i, axis)

    def add_input(self, name: str, shape: Shape, layout: Layout) -> int:
        i = len(self.inputs)
        self.names.append(name)
        self.shapes.append(shape)
        self.inputs.append(layout)
        if layout.batch is not None:
            self.batch = self.batch or (i, 0)
            if shape[0] != self.shapes[self.batch[0]][0]:
                raise self.mismatch(i, self.batch[0], "batch size")
            self.links += [((i, 0), self.batch), ((i, 0), "batch")]
        return i

    def mismatch(self, i: int, j: int, what: str) -> ValueError:
        return ValueError(
            f"'{self.names[i]}' has shape {self.shapes[i]}, but needs the {what} of "
            f"'{self.names[j]}', which has shape {self.shapes[j]}"
        )

    def add_output(
        self,
        axes: Sequence[int | None],
        extents: Sequence[int],
        ties: Sequence[Axis | int | str | None],
    ) -> None:
        """`axes` leave out the batch, which leads if there is one."""
        start, lead = sum(map(len, self.results)), self.batch is not None
        layout = Layout(tuple(None if a is None else a + lead for a in axes), 0 if lead else None)
        shape = [0] * layout.ndim
        if self.batch:
            shape[0] = self.shapes[self.batch[0]][0]
            self.links.append(((OWN, start), self.batch))
        for axis, extent, tie in zip(layout.axes, extents, ties, strict=True):
            if axis is not None:
                shape[axis] = extent
                self.links.append(((OWN, start + axis), 1 if tie is None else tie))
        self.outputs.append(layout)
        self.results.append(tuple(shape))

    def image_axes(self, i: int, channels: int, channel_axis: int | None) -> Sequence[int | None]:
        """The axes of a result that is laid out like input `i`."""
        axes, batch = self.inputs[i]
        if axes[2] is None and channels > 1:
            return {CHANNELS_FIRST: (2, 1, 0), -2: (2, 0, 1)}.get(channel_axis or -1, (1, 0, 2))
        return [None if axis is None else axis - (batch is not None) for axis in axes]


def _channel_fact(count: int) -> int | str:
    return count if count <= CHANNELS else "small"


def declared_geometry(
    declared: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    outputs: Sequence[Port],
    channel_axis: int | None,
    resize: Callable[[int, int, int], Sequence[int]] | None,
) -> Geometry:
    """For a generator whose inputs are declared as images, planes and arrays."""
    g, first = Geometry(), None
    images = (s for name, s in shapes.items() if isinstance(declared.get(name), declare.Image))
    channel_axis = _from_the_end(channel_axis, images)
    for name, shape in shapes.items():
        kind = declared.get(name)
        if isinstance(kind, declare.Image):
            i = g.add_input(name, shape, image_layout(name, shape, channel_axis))
            first = i if first is None else first
            allowed = kind.channel_counts or (g.extent(first, 2),)
            if g.extent(i, 2) not in allowed:
                counts = " or ".join(map(str, allowed))
                raise ValueError(
                    f"'{name}' must have {counts} channel(s), but its shape {shape} has "
                    f"{g.extent(i, 2)}"
                )
            g.link(i, 2, _channel_fact(g.extent(i, 2)))
            if not kind.channel_counts:
                g.link(i, 2, g.axis(first, 2))
        elif isinstance(kind, declare.Plane):
            if len(shape) != 2 and (len(shape) != 3 or g.batch is None):
                raise ValueError(
                    f"'{name}' must have shape (H, W), or (N, H, W) with a batch, not {shape}"
                )
            i = g.add_input(name, shape, plain_layout(2, len(shape) == 3))
        else:
            _add_array(g, name, shape, kind.shape if isinstance(kind, declare.Array) else ())
            continue
        for d in (0, 1):
            g.link(i, d, "image")
            if first is not None and not getattr(kind, "any_size", False):
                if g.extent(i, d) != g.extent(first, d):
                    raise g.mismatch(i, first, "height and width")
                g.link(i, d, g.axis(first, d))
    assert first is not None
    extents = [g.extent(first, d) for d in range(3)]
    ties: list[Axis | int | str | None] = [g.axis(first, d) for d in range(3)]
    if resize:
        extents = list(resize(*extents))
        ties = ["image", "image", _channel_fact(extents[2])]
    for port in outputs:
        axes = (
            g.image_axes(first, extents[2], channel_axis)
            if port.rank == 3
            else plain_layout(port.rank or 0).axes
        )
        for _ in port.types:
            g.add_output(axes, extents[: len(axes)], ties[: len(axes)])
    return g


def _add_array(g: Geometry, name: str, shape: Shape, wanted: Sequence[int | None]) -> None:
    batched = g.batch is not None and len(wanted) > 0 and len(shape) == len(wanted) + 1
    if len(shape) - batched != len(wanted) or any(
        n not in (None, m) for n, m in zip(wanted, shape[batched:], strict=True)
    ):
        text = ", ".join("any" if n is None else str(n) for n in wanted)
        expected = f"have shape ({text})" if wanted else "be a number"
        raise ValueError(f"'{name}' must {expected}, not shape {shape}")
    i = g.add_input(name, shape, plain_layout(len(wanted), batched))
    for d, n in enumerate(reversed(wanted)):
        g.link(i, d, n or "small")


def _roles(extents: Sequence[int], is_main: bool) -> list[int | str]:
    """Guess what each dimension of an undeclared buffer is for. Only speed depends on it."""
    channel = next((d for d in (2, 0) if len(extents) > 2 and extents[d] <= CHANNELS), None)
    spatial = [d for d in range(len(extents)) if d != channel][:2] if is_main else []
    return [
        n if d == channel else "image" if d in spatial or n > LONGEST_TABLE else "small"
        for d, n in enumerate(extents)
    ]


def plain_geometry(
    template: Template,
    ports: Sequence[Port],
    shapes: Sequence[Shape],
    outputs: Sequence[Port],
    channel_axis: int | None,
    stated_images: Collection[str] | None,
    wanted: Sequence[Shape] | None,
) -> Geometry:
    """For any other pipeline."""
    g, fixed = Geometry(), template.fixed_extents
    volumes = (shape for port, shape in zip(ports, shapes, strict=True) if port.rank == 3)
    channel_axis = _from_the_end(channel_axis, volumes)
    images = images_among(template, ports, shapes, channel_axis, stated_images)
    for i, ((name, _, rank), shape) in enumerate(zip(ports, shapes, strict=True)):
        if i in images:
            g.add_input(name, shape, image_layout(name, shape, channel_axis))
        elif len(shape) == (rank or 0) or (g.batch and rank and len(shape) == rank + 1):
            g.add_input(name, shape, plain_layout(rank or 0, len(shape) > (rank or 0)))
        else:
            raise ValueError(
                f"'{name}' must {f'have {rank} axes' if rank else 'be a number'}, not shape {shape}"
            )
    ranks = [port.rank or 0 for port in ports]
    named = stated_images or [ports[i].name for i in images]
    arrays = {
        i for i, port in enumerate(ports) if named and port.rank == 3 and port.name not in named
    }
    order = sorted(range(len(ports)), key=arrays.__contains__)
    main = next((i for i in order if ranks[i] >= min(max(ranks), 2)), 0)
    sides = [g.extent(main, d) for d in range(min(ranks[main], 2))] if ports else []
    for i, rank in enumerate(ranks):
        extents = [g.extent(i, d) for d in range(rank)]
        is_alike = extents[: len(sides)] == sides
        for d, role in enumerate(_roles(extents, is_alike)):
            if fixed[i].get(d, extents[d]) != extents[d]:
                raise ValueError(
                    f"'{g.names[i]}' must have extent {fixed[i][d]} in its dimension {d}, not "
                    f"shape {g.shapes[i]}"
                )
            g.link(i, d, fixed[i].get(d, role))
            if is_alike and d < len(sides):
                g.link(i, d, g.axis(main, d))
    for j, port in enumerate(outputs):
        like = next((i for i in order if ranks[i] == (port.rank or 0) > 0), None)
        result, own = wanted[j] if wanted else None, fixed[len(ports) + j]
        for _ in port.types:
            _add_plain_output(g, port, own, channel_axis, result, like, main)
    return g


def _add_plain_output(
    g: Geometry,
    port: Port,
    fixed: Mapping[int, int],
    channel_axis: int | None,
    shape: Shape | None,
    like: int | None,
    main: int,
) -> None:
    """Without a `shape`, the output has that of the input `like`."""
    rank = port.rank or 0
    layout = plain_layout(rank)
    if shape is not None:
        shape = shape[1:] if g.batch and len(shape) > rank else shape
        is_image = rank == 3 and channel_axis is not None
        if len(shape) not in (rank, rank - is_image) or min(shape, default=1) < 1:
            raise ValueError(
                f"`shape` must give '{port.name}' {rank} positive extents, not {shape}"
            )
        if rank == 3 and channel_axis is not None:
            layout = image_layout(port.name, shape, channel_axis)
        extents = [1 if axis is None else shape[axis] for axis in layout.axes]
    elif like is None and len(fixed) < rank:
        raise ValueError(
            f"no input has {rank} dimensions, as '{port.name}' does, so pass its `shape`"
        )
    else:
        extents = [fixed.get(d) or g.extent(like or 0, d) for d in range(rank)]
        if rank == 3 and like is not None and channel_axis is not None:
            layout = Layout(tuple(g.image_axes(like, extents[2], channel_axis)))
    longest = max((max(s, default=1) for s in g.shapes), default=1)
    source = main if like is None else like
    ties: list[Axis | int | str | None] = list(
        _roles(extents, 8 * max(extents, default=1) > longest)
    )
    for d, n in enumerate(extents):
        is_same = g.inputs and d < len(g.inputs[source].axes) and n == g.extent(source, d)
        if d in fixed or (is_same and not isinstance(ties[d], int)):
            ties[d] = fixed.get(d) or g.axis(source, d)
    g.add_output(layout.axes, extents, ties)
