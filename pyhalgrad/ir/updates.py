"""Recognise the loops that are really reductions, scans or maps."""

from collections.abc import Sequence

from .bounds import Intervals, ranges_of
from .expr import DOMAIN_VARS, PURE_VARS, STATE, Expr, const, rvar, var, variables
from .func import Func, Kind, Write, define, fold, identity, make, state
from .integers import wrapped
from .simplify import all_of, apply, clamp, eq, maximum, minimum, operands, select, within
from .types import BOOL, I32, Op
from .walk import Rewriter, Transformer, at, replace_state, state_reads, substitution


def guard_indices(e: Expr, condition: Expr, domain: Sequence[tuple[Expr, Expr]]) -> Expr:
    """Clamp the indices in `e` to what `condition` allows, so `e` is safe to evaluate without it.

    Under `x + r < n`, `a[x + r]` becomes `a[min(x + r, n - 1)]`.
    """
    gaps = [c.args[1] for c in operands(Op.AND, condition) if c.op is Op.LE]
    bounds = Intervals(ranges_of((), domain))

    def limited(index: Expr) -> Expr:
        result = index
        for gap in (g for g in gaps if g.type == I32 and not index.is_uniform):
            for sign, keep in ((1, minimum), (-1, maximum)):
                limit = index + sign * gap
                cancels = len(limit.form[0]) < len(index.form[0].keys() | gap.form[0].keys())
                end = bounds(limit)[sign > 0] if cancels and not limit.mask & PURE_VARS else None
                result = result if end is None else keep(result, end)
        return result

    def rule(old: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if old.op is Op.READ:
            return old.func.read([limited(i) for i in args], old.attr[1])
        if old.op is Op.SELF:
            return state(old.type, [i if i.op is Op.VAR else limited(i) for i in args], old.attr)
        return None

    return Rewriter(rule)(e) if gaps else e


def classify_updates() -> Transformer:
    """Replaces each one-write loop by folds, a scan or a map where that gives the same values."""
    results: dict[Func, list[Func | None]] = {}

    def on_read(f: Func, component: int, index: tuple[Expr, ...]) -> Expr | None:
        if f.kind is not Kind.LOOP or len(f.writes) != 1:
            return None
        if f not in results:
            folds = [_as_fold(f, k) for k in range(len(f.types))]
            scanned = [None] * len(folds) if all(folds) else _as_scan(f)
            results[f] = [a or b for a, b in zip(folds, scanned, strict=True)]
        result = results[f][component]
        return None if result is None else result[index]

    return Transformer(on_read=on_read)


def _operator_in(e: Expr) -> Op | None:
    if e.op is Op.WRAP:
        return Op.ADD if e.args[0].op is Op.ADD else None
    if e.op is Op.SELECT:
        if not e.args[0].mask & STATE:
            return _operator_in(e.args[1]) or _operator_in(e.args[2])
        # As argmax writes it. With the arms the other way round, a NaN would restart it.
        is_choice = e.args[0].op in (Op.LT, Op.LE) and set(e.args[0].args) == set(e.args[1:])
        if is_choice and (not e.type.is_float or e.args[2].mask & STATE):
            return Op.MIN if e.args[0].args[0] is e.args[1] else Op.MAX
    if e.op in (Op.ADD, Op.SUB, Op.MIN, Op.MAX) and e.type != BOOL:
        return Op.ADD if e.op is Op.SUB else e.op
    return None


def _term(e: Expr, own: Expr, op: Op) -> Expr | None:
    """The `t` for which `e` is `op(own, t)`."""
    if e is own:
        return identity(op, e.type)
    if not e.mask & STATE:
        return None
    if e.op is Op.SELECT and not e.args[0].mask & STATE:
        a, b = (_term(arm, own, op) for arm in e.args[1:])
        return None if a is None or b is None else select(e.args[0], a, b)
    if _operator_in(e) is not op:
        return None
    if e.op is Op.WRAP:  # A fold's own sum wraps.
        term = _term(e.args[0], own, op)
        return None if term is None else wrapped(term)
    leaves = list(e.args[-2:]) if e.op in (Op.SELECT, Op.SUB) else operands(op, e)
    inside = [i for i, leaf in enumerate(leaves) if leaf.mask & STATE]
    if len(inside) != 1 or (e.op is Op.SUB and inside != [0]):
        return None
    term = _term(leaves.pop(inside[0]), own, op)
    if e.op is Op.SELECT and e.type.is_float:  # A comparison skips a NaN.
        leaves = [select(apply(Op.IS_NAN, v), identity(op, v.type), v) for v in leaves]
    for leaf in leaves:
        term = None if term is None else apply(Op.SUB if e.op is Op.SUB else op, term, leaf)
    return term


def _as_fold(f: Func, k: int) -> Func | None:
    index, values = f.writes[0]
    own = state(f.types[k], index, k)
    op = _operator_in(values[k])
    term = None if op is None else _term(values[k], own, op)
    if op is None or term is None or not f.domain or any(i.mask & STATE for i in index):
        return None
    write = Write(index, (term,))
    if op is not Op.ADD:
        return fold(f.name, op, f.domain, [write], f.values[k])
    if _inverse(f) is not None:  # Each place is written once, so there is nothing to add up.
        return None
    start, found = _with_earlier_updates(f.values[k], fold(f.name, op, f.domain, [write]))
    return define(f.name, f.rank, found.here if start.equals(0) else wrapped(start + found.here))


def _with_earlier_updates(start: Expr, scatter: Func) -> tuple[Expr, Func]:
    """Updates in a row that add to one Func, such as a splat's four corners, are one scatter."""
    is_earlier = start.op is Op.READ and start.func.name == scatter.name
    if not is_earlier or start.func.kind is not Kind.MAP or start is not start.func.here:
        return start, scatter
    value = start.func.values[0]
    while value.op is Op.READ and value.func.kind is Kind.MAP and value is value.func.here:
        value = value.func.values[0]
    before, last = value.args if value.op is Op.ADD else (const(0, value.type), value)
    earlier = last.func if last.op is Op.READ and last is last.func.here else scatter
    shapes = {(g.op, g.domain, *map(g.is_pure, range(g.rank))) for g in (earlier, scatter)}
    if earlier is scatter or len(shapes) > 1 or not scatter.scatters:
        return start, scatter
    return before, scatter.replace(writes=(*earlier.writes, *scatter.writes))


def _inverse(f: Func) -> dict[Expr, Expr] | None:
    """The step that writes each place, where each domain variable walks along one dimension."""
    steps: dict[Expr, Expr] = {}
    for d, index in enumerate(f.writes[0].index):
        moving = [
            (atom, n) for atom, n in index.form[0].items() if atom.mask & (DOMAIN_VARS | STATE)
        ]
        if not moving:
            continue
        r, sign = moving[0]
        if len(moving) > 1 or r.op is not Op.RVAR or abs(sign) != 1 or r in steps:
            return None
        steps[r] = (var(d) - (index - r * sign)) * sign
    return steps if len(steps) == len(f.domain) else None


def _as_scan(f: Func) -> list[Func | None]:
    steps = _inverse(f)
    if steps is None:
        return [None] * len(f.types)
    index, values = f.writes[0]
    rvars = [rvar(d) for d in range(len(f.domain))]
    fixed = [d for d, i in enumerate(index) if not i.mask & DOMAIN_VARS]
    is_written = all_of(
        [
            *(eq(var(d), index[d]) for d in fixed),
            *(within(steps[r], *ends) for r, ends in zip(rvars, f.domain, strict=True)),
        ]
    )
    known = Intervals(ranges_of((), f.domain))

    def earlier(k: int, place: tuple[Expr, ...]) -> Expr:
        before = const(0, BOOL)
        for r in rvars:
            step = at(steps[r], place)
            before = (step < r) | (eq(step, r) & before)
        tests = operands(Op.AND, at(is_written, place))
        condition = before & all_of(test for test in tests if not known.proves(test))
        return select(condition, state(f.types[k], place, k), at(f.values[k], place))

    values = tuple(map(replace_state(earlier), values))
    if state_reads(values):
        zeros = [const(0, type) for type in f.types]
        scan = make(Kind.SCAN, f.name, f.rank, f.types, zeros, f.domain, [Write(index, values)])
        written = [scan.read(variables(f.rank), k) for k in range(len(values))]
    else:
        inside = {r: clamp(steps[r], *ends) for r, ends in zip(rvars, f.domain, strict=True)}
        written = list(map(substitution(inside), values))
    return [
        define(f.name, f.rank, select(is_written, new, old))
        for new, old in zip(written, f.values, strict=True)
    ]
