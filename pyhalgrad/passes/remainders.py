"""C's `fmod`, which is exact for any quotient, as long division in float64.

Each step takes off a multiple of `divisor * 2**(24 * k)`, from the largest k that the type can need
down to 0. A quotient of 24 bits times a float32, or times half of a float64, is exact.
"""

from ..ir.expr import MEMORY, STATE, VARYING, ZERO, Expr, const, free_variables, rvar, var
from ..ir.func import Kind, Write, make, state
from ..ir.program import Program
from ..ir.simplify import apply, cast, eq, minimum, reinterpret, select
from ..ir.types import F64, I64, Op
from ..ir.walk import Transformer, outline

_DIGIT = 24  # bits
_FLOAT32_STEPS, _FLOAT64_STEPS = 12, 88  # from the largest number to the smallest, in digits


def _size(e: Expr) -> Expr:
    return apply(Op.ABS, cast(F64, e))


def _float32_remainder(a: Expr, b: Expr) -> Expr:
    """Between -b and b. The quotient's own rounding is made up for by the next step."""
    rest, inverse = a, 1 / b
    for k in reversed(range(_FLOAT32_STEPS)):
        scale = 2.0 ** (_DIGIT * k)
        rest -= apply(Op.ROUND, rest * (inverse * (1 / scale))) * (b * scale)
    return rest


def _float64_remainder(a: Expr, b: Expr) -> Expr:
    """The same, as a loop, since it has too many steps to compile one by one."""
    used = free_variables(a, b)
    a, b = (outline("remainder_part", e, None, used) for e in (a, b))
    here = [var(d) for d in range(len(used))]
    a, b = (e.func[[here[used.index(v)] for v in e.args]] for e in (a, b))
    divisor, exponent = b, (_FLOAT64_STEPS - 1 - rvar(0)) * _DIGIT
    for _ in range(3):  # No one float64 holds the whole power of two.
        part = minimum(exponent, 1000)
        divisor *= reinterpret(F64, cast(I64, part + 1023) * (1 << 52))
        exponent -= part
    head = reinterpret(F64, reinterpret(I64, divisor) & const(-1 << 27, I64))
    rest = state(F64, here)
    digit = apply(Op.TRUNC, rest / divisor)
    less = select(eq(digit, 0), rest, rest - digit * head - digit * (divisor - head))
    domain = [(ZERO, const(_FLOAT64_STEPS - 1))]
    loop = make(
        Kind.LOOP, "remainder", len(used), [F64], [a], domain, [Write(tuple(here), (less,))]
    )
    return loop[used]


def expand_remainders(program: Program) -> Program:
    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is not Op.FMOD or not e.mask & (VARYING | MEMORY):  # The driver has C's own.
            return None
        assert not e.mask & STATE, "only traced code has fmod, and it has no loops"
        a, b = map(_size, args)
        rest = (_float64_remainder if e.type == F64 else _float32_remainder)(a, b)
        rest = cast(e.type, select(rest < 0, rest + b, apply(Op.ABS, rest)))
        signed = select(args[0] < 0, -rest, rest)
        return select(a < b, args[0], signed)

    return program.map_roots(Transformer(on_expr=on_expr).func)
