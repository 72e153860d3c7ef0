"""Gathers, scatters, and inputs of each kind."""

import halide as hl
import pytest
from pipelines import define, x, y

from .cases import BC, Cases, H, W, k, rdom, z
from .check import check

CASES = Cases()


# Gathers


@CASES.add
def warp_bilinear(c):
    a = BC.repeat_edge(c.buffer("a", W, H))
    u = x + c.buffer("u", W, H, lo=-2, hi=2)[x, y]
    v = y + c.buffer("v", W, H, lo=-2, hi=2)[x, y]
    i = hl.clamp(hl.i32(hl.floor(u)), -3, W + 2)
    j = hl.clamp(hl.i32(hl.floor(v)), -3, H + 2)
    s = u - hl.floor(u)
    t = v - hl.floor(v)
    return define(
        hl.lerp(hl.lerp(a[i, j], a[i + 1, j], s), hl.lerp(a[i, j + 1], a[i + 1, j + 1], s), t)
    ), (W, H)


@CASES.add
def warp_bilinear_bc_only(c):
    a = BC.repeat_edge(c.buffer("a", W, H))
    u = x + c.buffer("u", W, H, lo=-2, hi=2)[x, y]
    i = hl.i32(hl.floor(u))
    return define(hl.lerp(a[i, y], a[i + 1, y], u - i)), (W, H)


@CASES.add
def warp_1d_clamped(c):
    a = c.buffer("a", W, H)
    u = x + c.buffer("u", W, H, lo=-2, hi=2)[x, y]
    i = hl.clamp(hl.i32(hl.floor(u)), 0, W - 2)
    return define(hl.lerp(a[i, y], a[i + 1, y], u - i)), (W, H)


@CASES.add
def lut_lerp(c):
    table = c.buffer("lut", 8)
    v = c.buffer("a", W, H)[x, y] * 7
    i = hl.clamp(hl.i32(v), 0, 6)
    return define(hl.lerp(table[i], table[i + 1], v - i)), (W, H)


@CASES.add
def lut_nearest(c):
    table = c.buffer("lut", 8)
    v = c.buffer("a", W, H)[x, y] * 7
    return define(table[hl.clamp(hl.i32(v + 0.5), 0, 7)]), (W, H)


@CASES.add
def lut_per_row(c):
    table = c.buffer("lut", 8, H)
    v = c.buffer("a", W, H)[x, y] * 7
    i = hl.clamp(hl.i32(v), 0, 6)
    return define(hl.lerp(table[i, y], table[i + 1, y], v - i)), (W, H)


@CASES.add
def lut_unsafe_promise_clamped(c):
    table = c.buffer("lut", 8)
    v = c.buffer("a", W, H)[x, y] * 7
    i = hl.unsafe_promise_clamped(hl.i32(v), 0, 6)
    return define(hl.lerp(table[i], table[i + 1], v - i)), (W, H)


