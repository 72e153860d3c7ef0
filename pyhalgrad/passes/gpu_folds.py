"""Reductions and scatters in the forms that keep a GPU's threads busy."""

from collections.abc import Sequence

from ..ir.expr import ZERO, Expr, const, rvar, var, variables
from ..ir.func import Func, Kind, Range, Write, define, extent, fold, identity, reduce
from ..ir.margins import margins
from ..ir.nominal import is_long, nominal_extent, nominal_volume
from ..ir.program import Program
from ..ir.simplify import apply, cast, maximum, minimum, select
from ..ir.walk import Transformer, substitute
from ..machine import Machine
from .drift import may_drift, widened

_ENOUGH_THREADS = 1 << 15
_LAST_LEVEL = 128  # elements that one thread adds up at the root of a tree
_FIRST_STEPS, _LATER_STEPS = 8, 64  # elements for each thread, at the leaves and above them
_COPIES = 32  # of a small scatter target, so that few threads contend for each element


def prepare_gpu_folds(program: Program, machine: Machine) -> Program:
    boxes = program.boxes

    def on_func(old: Func, f: Func) -> Func:
        if f.kind is not Kind.FOLD or margins(f, gpu=True):
            return f
        is_wide = any(map(is_long, f.domain))
        if f.scatters:
            total = (
                widened(f) if may_drift(f) and (machine.has_float64_atomics or not is_wide) else f
            )
            if is_wide and not any(map(is_long, boxes[old])):
                total = _privatised(total)
            return (
                total if total.type == f.type else define(f.name, f.rank, cast(f.type, total.here))
            )
        points = nominal_volume(boxes[old])
        if points >= _ENOUGH_THREADS or not is_wide:
            return f
        tree = _tree(f, f.domain, f.writes[0].values[0], points)
        return define(f.name, f.rank, apply(f.fold_op, f.values[0], tree.here))

    transformer = Transformer(on_func=on_func)
    return program.map_roots(transformer.func)


def _privatised(f: Func) -> Func:
    """Rows take turns among copies of the target, which are then added up."""
    row = rvar(max(d for d, ends in enumerate(f.domain) if is_long(ends)))
    writes = [Write((*index, row % _COPIES), values) for index, values in f.writes]
    partial = fold(f"{f.name}_partial", f.fold_op, f.domain, writes)
    element = partial[(*variables(f.rank), rvar(0))]
    whole = reduce(f.name, f.fold_op, f.rank, [(ZERO, const(_COPIES - 1))], element)
    return define(f.name, f.rank, apply(f.fold_op, f.values[0], whole.here))


def _tree(f: Func, domain: Sequence[Range], value: Expr, points: int) -> Func:
    """Each level gives a thread a few elements along one dimension, a whole stride apart."""
    steps = _FIRST_STEPS
    while nominal_volume(filter(is_long, domain)) > _LAST_LEVEL:
        long = [d for d, ends in enumerate(domain) if is_long(ends)]
        d = max(reversed(long), key=lambda d: nominal_extent(domain[d]))
        steps = steps if points * nominal_volume(domain) > 1 << 20 else _LATER_STEPS
        short = [i for i in range(len(domain)) if i not in long]
        low, high = domain[d]
        stride = (maximum(extent(domain[d]), 0) + steps - 1) // steps
        position = low + var(long.index(d)) + rvar(0) * stride
        # The level's own dimensions come first, so that neighbouring threads read neighbours.
        mapping = {var(i): var(len(long) + i) for i in range(f.rank)}
        mapping |= {rvar(i): var(new) for new, i in enumerate(long)}
        mapping |= {rvar(i): rvar(1 + new) for new, i in enumerate(short)}
        mapping[rvar(d)] = minimum(position, high)
        term = select(position <= high, substitute(value, mapping), identity(f.fold_op, f.type))
        loops = [(ZERO, const(steps - 1)), *(domain[i] for i in short)]
        level = reduce(f"{f.name}_partial", f.fold_op, len(long) + f.rank, loops, term)
        domain = [(ZERO, stride - 1) if i == d else domain[i] for i in long]
        value = level[(*map(rvar, range(len(long))), *variables(f.rank))]
        steps = _LATER_STEPS
    return reduce(f.name, f.fold_op, f.rank, domain, value)
