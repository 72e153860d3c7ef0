"""Checking that the point where a solver stopped is a minimum, from the loss and its gradient.

A solver sees only that its own steps gain nothing. That is also so

- on a plateau, which a walk along one parameter leaves if it goes far enough;
- at a saddle, where the gradients met on those walks show a direction of negative curvature;
- in a narrow valley, along which the same gradients give Newton's step;
- on a crease of a loss such as l1, along which their shortest weighted mean points.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .objective import Point
from .space import Space
from .vectors import Params, flatten, split, unflatten

_MOST_SINGLE = 32  # Up to this many unknowns each has its own walk. Beyond, each array has a few.
_FIRST_STEP = 0.01  # Of a parameter's size: far above float32 rounding, and still local.
_GROWTH = 8.0
_REACH = 16.0  # A walk gives up at this many times the parameter's size,
_LEAST_REACH = 4.0  # but not before this distance, since a value near 0 says nothing of its scale.
_HALVINGS = 8
_NOISE = 16.0  # How many roundings a difference of losses must exceed to count.


class _Found(Exception):
    def __init__(self, point: Point) -> None:
        self.point = point


class _Direction(NamedTuple):
    """A walk's first step. `where` holds the positions in the flat vector that it changes."""

    where: slice
    step: np.ndarray
    can_be_flat: bool = True  # Whether a level walk shows that all those unknowns have no effect.


class _Probe(NamedTuple):
    """The point `length` steps along a direction, with the slope there in every direction."""

    length: float
    rise: float
    slopes: np.ndarray


