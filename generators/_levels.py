"""A range axis: equally spaced grey levels that reach as far as an image's values do."""

from typing import NamedTuple

import halide as hl

from pyhalgrad import stop_gradient

from ._shared import define

MOST_STEPS = 1024  # Time and memory grow with the number of levels.


class Levels(NamedTuple):
    """Level `k`, from 0 to `top + 1`, stands at the position `first + k`, a whole number."""

    first: hl.Expr
    top: hl.Expr

    def around(self, position: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
        """The level at or below `position`, and the weight of the next one."""
        below = hl.clamp(hl.floor(position) - self.first, 0, hl.f32(self.top))
        return self.inside(hl.i32(below)), position - self.first - below

    def inside(self, level: hl.Expr) -> hl.Expr:
        return hl.clamp(level, 0, self.top)


def finite_range(image: hl.ImageParam) -> tuple[hl.Expr, hl.Expr]:
    """The least and the greatest finite value of any channel; infinity and minus that, if none."""
    r = hl.RDom([(0, image.width()), (0, image.height()), (0, image.channels())])
    value, infinity = stop_gradient(image[r.x, r.y, r.z]), hl.f32(float("inf"))
    least = define("least", (), hl.minimum(hl.select(value > -infinity, value, infinity)))
    greatest = define("greatest", (), hl.maximum(hl.select(value < infinity, value, -infinity)))
    return least[()], greatest[()]


def spanning(first: hl.Expr, last: hl.Expr, *remedy: str | hl.Expr) -> Levels:
    """The levels at the positions from `first` to `last`. If they are too many, say `remedy`."""
    steps = hl.select(first < last, last - first, 1.0)  # There may be no finite value.
    steps = hl.require(steps <= MOST_STEPS, steps, *map(hl.Expr, remedy))
    return Levels(first, hl.min(define("levels", (), hl.i32(steps - 1))[()], MOST_STEPS - 1))
