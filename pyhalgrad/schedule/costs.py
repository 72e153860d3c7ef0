"""The cost model. Its unit is one vector operation, about half a cycle."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..ir.bounds import as_clamp
from ..ir.expr import MEMORY, VARYING, Expr, var
from ..ir.func import Func
from ..ir.indexing import is_affine
from ..ir.types import F64, I32, LIBRARY, ROUNDINGS, Op
from ..ir.walk import is_gather, nodes

STORE = 4  # to a tile's own storage
_VECTOR_OPS = {
    Op.DIV: 5, Op.MOD: 8, Op.SQRT: 6, Op.EXP: 18, Op.LOG: 24, Op.POW: 80, Op.ERF: 30,
    Op.SIN: 60, Op.COS: 60, Op.TAN: 70, Op.ATAN: 30, Op.ATAN2: 35, Op.ASIN: 45, Op.ACOS: 45,
    Op.SINH: 35, Op.COSH: 25, Op.TANH: 35, Op.ASINH: 45, Op.ACOSH: 60, Op.ATANH: 40,
    Op.EXP2: 18, Op.EXPM1: 30, Op.LOG2: 45, Op.LOG10: 45, Op.LOG1P: 35, Op.CBRT: 75, Op.HYPOT: 25,
    Op.FMOD: 100, Op.ROUNDED: 0, Op.WRAP: 0, Op.WIDEN: 0,
}  # fmt: skip
_LIBRARY_CALL = 40  # for each lane of a float64 function
_PLANES = 8
_TALL = 5  # taps


@dataclass(frozen=True)
class Machine:
    lanes: int = 8  # float32 values in a vector
    gpu: bool = False
    tile_scale: tuple[float, float] = (1, 1)  # what tuning multiplies a tile's sides by
    memory_weight: float = 1  # what tuning multiplies the cost of memory traffic by
    has_float64_atomics: bool = False

    @property
    def kernel(self) -> float:
        """Starting one more kernel."""
        return 6e6 if self.gpu else 5e4

    @property
    def compiling(self) -> float:
        """What one more operation to compile is taken to be worth."""
        return 1.5e4 if self.gpu else 1.5e3

    def traffic(self, size: float) -> float:
        """Moving a buffer of `size` bytes between a kernel and memory, once."""
        cached, near, far = (8 << 20, 0.4, 1.0) if self.gpu else (4 << 20, 0.1, 0.5)
        return size * (near if size <= cached else far) * self.memory_weight


def operation(e: Expr, lanes: int) -> float:
    if not e.mask & VARYING or not e.args or e.op in (Op.READ, Op.SELF):
        return 0
    if e.type == I32 and not e.mask & MEMORY:
        return 0.25  # Index arithmetic is mostly scalar, and mostly hoisted.
    is_call = e.op in LIBRARY - ROUNDINGS and e.op is not Op.SQRT
    if is_call and e.type == F64:
        return _LIBRARY_CALL * lanes
    return _VECTOR_OPS.get(e.op, 1) * (2 if e.type.bits == 64 else 1)


def arithmetic(exprs: Iterable[Expr], lanes: int) -> float:
    return sum(operation(e, lanes) for e in nodes(exprs))


def code_size(f: Func) -> float:
    """About how many operations Halide has to compile."""
    return sum(min(operation(e, 1), 6) + (e.op is Op.READ) for e in nodes(f.exprs))


def rows_shared(reads: Iterable[Expr]) -> bool:
    """Whether a stencil is so tall that neighbouring rows should be computed together."""
    columns = Counter(
        (read.func, *(i - i.form[1] if i.form[0] == {var(1): 1} else i for i in read.args))
        for read in reads
    )
    return max(columns.values(), default=0) >= _TALL


def period_of(index: Expr, v: Expr) -> int:
    """The `k` of an index like `(v + c) / k`; 1 for other indices."""
    moving = [atom for atom in index.form[0] if atom.mask & v.mask]
    periods = {a.args[1].attr for a in moving if a.op in (Op.DIV, Op.MOD) and is_affine(a)}
    return periods.pop() if len(periods) == 1 and periods <= {2, 3, 4, 8, 16} else 1


def plane_index(index: Sequence[Expr], v: Expr) -> int | None:
    """The dimension along which data picks one of a few planes, in a read that is dense in `v`."""
    moving = [d for d, i in enumerate(index) if i.mask & v.mask]
    if len(moving) != 2 or index[moving[0]].form[0].get(v) != 1 or is_gather(index[moving[0]]):
        return None
    low, high = index[moving[1]].range
    return moving[1] if high - low < _PLANES and is_gather(index[moving[1]]) else None


def _unclamped(index: Expr, v: Expr) -> Expr:
    """The index away from the edges, where Halide drops its clamps."""
    while clamps := [(a, p[0]) for a in index.form[0] if a.mask & v.mask and (p := as_clamp(a))]:
        outer, inner = clamps[0]
        index += (inner - outer) * index.form[0][outer]
    return index


def load(index: Sequence[Expr], v: Expr | None, inner: int, lanes: int, aligned: bool) -> float:
    """One vector of reads along `v`, from storage whose dimension `inner` is the dense one."""
    if v is None:
        return 1
    moving = [d for d, i in enumerate(index) if i.mask & v.mask]
    if not moving:
        return 0.5
    if moving[0] == inner and plane_index(index, v) is not None:
        return _PLANES + 1
    position = _unclamped(index[moving[0]], v)
    extra = 0.5 * (position is not index[moving[0]])
    if moving == [inner] and is_affine(position):
        if period_of(position, v) > 1:
            return 1.5 + extra if aligned else 2.0 * lanes
        stride = abs(position.form[0].get(v, 0))
        if 0 < stride <= 4:
            return extra + (1 if stride == 1 else 1 + stride / 2)
    return 2.0 * lanes
