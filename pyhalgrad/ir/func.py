"""Funcs: arrays defined on all of the integer lattice, interned like expressions."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from hashlib import blake2b
from typing import Any, NamedTuple

from .expr import DATA, MEMORY, ZERO, Expr, const, node, var, variables
from .types import Op, Type

Range = tuple[Expr, Expr]  # first and last, both included
Box = tuple[Range, ...]


class Kind(StrEnum):
    INPUT = auto()  # an array whose box is `domain`
    SCALAR = auto()  # an input passed by value
    MAP = auto()  # `values` at each point
    FOLD = auto()  # `values`, combined by `op` with all writes over `domain`, in any order
    LOOP = auto()  # `values`, then overwritten by the writes for each point of `domain` in order
    SCAN = auto()  # a loop that writes each place once, and uses only places already written


class Role(StrEnum):
    """How a Func is to be held. Passes give these roles, and the scheduler carries them out."""

    PINNED = auto()  # a map that is stored once, so that all its readers see the same bits
    PACKED = auto()  # a map that is computed in vectors of pixels, and stored as packs
    BY_PIXEL = auto()  # a map whose vectors run across a pack, and that is stored as planes
    PRIVATE = auto()  # a fold whose last dimension is a task, with its own part of the domain
    PATCHED = auto()  # a scatter that each task adds up in a patch of the target
    COLLECTED = auto()  # a map that reads a patched scatter, and so adds up its patches


@dataclass(frozen=True)
class Mark:
    """Keeps a map apart from equal ones, so that a transform can find it again."""

    key: Hashable


@dataclass(frozen=True)
class Argument:
    """An input that the caller passes."""

    position: int


@dataclass(frozen=True)
class Computed:
    """A scalar that a program's prelude computes."""

    position: int


@dataclass(frozen=True)
class Blank:
    """An input that stands for a Func which is filled in before the program is scheduled."""

    key: Hashable


@dataclass(frozen=True)
class Operand:
    """In a stage's code: one of the buffers that it is called with."""

    position: int


@dataclass(frozen=True)
class InRegisters:
    """In a stage's code: one value of an earlier nest, which is computed in the reader's loop."""

    nest: int
    component: int


Origin = Argument | Computed | Blank | Operand | InRegisters


class Write(NamedTuple):
    """Where `index[d]` is `var(d)` the dimension is pure: its points are independent."""

    index: tuple[Expr, ...]  # type: ignore[assignment]
    values: tuple[Expr, ...]

    def map_exprs(self, change: Callable[[Expr], Expr]) -> Write:
        return Write(tuple(map(change, self.index)), tuple(map(change, self.values)))


class Func:
    __slots__ = (
        "__weakref__",
        "digest",
        "domain",
        "kind",
        "mask",
        "name",
        "op",
        "origin",
        "rank",
        "reads",
        "role",
        "types",
        "values",
        "writes",
    )
    kind: Kind
    name: str
    rank: int
    types: tuple[Type, ...]  # several only for loops and scans, whose state may be a tuple
    values: tuple[Expr, ...]
    domain: Box  # dimension 0 runs fastest
    writes: tuple[Write, ...]
    op: Op | None  # of a fold
    origin: Origin | None  # of an input
    role: Role | Mark | None
    mask: int  # what a read of this Func depends on
    digest: bytes
    reads: tuple[Expr, ...] | None  # filled in by `walk.reads_of`

    @property
    def type(self) -> Type:
        return self.types[0]

    @property
    def fold_op(self) -> Op:
        assert self.op is not None
        return self.op

    @property
    def is_input(self) -> bool:
        return self.kind is Kind.INPUT or self.kind is Kind.SCALAR

    @property
    def is_adjoint(self) -> bool:
        """Whether reverse mode made it. Nobody wrote its arithmetic, so passes may regroup that.

        Halide allows no dot in the name of a user's Func.
        """
        return ".cotangent" in self.name

    @property
    def exprs(self) -> list[Expr]:
        written = [e for write in self.writes for e in (*write.index, *write.values)]
        return [*self.values, *(e for ends in self.domain for e in ends), *written]

    def is_pure(self, d: int) -> bool:
        return all(write.index[d] is var(d) for write in self.writes)

    @property
    def scatters(self) -> bool:
        return not all(map(self.is_pure, range(self.rank)))

    def __getitem__(self, index: Sequence[Expr]) -> Expr:
        return self.read(index)

    def read(self, index: Sequence[Expr], component: int = 0) -> Expr:
        assert len(index) == self.rank
        return node(Op.READ, self.types[component], tuple(index), (self, component))

    @property
    def here(self) -> Expr:
        return self.read(variables(self.rank))

    def replace(self, **changes: Any) -> Func:
        fields = {name: changes.pop(name, getattr(self, name)) for name in _FIELDS}
        assert not changes
        return make(**fields)

    def map_exprs(self, change: Callable[[Expr], Expr]) -> Func:
        values = tuple(map(change, self.values))
        domain = tuple((change(low), change(high)) for low, high in self.domain)
        writes = tuple(write.map_exprs(change) for write in self.writes)
        if values == self.values and domain == self.domain and writes == self.writes:
            return self
        types = tuple(v.type for v in values) or self.types
        return self.replace(types=types, values=values, domain=domain, writes=writes)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"