@CASES.add
def slice_grid_div4(c):
    g = c.buffer("grid", 4, 3, 5)
    u = c.buffer("a", W, H)[x, y] * 4
    i = hl.clamp(hl.i32(u), 0, 3)
    return define(hl.lerp(g[x // 4, y // 4, i], g[x // 4, y // 4, i + 1], u - i)), (W, H)


@CASES.add
def slice_grid_trilinear(c):
    g = c.buffer("grid", 5, 4, 5)
    u = c.buffer("a", W, H)[x, y] * 4
    i = hl.clamp(hl.i32(u), 0, 3)
    s = c.const(x % 4) / 4
    t = c.const(y % 4) / 4

    def plane(j):
        above = hl.lerp(g[x // 4, y // 4, j], g[x // 4 + 1, y // 4, j], s)
        below = hl.lerp(g[x // 4, y // 4 + 1, j], g[x // 4 + 1, y // 4 + 1, j], s)
        return hl.lerp(above, below, t)

    return define(hl.lerp(plane(i), plane(i + 1), u - i)), (W, H)


@CASES.add
def gather_with_shifted_index(c):
    g = c.buffer("grid", W + 1, 4)
    a = BC.repeat_edge(c.buffer("a", W))
    return define(g[x + 1, hl.clamp(hl.i32(a[x] * 4), 0, 3)], x), (W,)


# Scatters


@CASES.add
def hist_weighted(c):
    a = c.buffer("a", W, H)
    w = c.buffer("w", W, H)
    r = rdom(W, H)
    f = define(c.const(0), x)
    f[hl.clamp(hl.i32(a[r.x, r.y] * 8), 0, 7)] += w[r.x, r.y]
    return f, (8,)


@CASES.add
def hist_soft(c):
    a = c.buffer("a", W, H)
    r = rdom(W, H)
    v = a[r.x, r.y] * 7
    i = hl.clamp(hl.i32(v), 0, 6)
    f = define(c.const(0), x)
    f[i] += 1 - (v - i)
    f[i + 1] += v - i
    return f, (8,)


@CASES.add
def bilateral_splat(c):
    b = BC.repeat_edge(c.buffer("a", W, H))
    r = rdom(4, 4)
    v = b[x * 4 + r.x - 2, y * 4 + r.y - 2]
    g = define(c.const(0), x, y, z, k)
    g[x, y, hl.clamp(hl.i32(v * 4 + 0.5), 0, 4), k] += hl.select(k == 0, v, c.const(1))
    return g, (4, 3, 5, 2)


@CASES.add
def bilateral_splat_slice(c):
    a = c.buffer("a", W, H)
    b = BC.repeat_edge(a)
    r = rdom(4, 4)
    v = b[x * 4 + r.x - 2, y * 4 + r.y - 2]
    g = define(c.const(0), x, y, z, k)
    g[x, y, hl.clamp(hl.i32(v * 4 + 0.5), 0, 4), k] += hl.select(k == 0, v, c.const(1))
    u = a[x, y] * 4
    i = hl.clamp(hl.i32(u), 0, 3)
    s = define(hl.lerp(g[x // 4, y // 4, i, k], g[x // 4, y // 4, i + 1, k], u - i), x, y, k)
    return define(s[x, y, 0] / (s[x, y, 1] + 1)), (W, H)


@CASES.add
def scatter_overwrite_dups(c):
    a = c.buffer("a", W)
    r = rdom(W)
    f = define(c.const(0), x)
    f[r.x // 2] = a[r.x]
    return f, (7,)


@CASES.add
def scatter_add_onto_input(c):
    a = c.buffer("a", W)
    b = c.buffer("b", 7)
    r = rdom(W)
    f = define(b[x], x)
    f[r.x // 2] += a[r.x]
    return f, (7,)


@CASES.add
def overwrite_one_column(c):
    a = c.buffer("a", W, H)
    f = define(a[x, y] * 2)
    f[3, y] = a[5, y] * a[6, y]
    return f, (W, H)


@CASES.add
def update_copy_self(c):
    a = c.buffer("a", W)
    f = define(a[x], x)
    f[3] = f[5] * 2
    return f, (W,)


@CASES.add
def update_square_inplace(c):
    a = c.buffer("a", W)
    f = define(a[x], x)
    f[x] = f[x] * f[x]
    return f, (W,)


@CASES.add
def update_scale_by_input(c):
    a = c.buffer("a", W)
    b = c.buffer("b", W)
    f = define(a[x], x)
    f[x] = f[x] * b[x]
    return f, (W,)


@CASES.add
def update_normalise_sum(c):
    a = c.buffer("a", W, H)
    r = rdom(H)
    f = define(c.const(0), x)
    f[x] += a[x, r.x]
    f[x] = hl.sqrt(f[x])
    return f, (W,)


@CASES.add
def rdom_term_not_using_r(c):
    a = c.buffer("a", W)
    b = c.buffer("b", 5)
    r = rdom(5)
    f = define(c.const(0), x)
    f[x] += a[x] + b[r.x]
    return f, (W,)


@CASES.add
def sum_sq_diff_to_mean(c):
    a = c.buffer("a", W)
    r = rdom(W)
    m = hl.Func()
    m[()] = hl.sum(a[r.x]) / W
    return define(hl.sum((a[r.x] - m[()]) ** 2) * a[x], x), (W,)


# Inputs and Params


@CASES.add
def param_gain(c):
    a = c.buffer("a", W, H)
    p = c.param("p", 0.7)
    return define(hl.pow(a[x, y], p) * p), (W, H)


@CASES.add
def param_float_in_rdom_extent(c):
    b = BC.repeat_edge(c.buffer("a", W, H))
    p = c.param("p", 0.8)
    n = hl.i32(hl.ceil(p * 3))
    r = hl.RDom([(-n, 2 * n + 1)])
    return define(hl.sum(b[x + r.x, y] * hl.exp(-r.x * r.x / (p * p)))), (W, H)


@CASES.add
def param_int_rdom_extent(c):
    b = BC.repeat_edge(c.buffer("a", W, H))
    n = c.integer("n", 3)
    r = hl.RDom([(0, n)])
    return define(hl.sum(b[x + r.x, y] * b[x, y])), (W, H)


@CASES.add
def param_int_stride(c):
    a = c.buffer("a", W, H)
    n = c.integer("n", 2)
    return define(a[x * n, y]), (6, H)


@CASES.add
def unused_input(c):
    a = c.buffer("a", W)
    c.buffer("b", W)
    return define(a[x] * 2, x), (W,)


@CASES.add
def output_bounds_leak(c):
    """An intermediate's cotangent must be 0 at the pixels that the output does not read."""
    a = c.buffer("a", W, H)
    g = define(hl.log(a[x, y]))
    return define(g[x, y] * g[x + 1, y + 1]), (W - 1, H - 1)


# In three cases an input only chooses an index, and the warning that its gradient is 0 is right.
@pytest.mark.filterwarnings("ignore::pyhalgrad.ZeroGradientWarning")
@pytest.mark.parametrize("name", CASES)
def test_gathers_conform(name):
    check(CASES[name])
