"""A quick, incomplete prover for integer inequalities. A failed proof only costs speed."""

from .expr import Expr, Form, combine
from .types import Op

_STEPS = 48  # enough for nested clamps, and keeps a hopeless search short


def is_nonnegative(form: Form) -> bool:
    return _search(form, [_STEPS])


def is_at_most(a: Expr, b: Expr) -> bool:
    return a is b or is_nonnegative(combine(b.form, a.form, -1))


def _search(form: Form, budget: list[int]) -> bool:
    terms, constant = form
    least = most = float(constant)
    for atom, count in terms.items():
        least += count * atom.range[count < 0]
        most += count * atom.range[count > 0]
    budget[0] -= 1
    if least >= 0 or most < 0 or budget[0] < 0:
        return least >= 0
    choices = [atom for atom in terms if atom.op in (Op.MIN, Op.MAX, Op.SELECT)]
    if choices:
        # Opening the deepest first lets what is inside it cancel against the other terms.
        atom = max(choices, key=lambda a: (a.depth, _needs_both(a, terms[a]), a.digest))
        rest = combine(form, atom.form, -terms[atom])
        cases = (_search(combine(rest, a.form, terms[atom]), budget) for a in atom.args[-2:])
        return all(cases) if _needs_both(atom, terms[atom]) else any(cases)
    quotients = [a for a in terms if a.op is Op.DIV and a.args[1].op is Op.CONST]
    if not quotients:
        return False
    # k * (a / k) lies in [a - k + 1, a], and k * e > -k is enough for an integer e.
    atom = max(quotients, key=lambda a: (a.depth, a.digest))
    count, k = terms[atom], atom.args[1].attr
    scaled = combine(({}, (k - 1) * (1 - max(count, 0))), combine(form, atom.form, -count), k)
    return k > 0 and _search(combine(scaled, atom.args[0].form, count), budget)


def _needs_both(atom: Expr, count: int) -> bool:
    return atom.op is Op.SELECT or (atom.op is Op.MIN) == (count > 0)