class Neighbourhood:
    """After `lower_point` has found none, `flat` masks the unknowns that the loss ignores.

    `is_strict_minimum` then says that the loss clearly rises in every direction.
    """

    def __init__(
        self,
        evaluate: Callable[[Params], Point],
        space: Space,
        centre: Point,
        first_loss: float,
        precision: float,
        slack: float,
    ) -> None:
        """A gain of less than `slack` of the loss does not count."""
        self.centre, self._evaluate = centre, evaluate
        self._origin = flatten(centre.params)
        self._low, self._high = space.flat_bounds()
        # The second term ends a descent towards a loss of 0, where every gain is relatively large.
        self._noise, self._least_gain = (
            share * (abs(centre.loss) + share * min(abs(first_loss), 1.0))
            for share in (max(_NOISE * precision, least, 1e-9) for least in (0.0, slack))
        )
        self._flat = np.zeros(len(self._origin), bool)
        self.flat = split(self._flat, centre.params)
        self.is_strict_minimum = False
        self._directions = list(self._chosen_directions())
        self._slopes = self._slopes_at(centre)

    def lower_point(self) -> Point | None:
        try:
            self._combine([self._walk_both_ways(i) for i in range(len(self._directions))])
        except _Found as found:
            return found.point
        return None

    def _chosen_directions(self) -> Iterator[_Direction]:
        gradient, random, start = flatten(self.centre.gradient), np.random.default_rng(0), 0
        for values in split(self._origin, self.centre.params).values():
            where, values = slice(start, start + values.size), values.ravel()
            peak = np.abs(values).max() or 1.0
            if len(self._origin) <= _MOST_SINGLE or values.size == 1:
                steps = _FIRST_STEP * np.maximum(np.abs(values), _FIRST_STEP * peak)
                for i, step in enumerate(steps, start):
                    yield _Direction(slice(i, i + 1), np.array([step]))
            else:
                low, high, slope = self._low[where], self._high[where], gradient[where]
                inward = (values <= low) * 1.0 - (values >= high)
                slope = np.where(inward * slope > 0, 0, slope)
                noise = random.uniform(-1, 1, values.size)
                noise = np.where(inward == 0, noise, inward * np.abs(noise))
                yield _Direction(where, _FIRST_STEP * peak * noise)
                for shape in (slope, np.ones(values.size)):
                    if shape.any():
                        step = _FIRST_STEP * peak * (shape / np.abs(shape).max())
                        yield _Direction(where, step, can_be_flat=False)
            start = where.stop

    def _slopes_at(self, point: Point) -> np.ndarray:
        gradient = flatten(point.gradient)
        return np.array([gradient[d.where] @ d.step for d in self._directions])

    def _point(self, where: slice, move: np.ndarray) -> Point:
        x = self._origin.copy()
        x[where] = np.clip(x[where] + move, self._low[where], self._high[where])
        return self._evaluate(unflatten(x, self.centre.params))

    def _rise(self, point: Point) -> float:
        return point.loss - self.centre.loss if point.finite else np.inf

    def _walk_both_ways(self, index: int) -> list[_Probe]:
        """On each side that needs a walk, the first probe at which the loss has clearly risen."""
        where, step, can_be_flat = self._directions[index]
        slope = self._slopes[index]
        probes, endless = [], []
        for sign in (-1.0, 1.0) if slope > 0 else (1.0, -1.0):
            length, point, is_level = self._walk(where, sign * step)
            if point is None:
                endless += [length] if is_level else []
            elif point.finite:
                probes.append(_Probe(sign * length, self._rise(point), self._slopes_at(point)))
                # A parabola whose vertex is here rises on the other side too.
                parabola = probes[-1].slopes[index] * sign * length / 2
                if abs(probes[-1].rise - parabola) + abs(slope) * length < 0.1 * parabola:
                    break
        self._flat[where] |= can_be_flat and self._is_flat(where, endless)
        return probes

    def _is_flat(self, where: slice, level: list[float]) -> bool:
        """Whether walks that stayed level to their ends, for these lengths, show a plateau.

        One that is level only up to a bound close by shows nothing, unless the bound is positive.
        The unknown is then a scale, such as a sigma, and has come a long way if it has halved.
        """
        if len(level) == 2:
            return max(level) > 0
        if not level or where.stop - where.start > 1:
            return False
        return level[0] == np.inf or (self._low[where.start] > 0 and level[0] * _FIRST_STEP >= 0.5)

    def _walk(self, where: slice, step: np.ndarray) -> tuple[float, Point | None, bool]:
        """Take ever longer steps until the loss clearly rises; raise `_Found` if it clearly falls.

        Gives the length in steps, the point of the rise, and whether the loss was level before it.
        With no rise, the length is that to the bounds, or infinite.
        """
        origin, moving = self._origin[where], step != 0
        ends = np.where(step > 0, self._high[where], self._low[where])
        room = float(np.max((ends - origin)[moving] / step[moving], initial=0))
        if not room:
            return 0.0, None, True
        reach = max(_REACH / _FIRST_STEP, _LEAST_REACH / np.abs(step).max())
        passed, length, is_level = 0.0, min(1.0, room), True
        while (rise := self._rise(point := self._point(where, length * step))) <= self._noise:
            if rise < -self._least_gain:
                raise _Found(self._further(point, where, length * step))
            is_level &= rise >= -self._noise
            if length >= min(room, reach):
                return (room if length >= room else np.inf), None, is_level
            passed, length = length, min(length * _GROWTH, room, reach)
        if passed >= _GROWTH and self._is_a_cliff(point, where, length * step):
            self._search_between(where, step, passed, length)
        return length, point, is_level

    def _is_a_cliff(self, point: Point, where: slice, move: np.ndarray) -> bool:
        """Whether the rise to `point` is unlike a parabola's, and so may hide a dip."""
        if not point.finite:
            return True
        parabola = flatten(point.gradient)[where] @ move / 2
        return abs(self._rise(point) - parabola) > 0.1 * parabola

    def _search_between(self, where: slice, step: np.ndarray, level: float, risen: float) -> None:
        """Look for a dip where a plateau ends, which a long step may have passed over."""
        # A plateau that stretches from a large value towards 0 ends at some small fraction of it.
        zero = -self._origin[where.start] / step[0] if len(step) == 1 else 0.0
        shrinkings = 0
        for trial in itertools.count():
            if level < zero <= risen and shrinkings < 2 * _HALVINGS:
                middle, shrinkings = zero - (zero - level) / _GROWTH, shrinkings + 1
            elif trial < shrinkings + _HALVINGS:
                middle = (level + risen) / 2
            else:
                return
            rise = self._rise(point := self._point(where, middle * step))
            if rise < -self._least_gain:
                raise _Found(point)
            level, risen = (level, middle) if rise > self._noise else (middle, risen)

    def _further(self, point: Point, where: slice, move: np.ndarray) -> Point:
        """The last of the doublings of `move`, which led to `point`, that lowers the loss."""
        for doublings in range(1, _HALVINGS):
            further = self._point(where, move * 2**doublings)
            if not further.finite or further.loss >= point.loss:
                break
            point = further
        return point

    def _combine(self, walks: list[list[_Probe]]) -> None:
        """Try the moves of several unknowns at once that the walks' probes suggest."""
        count = len(walks)
        if count == 1:
            self._descend(self._along_a_crease(walks, np.ones(1)))
            self.is_strict_minimum = True
            return
        level = np.array([not probes for probes in walks])
        if level.sum() > 1:  # Such as the factors of a product, when all of them are 0.
            signs = np.where(np.arange(count) == level.argmax(), -1.0, 1.0)
            for weights in (level, level * signs):
                self._walk_along(weights)
        lengths, hessian = np.ones(count), np.zeros((count, count))
        for i, probes in enumerate(walks):
            if probes:
                lengths[i] = min(abs(probe.length) for probe in probes)
                hessian[i] = np.mean([(p.slopes - self._slopes) / p.length for p in probes], axis=0)
        self._descend(self._along_a_crease(walks, lengths))

        free = ~np.array([self._is_held(i) for i in range(count)])
        diagonal = np.abs(hessian.diagonal())
        unit = np.where(diagonal > 0, diagonal, diagonal.max() or 1.0)[free] ** -0.5
        scaled = hessian[np.ix_(free, free)] * np.outer(unit, unit)
        if not free.any() or not np.isfinite(scaled).all():
            return
        values, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
        # The true matrix is symmetric, so the difference shows how far to trust this one.
        doubt = 0.01 + np.linalg.norm(scaled - scaled.T, 2)
        self.is_strict_minimum = values[0] > doubt and count == len(self._origin)
        weights = np.zeros(count)
        along = vectors.T @ (unit * self._slopes[free]) / np.maximum(np.abs(values), 1e-6)
        weights[free] = -unit * (vectors @ along)
        self._descend(weights)
        if values[0] <= doubt:
            weights[free] = unit * vectors[:, 0]
            self._walk_along(weights / np.abs(weights / lengths).max())

    def _is_held(self, index: int) -> bool:
        """Whether a direction is one unknown, which the gradient presses against its bound."""
        (where, step, _), slope = self._directions[index], self._slopes[index]
        bound = self._low if slope > 0 else self._high
        return bool(len(step) == 1 and slope and self._origin[where.start] == bound[where.start])

    def _along_a_crease(self, walks: list[list[_Probe]], lengths: np.ndarray) -> np.ndarray:
        """Minus the shortest weighted mean of the gradients, which descends for all of them."""
        from scipy.optimize import nnls

        slopes = np.array([self._slopes, *(p.slopes for probes in walks for p in probes)]) * lengths
        if not self._slopes.any() or not np.isfinite(slopes).all():
            return 0 * lengths
        # The last row makes the shares sum to about 1; their scale does not change the direction.
        system = np.vstack([slopes.T / np.abs(slopes).max(), np.ones(len(slopes))])
        shares, _ = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(slopes))
        mean = shares @ slopes / shares.sum()
        peak = np.abs(mean).max()
        return -mean / peak * lengths if peak > self._least_gain else 0 * lengths

    def _move(self, weights: np.ndarray) -> np.ndarray:
        move = np.zeros_like(self._origin)
        for direction, weight in zip(self._directions, weights, strict=True):
            move[direction.where] += weight * direction.step
        return move

    def _walk_along(self, weights: np.ndarray) -> None:
        move = self._move(weights)
        self._walk(slice(None), move)
        self._walk(slice(None), -move)

    def _descend(self, weights: np.ndarray) -> None:
        """Try a move and some shorter ones, for as long as its slope promises a clear gain."""
        move, promised = self._move(weights), -float(weights @ self._slopes)
        for share in (1.0, 1 / 4, 1 / 16, 1 / 64):
            if not promised * share > 2 * self._least_gain:
                return
            point = self._point(slice(None), share * move)
            if self._rise(point) < -self._least_gain:
                raise _Found(self._further(point, slice(None), share * move))
