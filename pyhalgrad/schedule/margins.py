"""Recognise the scatters that are the transposes of boundary conditions."""

from typing import NamedTuple

from ..ir.bounds import as_clamp
from ..ir.expr import Expr, free_variables
from ..ir.func import Box, Func, Kind
from ..ir.simplify import maximum, minimum
from ..ir.types import Op
from ..ir.walk import is_gather


class Margin(NamedTuple):
    """A write index that is its own variable from `low` to `high`, as a boundary condition's is."""

    variable: Expr
    low: Expr
    high: Expr
    is_clamp: bool  # what lies outside lands on the nearest edge


def _margin(index: Expr, domain: Box) -> Margin | None:
    is_clamp = index.op is not Op.SELECT
    parts = as_clamp(index if is_clamp else index.args[2])
    if not parts or parts[0].op is not Op.RVAR or free_variables(index) != [parts[0]]:
        return None
    r, low, high = parts
    if not is_clamp and (
        low is None or high is None or index.args[0] is not (r < low) | (r > high)
    ):
        return None
    if low is None:
        assert high is not None
        low = minimum(domain[r.attr][0], high)
    high = domain[r.attr][1] if high is None else high
    return None if is_gather(index) else Margin(r, low, maximum(high, low), is_clamp)


def margins(f: Func, gpu: bool = False) -> dict[int, Margin]:
    """If `f` is the transpose of a boundary condition, the dimensions that fold back.

    A GPU folds only clamps back, and leaves other boundaries to its atomic scatters.
    """
    if f.kind is not Kind.FOLD or f.attr is not Op.ADD or len(f.writes) != 1:
        return {}
    found = {d: _margin(i, f.domain) for d, i in enumerate(f.writes[0].index) if not f.is_pure(d)}
    valid = {d: margin for d, margin in found.items() if margin and (margin.is_clamp or not gpu)}
    is_all = len({m.variable for m in valid.values()}) == len(found) == len(f.domain)
    return valid if is_all else {}
