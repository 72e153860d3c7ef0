"""Shorthand for writing cases. A case takes an Inputs and returns (output Func, its extents)."""

import halide as hl
import numpy as np
from pipelines import define, x, y

z, k = hl.vars("z k")
W, H = 13, 11
BC = hl.BoundaryConditions


class Inputs:
    """Hands out a case's inputs at one precision, and remembers their values."""

    def __init__(self, bits):
        self.type, self.dtype = hl.Float(bits), np.dtype(f"float{bits}")
        self.handles, self.values = [], {}
        self.rng = np.random.default_rng(1)
        self.ones = False  # use a cotangent of ones instead of a random one
        self.want = None  # exact gradients, where differences cannot give them

    def const(self, value):
        return hl.cast(self.type, value)

    def buffer(self, name, *extents, lo=0.2, hi=0.9, data=None):
        data = self.rng.uniform(lo, hi, extents[::-1]) if data is None else data
        array = np.array(data, np.float32).astype(self.dtype)
        return self._keep(hl.ImageParam(self.type, array.ndim, name), name, array)

    def param(self, name, value):
        return self._keep(hl.Param(self.type, name), name, float(np.float32(value)))

    def integer(self, name, value):
        return self._keep(hl.Param(hl.Int(32), name), name, value)

    def _keep(self, handle, name, value):
        self.handles.append(handle)
        self.values[name] = value
        return handle


class Cases(dict):
    """One file's cases, by name."""

    def add(self, build):
        self[build.__name__] = build

    def pointwise(self, name, formula):
        """A formula of one or two images with values in (0.2, 0.9)."""

        def build(c):
            names = "ab"[: formula.__code__.co_argcount]
            return define(formula(*[c.buffer(n, W, H)[x, y] for n in names])), (W, H)

        self[name] = build

    def at_points(self, name, formula, *points, want=None):
        """A formula at chosen points, such as kinks and poles."""

        def build(c):
            c.ones, c.want = True, want
            operands = [c.buffer(n, data=p)[x] for n, p in zip("ab", points, strict=False)]
            return define(formula(*operands), x), (len(points[0]),)

        self[name] = build

    def reads(self, name, access, ins=(W, H), outs=(W, H)):
        """An index pattern: the output is the square of what `access` reads."""

        def build(c):
            value = access(c.buffer("a", *ins))
            return define(value * value, *(x, y, z)[: len(outs)]), outs

        self[name] = build


def cropped(func):
    """A pure copy, so that updates of `func` may reach outside the output."""
    at = (x, y, z, k)[: func.dimensions()]
    return define(func[at], *at)


def rdom(*ranges):
    """Each range is an extent, or a (min, extent) pair."""
    return hl.RDom([(0, r) if isinstance(r, int) else r for r in ranges])


def like(expr, value):
    return hl.cast(expr.type(), value)
