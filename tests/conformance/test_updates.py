"""Updates: conditions, scans, reductions and Tuples."""

import halide as hl
import pytest
from pipelines import define, x, y

from .cases import BC, Cases, H, W, k, rdom
from .check import check

CASES = Cases()


# Domains with conditions


@CASES.add
def where_disc(c):
    b = BC.repeat_edge(c.buffer("a", W, H))
    r = rdom((-2, 5), (-2, 5))
    r.where(r.x * r.x + r.y * r.y <= 4)
    f = define(c.const(0))
    f[x, y] += b[x + r.x, y + r.y]
    return f, (W, H)


@CASES.add
def where_pure_var(c):
    a = c.buffer("a", W)
    r = rdom(W)
    r.where(r.x <= x)
    f = define(c.const(0), x)
    f[x] += a[r.x]
    return f, (W,)


@CASES.add
def where_pure_var_shift(c):
    a = c.buffer("a", W + 3)
    r = rdom(4)
    r.where(x + r.x < 9)
    f = define(c.const(0), x)
    f[x] += a[x + r.x]
    return f, (W,)


@CASES.add
def where_data(c):
    a = c.buffer("a", W)
    r = rdom(W)
    r.where(a[r.x] > 0.5)
    f = define(c.const(0), x)
    f[x] += a[r.x] * (x + 1)
    return f, (2,)


@CASES.add
def where_two_predicates(c):
    a = c.buffer("a", W)
    r = rdom(W)
    r.where(r.x % 2 == 0)
    s = rdom(W)
    s.where(s.x > 8)
    f = define(c.const(0), x)
    f[x] += a[r.x]
    f[x] += 3 * a[s.x]
    return f, (1,)


@CASES.add
def where_overwrite(c):
    a = c.buffer("a", W)
    r = rdom(W)
    r.where(r.x % 3 == 0)
    f = define(a[x], x)
    f[r.x] = a[r.x] * a[r.x]
    return f, (W,)


@CASES.add
def where_data_with_pure_var(c):
    a = c.buffer("a", W + 3)
    r = rdom(4)
    r.where(a[x + r.x] > 0.5)
    f = define(c.const(0), x)
    f[x] += a[x + r.x]
    return f, (W,)


@CASES.add
def where_pure_var_and_shifted_read(c):
    a = c.buffer("a", W + 1)
    b = c.buffer("b", W)
    r = rdom(W)
    r.where(r.x <= x)
    f = define(c.const(0), x)
    f[x] += a[x + 1] * b[r.x]
    return f, (W,)


@CASES.add
def where_pure_var_scales(c):
    a = c.buffer("a", W + 1)
    r = rdom(W)
    r.where(r.x <= x)
    f = define(c.const(0), x)
    f[x] += a[x + 1] * r.x
    return f, (W,)


# Scans


@CASES.add
def cumsum_zero_init(c):
    a = c.buffer("a", W)
    r = rdom(W)
    f = define(c.const(0), x)
    f[r.x] = f[r.x - 1] + a[r.x]
    return f, (W,)


@CASES.add
def cumsum_inplace(c):
    a = c.buffer("a", W)
    r = rdom((1, W - 1))
    f = define(a[x], x)
    f[r.x] += f[r.x - 1]
    return f, (W,)


@CASES.add
def cumsum_last_only(c):
    a = c.buffer("a", W)
    r = rdom(W)
    f = define(c.const(0), x)
    f[r.x] = f[r.x - 1] + a[r.x]
    return define(f[W - 1], x), (1,)


@CASES.add
def integral_image(c):
    a = c.buffer("a", W, H)
    r = rdom((1, W - 1))
    s = rdom((1, H - 1))
    f = define(a[x, y])
    f[r.x, y] += f[r.x - 1, y]
    f[x, s.x] += f[x, s.x - 1]
    return f, (W, H)


@CASES.add
def iir_const_min0(c):
    a = c.buffer("a", W)
    r = rdom(W)
    f = define(c.const(0), x)
    f[r.x] = 0.5 * f[r.x - 1] + a[r.x]
    return f, (W,)


@CASES.add
def iir_const_min1(c):
    a = c.buffer("a", W)
    r = rdom((1, W - 1))
    f = define(c.const(0), x)
    f[0] = a[0]
    f[r.x] = 0.5 * f[r.x - 1] + a[r.x]
    return f, (W,)


@CASES.add
def iir_learn_min0(c):
    a = c.buffer("a", W)
    p = c.param("p", 0.6)
    r = rdom(W)
    f = define(c.const(0), x)
    f[r.x] = p * f[r.x - 1] + (1 - p) * a[r.x]
    return f, (W,)


@CASES.add
def iir_learn_min1(c):
    a = c.buffer("a", W)
    p = c.param("p", 0.6)
    r = rdom((1, W - 1))
    f = define(c.const(0), x)
    f[0] = a[0]
    f[r.x] = p * f[r.x - 1] + (1 - p) * a[r.x]
    return f, (W,)


