"""Loops become a call of code that has no names and no sizes, so that equal code compiles once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.boundaries import as_function, is_monotone
from ..ir.expr import MEMORY, ONE, VARYING, ZERO, Expr, node, var
from ..ir.func import Box, Func, InRegisters, Operand, Range, array, extent
from ..ir.indexing import is_plain
from ..ir.simplify import from_form, rebuild
from ..ir.types import F32, I32, Op, Type
from ..ir.walk import postorder
from ..passes.packs import needless_clamp
from .plan import Buffer, Code, Input, Level, Nest, Piece, Update


class Location(NamedTuple):
    """Where one component of a Func is held."""

    holder: Buffer | InRegisters
    order: tuple[int, ...]  # the Func's dimensions, from innermost in storage


_BYTE = Type("u", 8)
Locations = Mapping[tuple[Func, int], Location]


def piece_of(
    label: str,
    nests: Sequence[Nest],
    locations: Locations,
    outputs: Sequence[tuple[Buffer, Box]],
    condition: Expr,
    lanes: int,
) -> Piece:
    anonymous = _Anonymiser(locations)
    nests = tuple(map(anonymous.nest, nests))
    nests = tuple(nest._replace(ahead=tuple(map(anonymous.ahead, nest.ahead))) for nest in nests)
    read, fetched = list(anonymous.inputs), anonymous.fetched
    strides, boxes = list(map(_strides, read)), [(_strides(b), b.box) for b in read]
    inputs = [
        Input(b.type, _constant_extents(b), strides.index(_strides(b)), boxes.index(own))
        for b, own in zip(read, boxes, strict=True)
    ]
    # What is only prefetched is declared as bytes; see codegen/prefetch.py.
    inputs += (Input(_BYTE, (0,) * len(b.box), i, i) for i, b in enumerate(fetched, len(read)))
    code = Code(tuple(p.type for p in anonymous.params), tuple(inputs), nests, lanes)
    return Piece(
        label, code, tuple(anonymous.params), tuple(read), tuple(outputs), condition, tuple(fetched)
    )


def _strides(buffer: Buffer) -> object:
    """Buffers for which this is equal have the same strides."""
    if buffer.level is not Level.TILE:
        return buffer.level is Level.MEMORY, buffer.box, buffer.extents
    is_plane = buffer.row is not None and len(buffer.box) == 2 + bool(buffer.pack)
    return buffer.pack, buffer.row, len(buffer.box), () if is_plane else buffer.box


def _constant_extents(buffer: Buffer) -> tuple[int, ...]:
    """The short dimensions, which fix the strides of the next ones."""
    if buffer.level is Level.ARGUMENT:
        return tuple(
            n.attr if n.op is Op.CONST and low.range[0] >= 0 and high.range[1] < n.attr else 0
            for n, (low, high) in zip(buffer.extents, buffer.box, strict=True)
        )
    if buffer.level is Level.MEMORY:
        return tuple(
            high.attr + 1 if low is ZERO and high.op is Op.CONST and high.attr < 16 else 0
            for low, high in buffer.box
        )
    return (buffer.pack, *[0] * len(buffer.box))[: len(buffer.box)]


def _is_param(e: Expr) -> bool:
    """The driver works out all that it can, so that a size and a stage see the same bits."""
    return not e.mask & (VARYING | MEMORY)


def _uniform_part(e: Expr) -> Expr:
    terms, constant = e.form
    return from_form(({atom: n for atom, n in terms.items() if _is_param(atom)}, constant))


def _needs_clamp(index: Expr) -> bool:
    """Whether Halide might not see that an index stays in the box that was made for it."""
    return not is_plain(index) or (not is_monotone(index) and as_function(index) is not None)


class _Anonymiser:
    """Replaces Funcs by numbered arrays, and uniform values by numbered parameters."""

    def __init__(self, locations: Locations) -> None:
        self.locations = locations
        self.params: list[Expr] = []
        self.shared: dict[Expr, Expr] = {}
        self.inputs: dict[Buffer, int] = {}
        self.fetched: list[Buffer] = []
        self.done: dict[Expr, Expr] = {}

    def nest(self, nest: Nest) -> Nest:
        along, _, period, *_ = nest.vectors
        box = tuple(
            self._range(ends, period if var(d) is along else 1) for d, ends in enumerate(nest.box)
        )
        mapped = nest.map_exprs(self)
        updates = (
            Update(tuple(map(self._range, domain)), writes, guard)
            for domain, writes, guard in mapped.updates
        )
        return mapped._replace(box=box, updates=tuple(updates))

    def ahead(self, read: Expr) -> Expr:
        """Its buffer is passed again, after all those that are really read."""
        holder = self.locations[read.attr].holder
        assert isinstance(holder, Buffer)
        origin = Operand(len(self.inputs) + len(self.fetched))
        self.fetched.append(holder)
        index = []
        for position in read.args:  # Its offset differs from stage to stage, so it is passed in.
            offset = _uniform_part(position)
            index.append(self(position - offset) + self._new_param(offset))
        return array("", read.type, [ONE] * len(index), origin)[index]

    def _new_param(self, e: Expr) -> Expr:
        if e.op is Op.CONST:
            return e
        self.params.append(e)
        return node(Op.PARAM, e.type, (), len(self.params) - 1)

    def _range(self, ends: Range, period: int = 1) -> Range:
        """Its parameters are its own, so that the code does not depend on what they equal."""
        low = self._new_param(ends[0] // period) * period
        return low, low + self._new_param(extent(ends) // period) * period - 1

    def _param(self, e: Expr) -> Expr:
        if e.op is Op.CONST:
            return e
        if e.type.is_float and e.type.bits == 16:  # C and Halide pass one in different registers.
            return node(Op.CAST, e.type, (self._param(node(Op.CAST, F32, (e,))),))
        offset = e.form[1] if e.type == I32 else 0
        base = e - offset if offset else e
        if base not in self.shared:
            self.shared[base] = self._new_param(base)
        return self.shared[base] + offset if offset else self.shared[base]

    def __call__(self, root: Expr) -> Expr:
        for e in postorder([root], lambda e: () if e in self.done else self._operands(e)):
            if e not in self.done:
                self.done[e] = self._rewrite(e)
        return self.done[root]

    def _operands(self, e: Expr) -> Sequence[Expr]:
        if _is_param(e):
            return ()
        if e.op is Op.READ or e.op is Op.SELF:
            return [i.args[0] if i.op is Op.INSIDE else i for i in e.args]
        return [a for a in e.terms[0] if not _is_param(a)] if e.terms else e.args

    def _index(self, index: Expr) -> Expr:
        if index.op is Op.INSIDE:
            return node(Op.INSIDE, I32, (self.done[index.args[0]],))
        found = self.done[index]
        is_sure = found.op is Op.PROMISE or not _needs_clamp(index)
        return found if is_sure else node(Op.INSIDE, I32, (found,))

    def _rewrite(self, e: Expr) -> Expr:
        if _is_param(e):
            return self._param(e)
        if e.terms:
            result = self._param(_uniform_part(e))
            for atom in self._operands(e):
                result += self.done[atom] * e.terms[0][atom]
            return result
        if e.type == I32 and (parts := needless_clamp(e)):
            return node(Op.PROMISE, I32, tuple(map(self, parts)))
        if e.op is Op.SELF:
            return rebuild(e, tuple(map(self._index, e.args)))
        if e.op is not Op.READ:
            return rebuild(e, tuple(self.done[arg] for arg in e.args)) if e.args else e
        holder, order = self.locations[e.attr]
        origin = self.operand(holder) if isinstance(holder, Buffer) else holder
        return array("", e.type, [ONE] * len(order), origin)[
            [self._index(e.args[d]) for d in order]
        ]

    def operand(self, buffer: Buffer) -> Operand:
        return Operand(self.inputs.setdefault(buffer, len(self.inputs)))
