"""Reads: boundaries and index patterns."""

import halide as hl
import pytest
from pipelines import define, x, y

from .cases import BC, Cases, H, W, rdom, z
from .check import check

CASES = Cases()


# Boundaries


def convolved(boundary):
    def build(c):
        a, taps, r = c.buffer("a", W, H), c.buffer("taps", 3, 3), rdom(3, 3)
        f = define(c.const(0))
        f[x, y] += boundary(c, a)[x + r.x - 1, y + r.y - 1] * taps[r.x, r.y]
        return f, (W, H)

    return build


CASES["bc_repeat_edge_conv"] = convolved(lambda c, a: BC.repeat_edge(a))
CASES["bc_repeat_image_conv"] = convolved(lambda c, a: BC.repeat_image(a))
CASES["bc_mirror_image_conv"] = convolved(lambda c, a: BC.mirror_image(a))
CASES["bc_mirror_interior_conv"] = convolved(lambda c, a: BC.mirror_interior(a))
CASES["bc_constant_exterior_conv"] = convolved(lambda c, a: BC.constant_exterior(a, c.const(0.5)))


@CASES.add
def bc_exterior_value_param(c):
    b = BC.constant_exterior(c.buffer("a", W, H), c.param("p", 0.3))
    return define(b[x - 2, y] * b[x + 1, y + 1]), (W, H)


CASES.reads("bc_manual_clamp", lambda a: a[hl.clamp(x - 2, 0, W - 1), hl.clamp(y + 1, 0, H - 1)])

# Index patterns

CASES.reads("two_sites", lambda a: a[x, y] * a[x + 1, y], outs=(W - 1, H))
CASES.reads("down_2x", lambda a: a[2 * x, 2 * y], outs=(7, 6))
CASES.reads("down_2x_plus_1", lambda a: a[2 * x + 1, y], outs=(6, H))
CASES.reads("down_2x_and_2x_plus_1", lambda a: a[2 * x, y] + 2 * a[2 * x + 1, y], outs=(6, H))
CASES.reads("down_3x_plus_2", lambda a: a[3 * x + 2, y], outs=(4, H))
CASES.reads("up_x_div_2", lambda a: a[x // 2, y], outs=(2 * W, H))
CASES.reads("up_xy_div_2_odd", lambda a: a[x // 2, y // 2], outs=(2 * W - 1, 2 * H - 1))
CASES.reads("up_x_plus_1_div_3", lambda a: a[(x + 1) // 3, y], outs=(30, H))
CASES.reads("x_mod_2", lambda a: a[x % 2, y])
CASES.reads("x_div_2_times_2", lambda a: a[(x // 2) * 2, y])
CASES.reads("resize_2x_div_3", lambda a: a[(2 * x) // 3, y], outs=(18, H))
CASES.reads("pixel_shuffle", lambda a: a[x // 2, x % 2], ins=(W, 2), outs=(2 * W,))
CASES.reads("flip", lambda a: a[W - 1 - x, y])
CASES.reads("transpose", lambda a: a[y, x], outs=(H, W))
CASES.reads("transpose_plus_plain", lambda a: a[y, x] + 2 * a[x, y], ins=(H, H), outs=(H, H))
CASES.reads("diagonal", lambda a: a[x, x], outs=(H,))
CASES.reads("diagonal_2d_out", lambda a: a[x, x] * a[x, y], outs=(H, H))
CASES.reads("shear", lambda a: a[x + y, y], ins=(W + H, H))
CASES.reads("x_plus_y", lambda a: a[x + y], ins=(W + H,))
CASES.reads("rot45", lambda a: a[x + y, x - y + 4], ins=(9, 9), outs=(5, 5))
CASES.reads("broadcast", lambda a: a[x] + a[y], ins=(W,))
CASES.reads("const_index", lambda a: a[3, y] + a[x, y])
CASES.reads("crop", lambda a: a[x + 2, y + 3], outs=(5, 4))


@CASES.add
def pyramid_down_up(c):
    b = BC.repeat_edge(c.buffer("a", W, H))
    d = define((b[2 * x - 1, y] + 3 * b[2 * x, y] + 3 * b[2 * x + 1, y] + b[2 * x + 2, y]) / 8)
    return define(0.25 * d[x // 2 - 1 + 2 * (x % 2), y] + 0.75 * d[x // 2, y]), (W, H)


@CASES.add
def avgpool_rdom(c):
    a = c.buffer("a", W, H)
    r = rdom(2, 2)
    return define(hl.sum(a[2 * x + r.x, 2 * y + r.y])), (6, 5)


@CASES.add
def strided_conv(c):
    a = c.buffer("a", W, H)
    w = c.buffer("w", 3)
    r = rdom(3)
    return define(hl.sum(a[2 * x + r.x, y] * w[r.x])), (6, H)


@CASES.add
def matmul(c):
    a = c.buffer("a", W, 5)
    b = c.buffer("b", 5, H)
    r = rdom(5)
    return define(hl.sum(a[x, r.x] * b[r.x, y])), (W, H)


CASES.reads("shear_shifted", lambda a: a[x + y, y + 1], ins=(W + H, H + 1))

CASES.reads("bayer_pack", lambda a: a[2 * x + z % 2, 2 * y + z // 2], ins=(12, 10), outs=(6, 5, 4))

CASES.reads(
    "bayer_unpack", lambda a: a[x // 2, y // 2, x % 2 + 2 * (y % 2)], ins=(6, 5, 4), outs=(12, 10)
)


@CASES.add
def diagonal_2x2_exact(c):
    c.ones = True
    c.want = {"a": [[1, 0], [0, 1]]}
    a = c.buffer("a", 2, 2)
    return define(a[x, x], x), (2,)


@pytest.mark.parametrize("name", CASES)
def test_indexing_conforms(name):
    check(CASES[name])
