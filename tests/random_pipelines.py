"""Random Halide pipelines, each fixed by its seed."""

import random

import halide as hl
import numpy as np

x, y, c = hl.vars("x y c")
BOUNDARIES = ["repeat_edge"] * 3 + ["repeat_image", "mirror_image", "mirror_interior", "constant"]
TAPS = 3


class RandomPipeline:
    """Inputs: two images, a guide that indices come from, taps, a gain, a count and labels.

    Every Func is `[x, y]` or `[x, y, c]`, is defined everywhere, and has values of order 1. With
    `is_linear`, the output is linear in the two images.
    """

    def __init__(self, seed, bits=64, is_linear=False, lengths=(1, 2, 2, 3, 3, 4)):
        self.rng, self.type, self.is_linear = random.Random(seed), hl.Float(bits), is_linear
        self.channels = self.pick(0, 0, 0, 0, 0, 0, 1, 2, 3, 3, 4, 5, 6)
        self.wraps = False  # Stock Halide leaves the overflow of an int32 undefined.
        self.rest = (c,) if self.channels else ()
        a, b = (hl.ImageParam(self.type, 2 + len(self.rest), name) for name in "ab")
        guide, self.taps = hl.ImageParam(self.type, 2, "guide"), hl.ImageParam(self.type, 1, "taps")
        self.gain, self.count = hl.Param(self.type, "gain"), hl.Param(hl.Int(32), "count")
        labels = hl.ImageParam(hl.Int(32), 2, "labels")
        self.inputs = [a, b, guide, self.taps, self.gain, self.count, labels]
        self.labels = hl.BoundaryConditions.repeat_edge(labels)
        self.width, self.height = a.width(), a.height()
        self.guide = hl.BoundaryConditions.repeat_edge(guide)
        self.funcs = [self.bounded(b), self.bounded(a)]
        kinds = [stage for stage in STAGES if not (is_linear and stage in NONLINEAR)]
        self.stages = [self.pick(*kinds) for _ in range(self.pick(*lengths))]
        for stage in self.stages:
            self.funcs.append(stage(self))
        value = self.funcs[-1][self.at(x, y)]
        other = self.pick(*self.funcs)[self.at(x, y)]
        self.output = self.define(value + self.curved(other * value, other) / 2)

    def arguments(self, height, width, seed=0):
        """The differentiable arguments, and the rest. The guide stays off multiples of 1/4."""
        rng, shape = np.random.default_rng(seed), (height, width)
        a, b = rng.uniform(-1, 1, (2, *shape, *[self.channels] * bool(self.channels)))
        guide = (rng.integers(0, 4, shape) + rng.uniform(0.1, 0.9, shape)) / 4
        fixed = int(rng.integers(0, 4)), rng.integers(-2, 11, shape, np.int32)
        return [a, b, guide, rng.uniform(-1, 1, TAPS), np.float64(0.625)], fixed

    def curved(self, value, straight):
        return straight if self.is_linear else value

    def pick(self, *options):
        return self.rng.choice(options)

    def small(self):
        return self.rng.randint(-3, 3)

    def number(self, value):
        return hl.cast(self.type, value)

    def at(self, i, j):
        return (i, j, *self.rest)

    def define(self, value):
        f = hl.Func()
        f[self.at(x, y)] = value
        return f.compute_root()  # Inlined, Halide's JIT would repeat each update for every pixel.

    def bounded(self, f):
        kind, box = self.pick(*BOUNDARIES), [(0, self.width), (0, self.height)]
        box = [hl.Range(*ends) for ends in box]
        f = self.define(f[self.at(x, y)])
        if kind == "constant":
            return hl.BoundaryConditions.constant_exterior(
                f, self.gain * self.curved(self.pick(0, 0.5), 0), box
            )
        return getattr(hl.BoundaryConditions, kind)(f, box)

    def source(self):
        return self.pick(self.funcs[-1], self.funcs[-1], *self.funcs)

    def level(self, i, j):
        """0 to 3, from the data."""
        return hl.clamp(hl.i32(self.guide[i, j] * 4), 0, 3)

    def label(self, i, j):
        """0 to 7, from an array of integers."""
        if self.pick(0, 1):
            return hl.clamp(self.labels[i, j], 0, 7)
        return self.hashed(self.labels[i, j], 1) % 8

    def hashed(self, i, j):
        self.wraps = True
        return (i * 973856093) ^ (j * 1019349663 + self.count)

    def position(self, v, other, extent):
        """A float32 that often lands on a whole number, where its last bit decides the pixel."""
        u, w = hl.f32(v), hl.f32(other)
        return self.pick(
            lambda: u * (1 + w / extent),
            lambda: u * hl.f32(0.7) + w * hl.f32(0.1),
            lambda: (u + 0.5) * hl.f32(self.count + 1) / 3 - 0.5,
            lambda: u * hl.f32(hl.clamp(self.gain, -2, 2)) * hl.f32(0.8) - w * hl.f32(0.2),
        )()

    def index(self, v, other, extent):
        k, s = self.small(), self.pick(2, 2, 3)
        return self.pick(
            *[lambda: v] * 5,
            *[lambda: v + k] * 5,
            lambda: k - v,
            lambda: extent - 1 - v,
            lambda: s * v + k,
            lambda: k - s * v,
            lambda: (v + k) // s,
            lambda: (k - v) // s,
            lambda: (v + k) % s,
            lambda: v // s * s + k,
            lambda: v // 2 - 1 + 2 * (v % 2),
            lambda: (2 * v + k) // 3,
            lambda: (v + k) % extent,
            lambda: v + self.count,
            lambda: v * self.count,
            lambda: v // (self.count + 1),
            lambda: hl.i32(k),
            lambda: other + k,
            lambda: v + other // s,
            lambda: v - other % s,
            lambda: hl.clamp(v + k, 0, extent - 1),
            lambda: hl.clamp(s * v + k, 1, 4),
            lambda: hl.min(v, k + 2),
            lambda: hl.max(v - 1, other),
            lambda: hl.i32(hl.abs(v - k)),
            lambda: v * v % 5,
            lambda: self.pick(v >> 1, hl.clamp(v >> self.count, -4, extent + 4)),
            lambda: self.pick(v & 3, hl.clamp(self.pick(v ^ 1, v & -2, v ^ 2), -4, extent + 4)),
            lambda: v + self.level(self.pick(0, *self.rest, *self.rest), 0),
            lambda: (
                v
                - hl.clamp(
                    hl.i32(self.taps[self.pick(1, *self.rest, *self.rest) % TAPS] * 3), -2, 2
                )
            ),
            lambda: hl.select(v % 2 == 0, v + 1, v - 1),
            lambda: hl.i32(hl.floor(v * 0.75)),
            lambda: v + self.level(v, other) - 1,
            lambda: self.level(v, other),
            lambda: self.label(v, other),
            lambda: self.hashed(v, other) % extent,
            lambda: hl.i32(hl.floor(self.position(v, other, extent))),
        )()

    def read(self, i=x, j=y):
        place = self.index(i, j, self.width), self.index(j, i, self.height)
        channel = [self.pick(c, c, c, 0, self.channels - 1 - c) for _ in self.rest]
        return self.source()[(*place, *channel)]

    def near(self, i=x, j=y):
        return self.source()[self.at(i, j)]

    def condition(self, i, j):
        k = self.small()
        return self.pick(
            lambda: self.guide[i, j] > 0.5,
            lambda: (i + j) % 2 == 0,
            lambda: i <= j + k,
            lambda: i + k < self.width,
            lambda: (i > k) & (j != 1),
        )()

    def mix(self, u, v, i=x, j=y):
        straight = [
            lambda: (u + v) / 2,
            lambda: u * self.gain - v / 2,
            lambda: hl.lerp(u, v, self.guide[i, j]),
            lambda: hl.select(self.condition(i, j), u, v / 2),
        ]
        curved = [
            lambda: u * v,
            lambda: hl.sin(u + 2 * v),
            lambda: u / (1 + v * v),
            lambda: hl.tanh(u) * hl.exp(-v * v),
            lambda: hl.sqrt(u * u + 1) - v / 2,
            lambda: hl.max(u, v / 2 + 0.125),
            lambda: hl.select(self.condition(i, j), u, v * v),
            lambda: hl.select(self.guide[i, j] > 0.5, u * hl.sqrt(self.guide[i, j] - 0.5), v),
        ]
        return self.pick(*straight, *self.curved(curved, []))()

    def window(self):
        """An RDom of two variables, perhaps empty, perhaps with a predicate."""
        extents = [self.pick(1, 2, 3, 5, self.count, self.count + 1) for _ in "xy"]
        r = hl.RDom([(self.pick(0, 0, -1, 1, -self.count), n) for n in extents])
        if self.pick(0, 0, 1):
            r.where(self.pick(self.condition(x + r.x, y + r.y), r.x * r.x + r.y * r.y < 3))
        return r

    def everywhere(self):
        r = hl.RDom([(0, self.width), (0, self.height)])
        if self.pick(0, 0, 1):
            r.where(self.condition(r.x, r.y))
        return r

    def combine(self, f, at, value, *kinds):
        kind = self.pick(*self.curved(kinds, [k for k in kinds if k in ("add", "overwrite")]))
        f[at] = {
            "add": lambda: f[at] + value / 4,
            "subtract": lambda: f[at] - value / 4,
            "max": lambda: hl.max(f[at], value),
            "min": lambda: hl.min(value, f[at]),
            "product": lambda: f[at] * hl.cos(value),
            "overwrite": lambda: value,
            "recur": lambda: hl.sin(f[at] / 2 + value),
        }[kind]()
        return f

    def start(self):
        return self.define(
            self.pick(self.number(self.curved(0.25, 0)), self.number(0), self.near())
        )

    def pointwise(self):
        return self.define(self.mix(self.read(), self.read()))

    def stencil(self):
        f, s = self.source(), self.pick(1, 1, 2)
        taps = (f[self.at(s * x + self.small(), y + self.small())] * self.taps[k] for k in range(3))
        return self.define(sum(taps) / 2)

    def boundary(self):
        return self.bounded(self.pointwise())

    def interpolate(self):
        f, position = self.source(), x + self.guide[x, y] * 4 - 2
        i = hl.clamp(hl.i32(hl.floor(position)), -2, self.width + 1)
        return self.define(hl.lerp(f[self.at(i, y)], f[self.at(i + 1, y)], position - i))

    def reduction(self):
        r = self.window()
        i = self.pick(x + r.x, x - r.x, 2 * x + r.x, x + 2 * r.x, (x + r.x) // 2, 3 * x - r.x, r.x)
        value = self.pick(self.near, self.near, self.read)(i, y + r.y)
        value *= self.pick(1, self.taps[r.x % TAPS], self.curved(self.near(), 1))
        kinds = ["add"] * 4 + ["subtract", "max", "min", "product", "recur", "overwrite"]
        return self.combine(self.start(), self.at(x, y), value + 0 * r.x, *kinds)

    def weighted(self):
        """A window whose weights depend on the pixels, and may be the same from either end."""
        f, n, table = self.source(), self.pick(2, 2, self.count), hl.Func()
        r = hl.RDom([(-n, 2 * n + self.pick(1, 1, 0)), (-1, 3)])
        table[x] = self.gain * self.pick(x * x, hl.f32(x) ** 2, hl.abs(x), x) / 4
        value = f[self.at(x + r.x, y + r.y)]
        gap = value - self.pick(f, f, self.source())[self.at(x, y)]
        weight = hl.exp(-self.pick(gap * gap, (gap / 2) ** 2, gap * value) * self.gain - table[r.x])
        return self.define(hl.sum(weight * value) / (1 + hl.sum(weight)))

    def bank(self):
        """Several filters of one image, each with its own taps, and then a mixture of them."""
        z, f, filters = hl.Var("z"), self.source(), hl.Func().compute_root()
        r = self.pick(self.window(), hl.RDom([(-1, 3), (-1, 3)]))
        tap = self.taps[(r.x + 2 * r.y + z) % TAPS]
        filters[(x, y, z, *self.rest)] = hl.sum(tap * f[self.at(x + r.x, y + r.y)]) / 4
        k = hl.RDom([(0, self.pick(5, 8, self.count + 1))])
        term = filters[(x, y, k.x, *self.rest)]
        return self.define(hl.sum(self.curved(hl.sin(term + k.x), term / (k.x + 1))) / 4)

    def offsets(self):
        """Taps at places that a table or a parameter gives, as in a motion blur."""
        r, table = hl.RDom([(-2, self.pick(5, 9, self.count + 1))]), hl.Func()
        table[x] = hl.clamp(hl.i32(self.taps[x % TAPS] * 4), -3, 2)
        moves = table[r.x], table[-r.x], hl.i32(hl.floor(r.x * hl.clamp(self.gain, -1, 1))), r.x, 0
        value = self.source()[self.at(x + self.pick(*moves), y - self.pick(*moves))]
        return self.define(hl.sum(self.taps[(r.x + 1) % TAPS] * value) / 4)

    def statistic(self):
        """A mean or an extreme of a row, a column or the whole image."""
        r, rows = hl.RDom([(0, self.width), (0, self.height)]), hl.RDom([(0, self.height)])
        columns, f = hl.RDom([(0, self.width)]), hl.Func()
        at, value, count = self.pick(
            (self.rest, self.near(r.x, r.y), self.width * self.height),
            ((x, *self.rest), self.near(x, rows.x), self.height),
            ((y, *self.rest), self.near(columns.x, y), self.width),
        )
        curved = [lambda: hl.sum(value * value) / count, lambda: hl.maximum(value)]
        f[at] = self.pick(*self.curved(curved, [lambda: hl.sum(value) / count]))()
        return self.define(self.mix(self.near(), f.compute_root()[at]))

    def scatter(self):
        r = self.everywhere()
        at = self.at(self.index(r.x, r.y, self.width), self.index(r.y, r.x, self.height))
        kinds = ["add"] * 3 + ["max", "overwrite", "overwrite", "recur"]
        value = self.mix(self.near(r.x, r.y), self.near(r.x, r.y), r.x, r.y)
        f = self.combine(self.start(), at, value, *kinds)
        total = f[self.at(x, y)]
        return self.define(self.curved(total / hl.sqrt(1 + total**2), total))

    def pool(self):
        """The mean over each label, read back at each pixel."""
        r, sums = self.everywhere(), hl.Func().compute_root()
        sums[(x, *self.rest)] = self.number(0)
        sums[(self.label(r.x, r.y), *self.rest)] += self.near(r.x, r.y)
        return self.define(sums[(self.label(x, y), *self.rest)] * 4 / (self.width * self.height))

    def resample(self):
        """Linear interpolation at positions that are worked out in float32."""
        f, u = self.source(), self.position(x, y, self.height)
        i, share = hl.i32(hl.floor(u)), self.number(u - hl.floor(u))
        return self.define(hl.lerp(f[self.at(i, y)], f[self.at(i + 1, y)], share))

    def warp(self):
        """Bilinear sampling where the guide says, perhaps with the channels moved round."""
        f, u, v = self.source(), self.guide[x, y] * 4 - 2, 1 - self.guide[x + 1, y] * 4
        i, j = (p + hl.clamp(hl.i32(hl.floor(d)), -3, 3) for p, d in ((x, u), (y, v)))
        rest = [self.pick(c, c, (c + 1) % self.channels) for _ in self.rest]
        rows = [
            hl.lerp(f[(i, n, *rest)], f[(i + 1, n, *rest)], u - hl.floor(u)) for n in (j, j + 1)
        ]
        return self.define(hl.lerp(*rows, v - hl.floor(v)))

    def splat(self):
        """A histogram for each cell of a coarse grid, read back at each pixel's own level."""
        z, s = hl.Var("z"), self.pick(1, 2, 4)
        r, grid = hl.RDom([(0, s), (0, s)]), hl.Func().compute_root()
        i, j = x * s + r.x - s // 2, y * s + r.y
        grid[(x, y, z, *self.rest)] = self.number(0)
        grid[(x, y, self.level(i, j), *self.rest)] += self.near(i, j) / s
        return self.define(grid[(x // s, y // s, self.level(x, y), *self.rest)])

    def in_place(self):
        f = self.define(self.near())
        for _ in range(self.pick(1, 2)):
            k, m = self.pick(0, 1, 2, self.width - 1), self.small()
            i, j, u, v = self.pick((x, y, x, y), (k, y, m, y), (x, k, x, m), (k, m, m, k))
            i, j, u, v = (hl.i32(n) if isinstance(n, int) else n for n in (i, j, u, v))
            f[self.at(i, j)] = self.mix(f[self.at(u, v)], self.near(i, j), i, j)
        return f

    def scan(self):
        f, along_x = self.start(), self.pick(True, False)
        extent, first = self.width if along_x else self.height, self.pick(0, 1)
        r = hl.RDom([(first, extent - first)])
        if not self.pick(0, 1, 1, 1):
            r.where(self.condition(r.x, y) if along_x else self.condition(x, r.x))
        step = self.pick(1, 1, -1, -1, 2)
        here = r.x * step if step > 0 else extent - 1 - r.x

        def line(i):
            return (i, y) if along_x else (x, i)

        back = self.pick(here - step, here - step, here - 2 * step, here + 1, here // 2)
        back = self.pick(back, back, back, hl.max(back, 0), here - self.level(*line(here)))
        earlier = f[self.at(*line(back))] * self.pick(0.5, self.gain, self.guide[line(here)] / 2)
        earlier += self.pick(0, f[self.at(*line(here))] / 4, f[self.at(*line(here - 2))] / 4)
        value = earlier + self.near(*line(here)) / 2
        f[self.at(*line(here))] = self.pick(value, value, self.curved(hl.sin(value), value))
        return f

    def sweep(self):
        """A recurrence over two variables, or repeated passes along one."""
        f, r = self.start(), self.everywhere()
        if self.pick(0, 1):
            r = hl.RDom([(0, self.width), (0, self.count)])
            at, one, other = (r.x, y), (r.x - 1, y), (r.x + 1, y)
        else:
            i, j = self.pick((r.x, r.y), (self.width - 1 - r.x, r.y))
            at, one, other = (i, j), (i - 1, j), (i + self.pick(0, 1), j - 1)
        first = self.curved(hl.sin(f[self.at(*one)]), f[self.at(*one)])
        f[self.at(*at)] = (first + f[self.at(*other)] + self.near(*at)) / 3
        return f

    def tuples(self):
        f, at = self.define((self.near(), self.near())), self.at(x, y)
        if self.pick(0, 1):
            r = self.window()
            (u, v), term = (f[at][0], f[at][1]), self.near(x + r.x, y + r.y) / 4
            f[at] = self.pick((u + term, v + term * term), (v + term, u * hl.cos(term)))
        else:
            r = hl.RDom([(1, self.width - 1)])
            u, v = (f[self.at(r.x - 1, y)][k] for k in (0, 1))
            f[self.at(r.x, y)] = (hl.sin(v) / 2 + self.near(r.x, y), u * self.gain)
        return self.define(self.mix(f[at][0], f[at][1]))

    def argmax(self):
        r = hl.RDom([(-1, 3)])
        best = self.pick(hl.argmax, hl.argmin)(self.guide[x + r.x, y])
        return self.define(self.near(x + hl.clamp(best[0], -1, 1), y) * best[1])


STAGES = [
    getattr(RandomPipeline, name)
    for name in ["pointwise", "reduction", "scan", "scatter"] * 2
    + ["stencil", "boundary", "interpolate", "reduction", "statistic", "splat", "in_place"]
    + ["sweep", "tuples", "argmax", "weighted", "bank", "offsets", "pool", "resample", "warp"]
]
NONLINEAR = [RandomPipeline.tuples, RandomPipeline.weighted]
