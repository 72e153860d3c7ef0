"""What the backward half of a long chain of stencils keeps of the forward half.

Placement decides one Func at a time, and each by itself is cheap to compute again. Along a chain
that would repeat every earlier round, with ever wider halos. So what to keep there is settled
beforehand, as a minimum cut between the inputs and the cotangents' reads.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ..ir.expr import VARS, Expr
from ..ir.func import Func
from ..ir.types import Op
from ..ir.walk import producers

SHALLOW = 6  # stencils in a row, which a tile can compute again with a narrow halo
_REPEATED = 30  # how many times its own cost a link is taken to have
_UNITS = 1 << 20  # of the largest cost. Capacities are int32.


def moves(read: Expr) -> bool:
    """Whether a read is of some other point than its reader's own."""
    return any(i.mask & VARS and i.op not in (Op.VAR, Op.RVAR) for i in read.args)


def depths(order: Sequence[Func], reads: Callable[[Func], Iterable[Expr]]) -> dict[Func, int]:
    """The longest chain of stencils that leads to each Func. `order` has producers first."""
    depth: dict[Func, int] = {}
    for f in order:
        depth[f] = max((depth[read.func] + moves(read) for read in reads(f)), default=0)
    return depth


def adjoints(order: Sequence[Func]) -> set[Func]:
    """The Funcs that reverse mode made, and all that depend on them."""
    found: set[Func] = set()
    for f in order:
        if f.is_adjoint or not found.isdisjoint(producers(f)):
            found.add(f)
    return found


def checkpoints(
    depth: Mapping[Func, int],
    links: set[Func],
    backward: set[Func],
    computing: Callable[[Func], float],
    keeping: Callable[[Func], float],
) -> set[Func]:
    """The deep forward Funcs to store, for the least cost of keeping them and computing the rest.

    To compute one of the `links` again widens every earlier halo. In the graph, each Func is
    two nodes, "computed again" and "needed", and a cut between the two keeps it.
    """
    forward = [f for f in depth if f not in backward and not f.is_input]
    wanted = {p for f in backward for p in producers(f) if p not in backward and not p.is_input}
    if not any(depth[f] > SHALLOW for f in wanted):
        return set()
    from scipy import sparse  # It is slow to import, and few programs get this far.
    from scipy.sparse import csgraph

    source, sink, again = 0, 1, {f: 2 + 2 * i for i, f in enumerate(forward)}
    edges = {(again[f] + 1, sink): np.inf for f in wanted}
    for f, node in again.items():
        edges[source, node] = computing(f) * (_REPEATED if f in links else 1)
        edges[node, node + 1] = keeping(f)
        edges |= {(again[p] + 1, node): np.inf for p in producers(f) if p in again}
    costs = np.array(list(edges.values()))
    scaled = np.minimum(costs * (_UNITS / max(costs[np.isfinite(costs)].max(), 1)), 1 << 29)
    ends = np.array(list(edges), np.int32).T
    graph = sparse.csr_array((scaled.astype(np.int32) + 1, tuple(ends)), (2 + 2 * len(again),) * 2)
    room = graph - csgraph.maximum_flow(graph, source, sink).flow
    late = set(csgraph.breadth_first_order((room > 0).T, sink, return_predecessors=False))
    return {f for f, n in again.items() if n + 1 in late and n not in late and depth[f] > 1}
