"""The Halide pipelines that compare two pinhole views, for photometric.py.

Images are `(C, H, W)`. `motion` is the 3x4 matrix from this view's frame to the other's, and
`cameras` holds `(fx, fy, cx, cy)` for this view and then for the other. Nearness is 1 / depth.
"""

from collections.abc import Callable

import halide as hl

import pyhalgrad as phg

F32 = hl.Float(32)
PATCH_SIDE = 3  # Samples along a patch's side,
PATCH_STEP = 2  # and the pixels between them.
FLAT_PATCH = 2**-10  # A patch whose summed squared contrast is well under this says nothing.

x, y, c, k = hl.vars("x y c k")


class Geometry:
    """Rays of this view, and where the other view sees points on them."""

    def __init__(self, motion: hl.ImageParam, cameras: hl.ImageParam) -> None:
        self.motion = [[motion[column, row] for column in range(4)] for row in range(3)]
        self.here, self.there = ([cameras[i, view] for i in range(4)] for view in range(2))

    def ray(self, u: hl.Expr, v: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
        """The point at depth 1."""
        fx, fy, cx, cy = self.here
        return (u - cx) / fx, (v - cy) / fy

    def project(self, u: hl.Expr, v: hl.Expr, nearness: hl.Expr) -> tuple[hl.Expr, ...]:
        """The other view's pixel for the point at depth `1 / nearness`, and the depths' ratio."""
        right, down = self.ray(u, v)
        px, py, pz = (m[0] * right + m[1] * down + m[2] + m[3] * nearness for m in self.motion)
        fx, fy, cx, cy = self.there
        ahead = hl.max(pz, 2**-20)
        return fx * px / ahead + cx, fy * py / ahead + cy, pz


def linear(at: hl.Expr) -> list[tuple[hl.Expr, hl.Expr]]:
    """The nodes around a coordinate, with their weights."""
    below = hl.floor(at)
    return [(hl.i32(below), 1 - (at - below)), (hl.i32(below) + 1, at - below)]


def quadratic(at: hl.Expr) -> list[tuple[hl.Expr, hl.Expr]]:
    """As `linear`, for a B-spline, whose slope is continuous."""
    nearest = hl.floor(at + 0.5)
    f, node = at - nearest, hl.i32(nearest)
    before, after = 0.5 - f, 0.5 + f
    return [(node - 1, before * before / 2), (node, 0.75 - f * f), (node + 1, after * after / 2)]


def sample(taps: Callable, image: hl.ImageParam, u: hl.Expr, v: hl.Expr, *rest: hl.Var) -> hl.Expr:
    """Coordinates are clamped so that they convert to integers, and those again in case of NaN."""
    columns, rows = (
        [(hl.clamp(node, 0, n - 1), weight) for node, weight in taps(hl.clamp(at, -1.0, hl.f32(n)))]
        for at, n in ((u, image.width()), (v, image.height()))
    )
    return sum(b * sum(a * image[(i, j, *rest)] for i, a in columns) for j, b in rows)


@hl.generator(name="photometric_error")
class PhotometricError:
    """What the other view shows at each pixel's point, less what this view shows.

    `spline` holds the other view's quadratic B-spline coefficients. With bilinear sampling many
    pixels settle on a kink, where they spoil every Gauss-Newton step, and the pose stalls.
    """

    image = hl.InputBuffer(F32, 3)
    spline = hl.InputBuffer(F32, 3)
    nearness = hl.InputBuffer(F32, 2)
    motion = hl.InputBuffer(F32, 2)
    cameras = hl.InputBuffer(F32, 2)
    output = hl.OutputBuffer(F32, 3)

    def generate(self) -> None:
        u, v, _ = Geometry(self.motion, self.cameras).project(x, y, self.nearness[x, y])
        self.output[x, y, c] = sample(quadratic, self.spline, u, v, c) - self.image[x, y, c]


@hl.generator(name="photometric_visible")
class Visible:
    """1 where the other view sees a pixel's point; 0 where it is out of frame, or hidden."""

    nearness = hl.InputBuffer(F32, 2)
    other_nearness = hl.InputBuffer(F32, 2)
    motion = hl.InputBuffer(F32, 2)
    cameras = hl.InputBuffer(F32, 2)
    margin = hl.InputScalar(F32)  # A surface hides a point if its nearness is greater by this.
    output = hl.OutputBuffer(F32, 2)

    def generate(self) -> None:
        other, own = self.other_nearness, self.nearness[x, y]
        u, v, ratio = Geometry(self.motion, self.cameras).project(x, y, own)
        inside = (u >= 0) & (u <= other.width() - 1) & (v >= 0) & (v <= other.height() - 1)
        in_front = own / ratio + self.margin > sample(linear, other, u, v)
        self.output[x, y] = hl.f32(inside & (ratio > 0) & in_front)


@hl.generator(name="photometric_patch_error")
class PatchError:
    """The difference of two standardised grey patches, whose squares sum to 2 (1 - NCC).

    One patch surrounds the pixel. The other is where the other view sees it, if it lies on the
    plane through the pixel's point whose normal is along `(tilt[0], tilt[1], -1)`. As separate
    residuals, the samples give Gauss-Newton the curvature that the score alone would not.
    """

    image = hl.InputBuffer(F32, 2)
    other = hl.InputBuffer(F32, 2)
    nearness = hl.InputBuffer(F32, 2)
    tilt = hl.InputBuffer(F32, 3)
    motion = hl.InputBuffer(F32, 2)
    cameras = hl.InputBuffer(F32, 2)
    output = hl.OutputBuffer(F32, 3)

    def generate(self) -> None:
        geometry = Geometry(self.motion, self.cameras)

        def facing(u: hl.Expr, v: hl.Expr) -> hl.Expr:
            right, down = geometry.ray(u, v)
            return 1 - self.tilt[x, y, 0] * right - self.tilt[x, y, 1] * down

        def standardised(name: str, value: hl.Expr) -> hl.Expr:
            r = hl.RDom([(0, PATCH_SIDE**2)])
            patch, mean, scale = (hl.Func(f"{name}_{part}") for part in ("patch", "mean", "scale"))
            patch[x, y, k] = value
            mean[x, y] = hl.sum(patch[x, y, r.x]) / PATCH_SIDE**2
            centred = patch[x, y, r.x] - mean[x, y]
            scale[x, y] = 1 / hl.sqrt(hl.sum(centred * centred) + FLAT_PATCH)
            return (patch[x, y, k] - mean[x, y]) * scale[x, y]

        steps = (k % PATCH_SIDE - PATCH_SIDE // 2, k // PATCH_SIDE - PATCH_SIDE // 2)
        u = hl.clamp(x + PATCH_STEP * steps[0], 0, self.image.width() - 1)
        v = hl.clamp(y + PATCH_STEP * steps[1], 0, self.image.height() - 1)
        nearness = self.nearness[x, y] * facing(u, v) / hl.max(facing(x, y), 2**-10)
        there = sample(linear, self.other, *geometry.project(u, v, nearness)[:2])
        here = self.image[u, v]
        self.output[x, y, k] = standardised("there", there) - standardised("here", here)


photometric_error = phg.operator(PhotometricError)
visible = phg.operator(Visible)
patch_error = phg.operator(PatchError, shape=lambda image, *_: (PATCH_SIDE**2, *image.shape))
