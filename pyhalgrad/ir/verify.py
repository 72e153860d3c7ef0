"""The rules that well-formed IR keeps. Every program is checked after each pass."""

import weakref
from collections.abc import Iterable

from .expr import STATE, VARS, Expr, rvar, var
from .func import Func, Kind
from .types import ANNOTATIONS, BOOL, I32, Op
from .walk import nodes, postorder, producers

_MIXED = ANNOTATIONS | {Op.CAST, Op.WIDEN, Op.REINTERPRET, Op.SCRUB, Op.SHIFT_LEFT, Op.SHIFT_RIGHT}
_verified: weakref.WeakSet[Func] = weakref.WeakSet()  # along with all that they read


def _is_well_typed(e: Expr) -> bool:
    types = [arg.type for arg in e.args]
    if e.op is Op.READ or e.op is Op.SELF:
        return set(types) <= {I32}
    if e.op is Op.SELECT:
        return types == [BOOL, e.type, e.type]
    return e.op in _MIXED or len(set(types)) <= 1


def _fault(f: Func) -> str | None:
    everywhere = sum(var(d).mask for d in range(f.rank))
    in_writes = sum(var(d).mask for d in range(f.rank) if f.is_pure(d))
    in_writes |= sum(rvar(d).mask for d in range(len(f.domain)))
    in_writes |= STATE * (f.kind is not Kind.FOLD)
    if any(e.mask & (VARS | STATE) & ~everywhere for e in f.values):
        return "its values use a variable that it does not have"
    if not all(end.is_uniform and end.type == I32 for ends in f.domain for end in ends):
        return "its domain is not a uniform int32 box"
    for index, values in f.writes:
        if len(index) != f.rank or tuple(v.type for v in values) != f.types:
            return "a write has the wrong rank or types"
        if any(e.mask & (VARS | STATE) & ~in_writes for e in (*index, *values)):
            return "a write uses a variable that is not pure in it"
    return next((f"{e.op} mixes types" for e in nodes(f.exprs) if not _is_well_typed(e)), None)


def verify(outputs: Iterable[Func]) -> None:
    for f in postorder(outputs, lambda f: () if f in _verified else producers(f)):
        if f not in _verified and (fault := _fault(f)):
            raise AssertionError(f"malformed IR in '{f.name}': {fault}")
        _verified.add(f)
