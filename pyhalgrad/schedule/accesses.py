"""What a Func reads and computes in its interior, which is nearly all that it costs."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from ..ir.boundaries import boundary_of, is_monotone
from ..ir.bounds import DriverIntervals
from ..ir.expr import Expr
from ..ir.func import Box, Func, Range
from ..ir.guards import guarded_reads, narrowed
from ..ir.nominal import is_long, is_wide, nominal, nominal_extent
from ..ir.pieces import Interior, has_choices
from ..ir.walk import reads_in

_RARE = 1 / 16  # What only a border evaluates costs this share: it runs in few points, but singly.
_CONFINED = 0.75  # A read that counts in less than this share of a range is tracked tile by tile.


class Reach(IntEnum):
    """What a tile in the middle of the image is taken to need of a producer, for one read."""

    NOTHING = 0
    NEARBY = 1
    EVERYTHING = 2  # A tile at one edge reads from the opposite one.


class Access(NamedTuple):
    share: float = 1  # of the reader's points, at which it is evaluated
    reach: Reach = Reach.NEARBY

    def within(self, outer: "Access") -> "Access":
        """This access of a Func, when that Func is inlined for the access `outer`."""
        reaches = self.reach, outer.reach
        reach = Reach.EVERYTHING if Reach.EVERYTHING in reaches else min(reaches)
        return Access(min(self.share, outer.share), reach)

    def merged(self, other: "Access | None") -> "Access":
        return Access(max(self[0], other[0]), max(self[1], other[1])) if other else self


class Typical(NamedTuple):
    exprs: list[Expr]  # in the interior
    accesses: dict[Expr, Access]  # by read, in its interior form if it has one
    borders: dict[Expr, int]  # for some variables, how many values lie outside the interior


def evaluated(funcs: Sequence[Func]) -> tuple[list[Expr], list[Expr]]:
    """Their values, and the indices that they write to."""
    writes = [write for f in funcs for write in f.writes]
    values = [*(v for f in funcs for v in f.values), *(v for w in writes for v in w.values)]
    return values, [i for write in writes for i in write.index]


def confined_reads(
    funcs: Sequence[Func], whole: Mapping[Expr, Range]
) -> dict[Expr, dict[Expr, Range]]:
    """The reads that count only in a small part of some variables' ranges, with those parts."""
    found = {}
    for read, region in guarded_reads(*evaluated(funcs)).items():
        parts = {v: narrowed(whole[v], ends) for v, ends in region.items() if is_long(whole[v])}
        small = {
            v: part
            for v, part in parts.items()
            if nominal_extent(part) < _CONFINED * nominal_extent(whole[v])
        }
        if small:
            found[read] = small
    return found


def interior_of(
    exprs: Sequence[Expr], whole: Mapping[Expr, Range]
) -> tuple[list[Expr], dict[Expr, int]]:
    """The pieces of `exprs` that hold in the middle of each long range, and borders' widths."""
    borders = {}
    for v, ends in whole.items():
        if is_wide(ends) and has_choices(exprs, v):
            interior = Interior(v, whole)
            pieces = list(map(interior, exprs))
            if pieces != exprs:
                borders[v] = nominal_extent(ends) - nominal_extent(interior.stretch(exprs))
            exprs = pieces
    return list(exprs), borders


def typical(f: Func, whole: Mapping[Expr, Range], boxes: Mapping[Func, Box]) -> Typical:
    exprs = f.exprs
    reads = reads_in(exprs)
    if not any(has_choices(exprs, v) for v, ends in whole.items() if is_wide(ends)):
        return Typical(exprs, dict.fromkeys(reads, Access()), {})
    inside, borders = interior_of(exprs, whole)
    confined, live = confined_reads([f], whole), set(reads_in(inside))
    accesses: dict[Expr, Access] = {}
    for read, piece in zip(reads, interior_of(reads, whole)[0], strict=True):
        if piece in live:
            access = Access()
        else:
            piece, access = read, Access(_RARE, Reach.NOTHING if read in confined else Reach.NEARBY)
        if _is_far(read, confined.get(read, {}), whole, boxes[read.func]):
            access = access._replace(reach=Reach.EVERYTHING)
        accesses[piece] = access.merged(accesses.get(piece))
    return Typical(inside, accesses, borders)


def _is_far(
    read: Expr, parts: Mapping[Expr, Range], whole: Mapping[Expr, Range], source: Box
) -> bool:
    """Whether a read at one edge of its reader lands somewhere else in its source."""
    boundaries = (boundary_of(i, whole) for i in read.args if not is_monotone(i))
    if any(boundary and boundary.is_far for boundary in boundaries):
        return True
    bounds = DriverIntervals({**whole, **parts})
    long = [(i, ends) for i, ends in zip(read.args, source, strict=True) if is_long(ends)]
    for v, part in parts.items():
        following = [(i, ends) for i, ends in long if i.mask & v.mask]
        dims = following or [(i, ends) for i, ends in long if i.is_uniform]
        gaps = [_place(bounds.bounded(i), ends) - _place(part, whole[v]) for i, ends in dims]
        if gaps and min(map(abs, gaps)) > 0.3:
            return True
    return False


def _place(part: Range, whole: Range) -> float:
    """Where the middle of `part` lies, from 0 to 1."""
    return (sum(map(nominal, part)) / 2 - nominal(whole[0])) / nominal_extent(whole)
