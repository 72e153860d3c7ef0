"""Types, text and uniform expressions in C."""

import math
from collections.abc import Sequence

from ..ir.expr import MEMORY, Expr
from ..ir.func import Argument, Computed
from ..ir.types import BOOL, F32, I32, LIBRARY, Op, Type, whole_limits
from ..schedule.plan import Local

_LOCALS = {
    Local.TILE: "at[{}]",
    Local.TASK: "task",
    Local.IS_WHOLE: "f->is_whole",
    Local.ENDS_PATCH: "!f->is_whole || is_last",
    Local.MEASURED: "*(int32_t *)s{}.raw.host",
    Local.OVERLAP: "overlap[{}]",
}
_TEMPLATES = {
    Op.ADD: "{0} + {1}", Op.SUB: "{0} - {1}", Op.MUL: "{0} * {1}", Op.NEG: "-{0}",
    Op.LT: "{0} < {1}", Op.LE: "{0} <= {1}", Op.EQ: "{0} == {1}", Op.OPAQUE: "{0}",
    Op.WRAP: "(int32_t){0}", Op.ROUNDED: "{0}", Op.WIDEN: "{0}",
    Op.AND: "{0} & {1}", Op.OR: "{0} | {1}", Op.XOR: "{0} ^ {1}", Op.NOT: "~{0}",
    Op.DIV: "phg_div({0}, {1})", Op.MOD: "phg_mod({0}, {1})", Op.ABS: "{0} < 0 ? -{0} : {0}",
    Op.MIN: "{0} < {1} || {0} != {0} ? {0} : {1}", Op.MAX: "{1} < {0} || {0} != {0} ? {0} : {1}",
    Op.SELECT: "{0} ? {1} : {2}", Op.SCRUB: "{0} == 0 ? 0 : {1}",
    Op.IS_NAN: "isnan({0}) != 0", Op.IS_FINITE: "isfinite({0}) != 0",
    Op.SHIFT_LEFT: "PHG_SHIFT({0}, (double){1})", Op.SHIFT_RIGHT: "PHG_SHIFT({0}, -(double){1})",
    Op.POPCOUNT: "__builtin_popcountll({bits})",
    Op.COUNT_LEADING_ZEROS: "{0} ? __builtin_clzll({bits}) - 64 + {width} : {width}",
    Op.COUNT_TRAILING_ZEROS: "{0} ? __builtin_ctzll({bits}) : {width}",
}  # fmt: skip

# To the left, by any count.
SHIFT = (
    "#define PHG_SHIFT(a, n) (n > 63 ? 0 : n >= 0 ? (uint64_t)(a) << (int)(n) "
    ": n < -63 ? ((a) + 0LL) >> 63 >> 1 : ((a) + 0LL) >> (int)-(n))"
)


def c_type(type: Type) -> str:
    if type.is_float:
        return {16: "_Float16", 32: "float", 64: "double"}[type.bits]
    return "bool" if type == BOOL else f"{'u' * (type.kind == 'u')}int{type.bits}_t"


def wide_type(type: Type) -> str:
    """Sizes are worked out in 64 bits, so that one too large is seen rather than wrapped."""
    return "int64_t" if type == I32 else c_type(type)


def type_code(type: Type) -> int:
    return 257 if type == BOOL else "iuf".index(type.kind) * 256 + type.bits


def c_string(text: str) -> str:
    safe = (chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03o}" for b in text.encode())
    return '"' + "".join(safe) + '"'


def literal(e: Expr) -> str:
    if not e.type.is_float:
        return f"({e.attr}{'ULL' if e.attr >= 1 << 63 else 'LL'})"
    if math.isfinite(e.attr):
        return f"(({c_type(e.type)}){e.attr.hex()})"
    return "NAN" if math.isnan(e.attr) else f"({'-' * (e.attr < 0)}INFINITY)"


def formula(e: Expr, args: Sequence[str]) -> str:
    op = e.op
    if op is Op.SIZE:
        return f"call->sizes[{e.attr.slot}]"
    if op is Op.TILE:
        return _LOCALS[e.attr[0]].format(e.attr[1])
    if op is Op.READ:
        origin = e.func.origin
        assert not e.mask & MEMORY, f"a size depends on an element of '{e.func.name}'"
        assert isinstance(origin, Argument | Computed)
        array = "&computed" if isinstance(origin, Computed) else "call->args"
        return f"*({c_type(e.type)} *){array}[{origin.position}]"
    if op is Op.CAST:
        if e.args[0].type.is_float and e.type.kind in "iu":
            through, low, high = whole_limits(e.args[0].type, e.type)
            return f"({c_type(through)})fmin(fmax({args[0]}, {low.hex()}), {high.hex()})"
        return f"({c_type(e.type)}){args[0]}"
    if op is Op.REINTERPRET:
        return f"((union {{ {c_type(e.args[0].type)} a; {c_type(e.type)} b; }}){{{args[0]}}}).b"
    if op in LIBRARY:
        return f"{'rint' if op is Op.ROUND else op}{'f' * (e.type == F32)}({', '.join(args)})"
    if e.type.is_float and op in (Op.DIV, Op.MOD):
        template = "{0} / {1}" if op is Op.DIV else "{0} - ({t})({1} * ({t})floor({0} / {1}))"
        return template.format(*args, t=c_type(e.type))
    if e.type == I32 and op is Op.DIV and e.args[1].op is Op.CONST:
        k = e.args[1].attr
        if k > 0 and k.bit_count() == 1:
            return f"{args[0]} >> {k.bit_length() - 1}"
    if not e.type.is_float and op in (Op.MIN, Op.MAX):
        return "{0} {order} {1} ? {0} : {1}".format(*args, order="<" if op is Op.MIN else ">")
    if e.type == Type("u", 64) and op in (Op.DIV, Op.MOD):
        return f"{args[1]} ? {args[0]} {'/' if op is Op.DIV else '%'} {args[1]} : 0"
    if op is Op.NOT and e.type == BOOL:
        return f"!{args[0]}"
    return _TEMPLATES[op].format(*args, bits=f"(uint{e.type.bits}_t){args[0]}", width=e.type.bits)
