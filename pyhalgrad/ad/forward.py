"""Forward mode: the tangent of each Func, as another Func."""

from collections.abc import Callable, Mapping, Sequence

from ..errors import NotDifferentiableError
from ..ir.expr import DOMAIN_VARS, MEMORY, Expr, const, variables
from ..ir.func import Func, Kind, Role, Write, define, fold, make, state
from ..ir.simplify import apply, cast, eq, maximum, rebuild, select, total
from ..ir.types import Op
from ..ir.walk import Transformer, outline, postorder, replace_state
from .activity import smooth_operands, smooth_producers
from .history import with_history
from .rules import TANGENT_RULES

_SHORT = 12  # the depth of an element's arithmetic that is repeated, rather than stored


def jvp(outputs: Sequence[Func], seeds: Mapping[Func, Func]) -> list[Func | None]:
    """The outputs' tangents, given those of some Funcs that they use. None stands for zero."""
    tangents = _Tangents(seeds)
    tangents.find(outputs)
    found = [tangents.read(f.here) for f in outputs]
    return [
        None if d is None else define(f"{f.name}.tangent", f.rank, d)
        for f, d in zip(outputs, found, strict=True)
    ]


class _Tangents:
    def __init__(self, seeds: Mapping[Func, Func]) -> None:
        # For each Func, the Func and the component that hold each of its components' tangents.
        self.known: dict[Func, list[tuple[Func, int] | None]] = {
            f: [(tangent, 0)] for f, tangent in seeds.items()
        }

    def read(self, e: Expr) -> Expr | None:
        source = self.known[e.func][e.attr[1]]
        return None if source is None else source[0].read(e.args, source[1])

    def find(self, outputs: Sequence[Func]) -> None:
        for f in postorder(outputs, lambda f: () if f in self.known else smooth_producers(f)):
            if f in self.known:
                continue
            if not any(any(self.known[p]) for p in smooth_producers(f)):
                self.known[f] = [None] * len(f.types)
            elif f.kind is Kind.SCAN:
                self.known[f] = self._scan(f)
            elif f.kind is Kind.LOOP:
                components = with_history(f)
                self.find(components)
                self.known[f] = [self.known[c][0] for c in components]
            else:
                rule = (
                    self._map
                    if f.kind is Kind.MAP
                    else self._sum
                    if f.op is Op.ADD
                    else self._extreme
                )
                tangent = rule(f)
                self.known[f] = [None if tangent is None else (tangent, 0)]

    def _of(
        self, f: Func, exprs: Sequence[Expr], read: Callable[[Expr], Expr | None] | None = None
    ) -> list[Expr | None]:
        d: dict[Expr, Expr | None] = {}
        for e in postorder(exprs, smooth_operands):
            if e.op is Op.READ and e.type.is_float:
                d[e] = (read or self.read)(e)
            elif all(d[operand] is None for operand in smooth_operands(e)):
                d[e] = None
            else:
                tangent = self._rule(f, e, d)
                d[e] = None if tangent.is_absent else tangent
        return [d[e] for e in exprs]

    def _rule(self, f: Func, e: Expr, d: Mapping[Expr, Expr | None]) -> Expr:
        def dense(operand: Expr) -> Expr:
            return _or_zero(d[operand], operand)

        if e.op is Op.SELECT:
            return select(e.args[0], dense(e.args[1]), dense(e.args[2]))
        if e.op is Op.SCRUB:  # Only where it hides a NaN is it more than the identity.
            gate, value = e.args
            return select(eq(gate, 0) & ~apply(Op.IS_FINITE, value), 0, dense(value))
        if e.op is Op.CAST and e.args[0].type.is_float:
            return cast(e.type, dense(e.args[0]))
        if e.op is Op.CUSTOM:
            slopes = zip(e.args[1::2], e.args[2::2], strict=True)
            return total([cast(e.type, dense(x)) * slope for x, slope in slopes])
        if e.op is Op.RULE:
            given = {
                dx.func: define(dx.func.name, x.func.rank, _or_zero(self.read(x.func.here), x))
                for x, dx in zip(e.args[2::2], e.args[3::2], strict=True)
            }
            # The value itself has a tangent only through what the function closed over. That
            # part depends on the arguments too, which higher orders must see.
            stops = {apply(Op.CUSTOM, x.func.here): x.func.here for x in e.args[2::2]}
            closed_over = Transformer(on_expr=lambda n, _: stops.get(n)).expr(dense(e.args[0]))
            return Transformer(known=given).func(e.args[1].func)[e.args[1].args] + closed_over
        if e.op not in TANGENT_RULES:
            raise NotDifferentiableError(
                f"'{f.name}' works on the bits of a value, or has used up a custom rule's orders, "
                "so it has no derivative. Write it with float arithmetic, or state its derivative "
                "with phg.custom_jvp or phg.stop_gradient."
            )
        if e.op is Op.MUL and e.args[0] is e.args[1]:
            return dense(e.args[0]) * (2 * e.args[0])
        rules = zip(TANGENT_RULES[e.op], e.args, strict=True)
        return total([rule(e, *e.args, dense(x)) for rule, x in rules if d[x] is not None])

    def _map(self, f: Func) -> Func | None:
        [d] = self._of(f, f.values)
        return None if d is None else define(f"{f.name}.tangent", f.rank, d)

    def _sum(self, f: Func) -> Func | None:
        tangents = self._of(f, [write.values[0] for write in f.writes])
        writes = [
            Write(write.index, (d,))
            for write, d in zip(f.writes, tangents, strict=True)
            if d is not None
        ]
        return fold(f"{f.name}.tangent", Op.ADD, f.domain, writes) if writes else None

    def _extreme(self, f: Func) -> Func:
        """The mean tangent of the elements that tie for the minimum or maximum."""
        [(index, (value,))], [start] = f.writes, f.values
        d_start, d_value = self._of(f, [start, value])
        start, value = _pinned(f.name, start), _pinned(f.name, value)
        best = fold(f.name, f.fold_op, f.domain, [Write(index, (value,))], start)

        def among_ties(name: str, of_start: Expr, of_value: Expr) -> Expr:
            write = Write(index, (select(_ties(value, best[index]), of_value, 0),))
            found = fold(f"{f.name}_{name}", Op.ADD, f.domain, [write]).here
            is_element = not start.equals(f.type.limits[f.op is Op.MIN])
            return found + select(_ties(start, best.here), of_start, 0) if is_element else found

        ties = among_ties("ties", const(1, f.type), const(1, f.type))
        d = among_ties("tied", _or_zero(d_start, start), _or_zero(d_value, value))
        return define(f"{f.name}.tangent", f.rank, d * (1 / maximum(ties, 1)))

    def _scan(self, f: Func) -> list[tuple[Func, int] | None]:
        """Each place is written once, so the finished scan holds every value its slopes need."""
        active = [k for k, type in enumerate(f.types) if type.is_float]
        finished = replace_state(lambda k, place: f.read(place, k))
        index, values = f.writes[0]

        def read(e: Expr) -> Expr | None:
            return state(e.type, e.args, active.index(e.attr[1])) if e.func is f else self.read(e)

        primals = [finished(values[k]) for k in active]
        tangents = tuple(map(_or_zero, self._of(f, primals, read), primals))
        zeros = [f.values[k] for k in active]
        types, writes = [zero.type for zero in zeros], [Write(index, tangents)]
        scan = make(Kind.SCAN, f"{f.name}.tangent", f.rank, types, zeros, f.domain, writes)
        return [(scan, active.index(k)) if k in active else None for k in range(len(f.types))]


def _ties(element: Expr, best: Expr) -> Expr:
    """A NaN makes the minimum or maximum NaN, and so is one of the elements that it comes from."""
    return eq(element, best) | apply(Op.IS_NAN, element)


def _or_zero(tangent: Expr | None, primal: Expr) -> Expr:
    return const(0, primal.type) if tangent is None else tangent


def _pinned(name: str, e: Expr) -> Expr:
    """`e` from storage. Computed twice it could round differently, and then tie with nothing."""
    if e.op is Op.CONST:
        return e
    if e.op is Op.READ:
        source = e.func.read(variables(e.func.rank), e.attr[1])
        return define(f"{e.func.name}_kept", e.func.rank, source, Role.PINNED)[e.args]
    if e.op is Op.SELECT and not e.args[0].mask & MEMORY:
        return select(e.args[0], _pinned(name, e.args[1]), _pinned(name, e.args[2]))
    if e.op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG) and e.mask & DOMAIN_VARS and e.depth < _SHORT:
        # These give the same bits anywhere, once `round_decisions` has kept products from fusing.
        # Their operands are often far fewer than a window's elements.
        return rebuild(e, tuple(_pinned(name, arg) for arg in e.args))
    return outline(f"{name}_elements", e, Role.PINNED)