@CASES.add
def iir_learn_input_init(c):
    a = c.buffer("a", W)
    p = c.buffer("p", 1)
    r = rdom((1, W - 1))
    f = define(a[x], x)
    f[r.x] = p[0] * f[r.x - 1] + (1 - p[0]) * f[r.x]
    return f, (W,)


@CASES.add
def iir_second_order(c):
    a = c.buffer("a", W)
    r = rdom(W)
    f = define(c.const(0), x)
    f[r.x] = 0.5 * f[r.x - 1] - 0.25 * f[r.x - 2] + a[r.x]
    return f, (W,)


@CASES.add
def scan_nonlinear(c):
    a = c.buffer("a", W)
    r = rdom(W)
    f = define(c.const(0), x)
    f[r.x] = hl.tanh(f[r.x - 1] + a[r.x])
    return f, (W,)


@CASES.add
def iir_last_only_min0(c):
    a = c.buffer("a", W)
    p = c.param("p", 0.6)
    r = rdom(W)
    f = define(c.const(0), x)
    f[r.x] = p * f[r.x - 1] + a[r.x]
    return define(f[W - 1], x), (1,)


@CASES.add
def iir_last_only_min1(c):
    a = c.buffer("a", W)
    p = c.param("p", 0.6)
    r = rdom((1, W - 1))
    f = define(c.const(0), x)
    f[r.x] = p * f[r.x - 1] + a[r.x]
    return define(f[W - 1], x), (1,)


@CASES.add
def cumsum_4_exact(c):
    c.ones = True
    c.want = {"a": [4, 3, 2, 1]}
    a = c.buffer("a", 4)
    r = rdom(4)
    f = define(c.const(0), x)
    f[r.x] = f[r.x - 1] + a[r.x]
    return f, (4,)


@CASES.add
def max_as_scan(c):
    a = c.buffer("a", 5, H)
    r = rdom(5)
    f = define(c.const(-8), x, k)
    f[x, r.x + 1] = hl.max(f[x, r.x], a[r.x, x])
    return define(f[x, 5], x), (H,)


# Reductions


def reduced(reduction):
    return lambda c: (define(reduction(c.buffer("a", 5, H)[rdom(5).x, x]), x), (H,))


CASES["inline_sum"] = reduced(lambda e: hl.sum(e * e))
CASES["inline_product"] = reduced(hl.product)
CASES["inline_maximum"] = reduced(hl.maximum)
CASES["inline_minimum"] = reduced(hl.minimum)
CASES["inline_argmax_value"] = reduced(lambda e: hl.argmax(e)[1])


@CASES.add
def manual_max_update(c):
    a = c.buffer("a", 5, H)
    r = rdom(5)
    f = define(c.const(-8), x)
    f[x] = hl.max(f[x], a[r.x, x])
    return f, (H,)


@CASES.add
def softmax_plain(c):
    a = c.buffer("a", W, H)
    r = rdom(W)
    e = define(hl.exp(a[x, y]))
    s = define(hl.sum(e[r.x, y]), y)
    return define(e[x, y] / s[y]), (W, H)


@CASES.add
def softmax_max_shifted(c):
    a = c.buffer("a", W, H)
    r = rdom(W)
    m = define(hl.maximum(a[r.x, y]), y)
    e = define(hl.exp(a[x, y] - m[y]))
    s = define(hl.sum(e[r.x, y]), y)
    return define(e[x, y] / s[y]), (W, H)


@CASES.add
def bias_inside_sum_exact(c):
    c.ones = True
    c.want = {"a": [3], "b": [1, 1, 1]}
    a = c.buffer("a", 1)
    b = c.buffer("b", 3)
    r = rdom(3)
    return define(hl.sum(a[x] + b[r.x]), x), (1,)


# Tuples


@CASES.add
def tuple_pure(c):
    a = c.buffer("a", W, H)
    t = define((hl.sin(a[x, y]), a[x, y] * a[x, y]))
    return define(t[x, y][0] * t[x, y][1]), (W, H)


@CASES.add
def tuple_same_expr_twice(c):
    a = c.buffer("a", W, H)
    e = hl.sin(a[x, y])
    t = define((e, e * 3))
    return define(t[x, y][0] * t[x, y][1]), (W, H)


@CASES.add
def tuple_reduction(c):
    a = c.buffer("a", W, H)
    r = rdom(H)
    t = define((c.const(0), c.const(0)), x)
    t[x] = (t[x][0] + a[x, r.x], t[x][1] + a[x, r.x] * a[x, r.x])
    return define(t[x][0] / t[x][1], x), (W,)


@CASES.add
def tuple_swap_update(c):
    a = c.buffer("a", W)
    t = define((a[x], a[x] * a[x]), x)
    t[x] = (t[x][0] + t[x][1], t[x][0] - t[x][1])
    return define(t[x][0] * t[x][1], x), (W,)


@CASES.add
def tuple_int_float(c):
    a = c.buffer("a", W)
    t = define((hl.i32(a[x] * 4), a[x] * a[x]), x)
    return define(t[x][1] * t[x][0], x), (W,)


@pytest.mark.parametrize("name", CASES)
def test_updates_conform(name):
    check(CASES[name])
