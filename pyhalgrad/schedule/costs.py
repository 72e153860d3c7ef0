"""What a vector of loads costs, by how its index moves. The unit is that of ir/work.py."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..ir.expr import Expr, var
from ..ir.indexing import is_affine
from ..ir.types import Op
from ..ir.walk import is_gather

STORE = 4  # of 32 bytes, to a tile's own storage
GATHER = 2.0  # for each lane
_PLANES = 8
_TALL = 5  # taps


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


def load(index: Sequence[Expr], v: Expr | None, inner: int, lanes: int, aligned: bool) -> float:
    """One vector of reads along `v`, from storage whose dimension `inner` is the dense one."""
    if v is None:
        return 1
    moving = [d for d, i in enumerate(index) if i.mask & v.mask]
    if not moving:
        return 0.5
    if moving[0] == inner and plane_index(index, v) is not None:
        return _PLANES + 1
    position = index[moving[0]]
    if moving == [inner] and is_affine(position):
        if period_of(position, v) > 1:
            return 1.5 if aligned else GATHER * lanes
        stride = abs(position.form[0].get(v, 0))
        if 0 < stride <= 4:
            return 1 if stride == 1 else 1 + stride / 2
        if 0 < stride < lanes:  # Halide loads all that lies between, and shuffles.
            return 1.5 * stride
    return GATHER * lanes