_FIELDS = ("kind", "name", "rank", "types", "values", "domain", "writes", "op", "origin", "role")
_interned: weakref.WeakValueDictionary[tuple, Func] = weakref.WeakValueDictionary()


def make(
    kind: Kind,
    name: str,
    rank: int,
    types: Sequence[Type],
    values: Sequence[Expr] = (),
    domain: Sequence[Range] = (),
    writes: Sequence[Write] = (),
    op: Op | None = None,
    origin: Origin | None = None,
    role: Role | Mark | None = None,
) -> Func:
    tags = op, origin, role
    key = (kind, name, rank, tuple(types), tuple(values), tuple(domain), tuple(writes), *tags)
    f = _interned.get(key)
    if f is not None:
        return f
    f = Func()
    for field, value in zip(_FIELDS, key, strict=True):
        setattr(f, field, value)
    exprs = f.exprs
    f.reads = None
    f.mask = (kind is not Kind.SCALAR) * MEMORY
    if f.is_input or any(e.mask & DATA for e in exprs):
        f.mask |= DATA
    header = repr((kind, rank, f.types, len(f.domain), len(f.writes), tags)).encode()
    f.digest = blake2b(b"".join([header, *(e.digest for e in exprs)]), digest_size=16).digest()
    _interned[key] = f
    return f


def box_of(extents: Sequence[Expr]) -> Box:
    return tuple((ZERO, n - 1) for n in extents)


def extent(ends: Range) -> Expr:
    return ends[1] - ends[0] + 1


def array(name: str, type: Type, extents: Sequence[Expr], origin: Origin) -> Func:
    return make(Kind.INPUT, name, len(extents), [type], domain=box_of(extents), origin=origin)


def scalar(name: str, type: Type, origin: Origin) -> Func:
    return make(Kind.SCALAR, name, 0, [type], origin=origin)


def define(name: str, rank: int, value: Expr, role: Role | Mark | None = None) -> Func:
    return make(Kind.MAP, name, rank, [value.type], [value], role=role)


def identity(op: Op, type: Type) -> Expr:
    return const(0 if op is Op.ADD else type.limits[op is Op.MIN], type)


def fold(
    name: str, op: Op, domain: Sequence[Range], writes: Sequence[Write], start: Expr | None = None
) -> Func:
    """A sum always starts from 0; a minimum or maximum may count `start` among its elements."""
    type = writes[0].values[0].type
    start = identity(op, type) if start is None else start
    return make(Kind.FOLD, name, len(writes[0].index), [type], [start], domain, writes, op)


def reduce(name: str, op: Op, rank: int, domain: Sequence[Range], value: Expr) -> Func:
    return fold(name, op, domain, [Write(variables(rank), (value,))])


def state(type: Type, index: Sequence[Expr], component: int = 0) -> Expr:
    return node(Op.SELF, type, tuple(index), component)
