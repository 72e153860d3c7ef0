"""The simplifier, the prover and bounds analysis, against plain integer arithmetic."""

import operator
import random

import numpy as np
import pytest

from pyhalgrad.ad.rules import TANGENT_RULES
from pyhalgrad.ir.bounds import Intervals
from pyhalgrad.ir.expr import TRUE, const, rvar, var
from pyhalgrad.ir.func import Blank, Kind, Write, define, make, scalar, state
from pyhalgrad.ir.printer import show
from pyhalgrad.ir.semantics import compute
from pyhalgrad.ir.simplify import apply, eq, maximum, minimum, select
from pyhalgrad.ir.types import F32, F64, LIBRARY, ROUNDINGS, Op
from pyhalgrad.ir.verify import verify
from pyhalgrad.ir.walk import nodes, substitute

X, Y = var(0), var(1)
GRID = dict(zip((X, Y), np.mgrid[-9:10, -4:13].astype(np.int32), strict=True))
BINARY = [
    *[(f, f) for f in (operator.add, operator.add, operator.sub, operator.mul)],
    (minimum, np.minimum),
    (maximum, np.maximum),
]


def evaluate(root, known):
    known = dict(known)
    for e in nodes([root]):
        if e.op is Op.CONST:
            known[e] = np.asarray(e.attr, e.type.dtype)
        elif e not in known:
            known[e] = compute(e.op, e.type, *map(known.get, e.args))
    return known[root]


def random_index(rng, depth):
    """An expression, built through the simplifier, and its values, computed without it."""
    k = rng.randint(-4, 4)
    if not depth:
        return rng.choice([(X, GRID[X]), (Y, GRID[Y]), (const(k), GRID[X] * 0 + k)])
    (a, u), (b, v) = (random_index(rng, rng.randrange(depth)) for _ in "ab")
    ours, theirs = rng.choice(BINARY)
    n = abs(k) + 1
    return rng.choice(
        [
            *[lambda: (ours(a, b), theirs(u, v))] * 4,
            lambda: (a * k + b, u * k + v),
            lambda: ((a + k) // n, (u + k) // n),
            lambda: (a % n, u % n),
            lambda: (a & const(k), u & k),
            lambda: (a | const(k), u | k),
            lambda: (apply(Op.XOR, a, b), u ^ v),
            lambda: (apply(Op.XOR, const(k), a), k ^ u),
            lambda: (apply(Op.SHIFT_RIGHT, a, b % 3), u >> v % 3),
            lambda: (apply(Op.SHIFT_LEFT, a, b % 3), u << v % 3),
            lambda: (apply(Op.ABS, a), abs(u)),
            lambda: (select((a < b) | eq(a, k), a, b + 1), np.where((u < v) | (u == k), u, v + 1)),
            lambda: (select(~(a <= k), b, a), np.where(u > k, v, u)),
        ]
    )()


@pytest.mark.parametrize("seed", range(10))
def test_simplified_indices_keep_their_values_and_lie_in_their_bounds(seed):
    rng = random.Random(seed)
    for _ in range(200):
        e, values = random_index(rng, 6)
        assert (evaluate(e, GRID) == values).all(), show(e)
        low, high = Intervals({X: (const(-9), const(9)), Y: (const(-4), const(12))}).bounded(e)
        assert max(low.attr, e.range[0]) <= values.min(), show(e)
        assert values.max() <= min(high.attr, e.range[1]), show(e)


def test_equal_sums_are_one_node():
    assert (X + 2) * 3 - Y - X is 6 - (Y - X * 2)
    assert (X * 4 + 6) // 2 is X * 2 + 3
    assert (minimum(X, Y) <= maximum(X, 0)) is TRUE


@pytest.mark.parametrize("op", TANGENT_RULES)
def test_each_tangent_rule_matches_differences(op):
    rules = TANGENT_RULES[op]
    operands = [scalar(name, F64, Blank(name))[()] for name in "ab"[: len(rules)]]
    point = dict(zip(operands, np.array([1.7 if op is Op.ACOSH else 0.7, 0.3]), strict=False))
    y = apply(op, *operands)
    for rule, x in zip(rules, operands, strict=True):
        up, down = (evaluate(y, point | {x: point[x] + step}) for step in (1e-6, -1e-6))
        slope = evaluate(rule(y, *operands, const(1, F64)), point)
        assert slope == pytest.approx((up - down) / 2e-6, rel=1e-7, abs=1e-9)


def test_every_smooth_library_function_has_a_rule():
    assert TANGENT_RULES.keys() >= LIBRARY - ROUNDINGS


def test_depth_is_no_limit():
    a, b = (scalar(name, F32, Blank(name))[()] for name in "ab")
    chains = [a, b]
    for _ in range(5000):
        chains = [apply(Op.COS, e) for e in chains]
    assert substitute(chains[0], {a: b}) is chains[1]


@pytest.mark.parametrize(
    "f",
    [
        define("stray", 1, Y),
        make(Kind.LOOP, "stray", 1, [X.type], [X], [(X, X)], [Write((rvar(0),), (const(1),))]),
        make(Kind.LOOP, "stray", 1, [X.type], [X], [], [Write((const(0),), (state(X.type, [X]),))]),
    ],
)
def test_the_verifier_names_a_malformed_func(f):
    with pytest.raises(AssertionError, match="'stray'"):
        verify([f])
