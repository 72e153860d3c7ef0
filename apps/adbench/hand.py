"""The distances from measured points to a posed, skinned hand, and their Jacobian."""

from pathlib import Path
from typing import NamedTuple

import halide as hl
import numpy as np

import pyhalgrad as phg

from ._shared import F64, I32, Numbers, define, rotate, within

FINGERS = 5
DEPTH = 5  # The most bones on the way from the wrist to a fingertip.


class Model(NamedTuple):
    parents: np.ndarray  # (B,) int32, -1 for the wrist
    relative: np.ndarray  # (B, 4, 4): each bone at rest, in its parent's frame
    inverse: np.ndarray  # (B, 4, 4): from the hand's frame at rest to the bone's
    positions: np.ndarray  # (V, 3)
    weights: np.ndarray  # (V, B)


class Problem(NamedTuple):
    """Each point matches a vertex ("simple") or a place in a triangle ("complicated")."""

    pose: np.ndarray  # (26,): rotation, translation, then four angles for each finger
    shares: np.ndarray  # (N, 0) or (N, 2): the barycentric coordinates of all corners but the last
    corners: np.ndarray  # (N, 1) or (N, 3) int32
    points: np.ndarray  # (N, 3)
    model: Model


def read(path: Path, *, complicated: bool) -> Problem:
    """Also reads the folder `model` beside `path`."""
    folder = path.parent / "model"
    bones = np.loadtxt(folder / "bones.txt", delimiter=":", usecols=range(1, 34))
    lines = (folder / "vertices.txt").read_text().split()
    vertices = [np.array(line.split(":"), float) for line in lines]
    weights = np.zeros((len(vertices), len(bones)))
    for weight, vertex in zip(weights, vertices, strict=True):
        weight[vertex[9::2].astype(int)] = vertex[10::2]
    relative, inverse = (part.reshape(-1, 4, 4).copy() for part in np.hsplit(bones[:, 1:], 2))
    positions = np.array([vertex[:3] for vertex in vertices])
    model = Model(bones[:, 0].astype(np.int32), relative, inverse, positions, weights)

    numbers = Numbers(path)
    count, angles = numbers.sizes(2)
    matches = numbers.take(count, 4)
    corners = matches[:, :1].astype(np.int32)
    if complicated:
        corners = np.loadtxt(folder / "triangles.txt", np.int32, delimiter=":")[corners[:, 0]]
    shares = numbers.take(count, corners.shape[1] - 1)
    return Problem(numbers.take(angles), shares, corners, matches[:, 1:].copy(), model)


@hl.generator(name="adbench_skin")
class Skin:
    """The hand's vertices in a pose."""

    pose = hl.InputBuffer(F64, 1)
    parents = hl.InputBuffer(I32, 1)
    relative = hl.InputBuffer(F64, 3)
    inverse = hl.InputBuffer(F64, 3)
    positions = hl.InputBuffer(F64, 2)
    weights = hl.InputBuffer(F64, 2)
    output = hl.OutputBuffer(F64, 2)

    def generate(self) -> None:
        self.pose.dim(0).set_bounds(0, 6 + 4 * FINGERS)
        self.positions.dim(0).set_bounds(0, 3)
        column, row, bone, v = hl.vars("column row bone v")
        k = hl.RDom([(0, 4)]).x

        # A finger has four bones. The second bends about x and then z, and the last two about x.
        finger, joint = (bone - 1) // 4, (bone - 1) % 4
        moves = (bone > 0) & (finger < FINGERS) & (joint > 0)
        angle = 6 + 4 * finger + hl.select(joint == 1, 0, joint)
        bend = hl.select(moves, self.pose[within(angle, self.pose, 0)], 0)
        spread = hl.select(moves & (joint == 1), self.pose[within(angle + 1, self.pose, 0)], 0)
        a, b, c, d = (self.relative[i, row, bone] for i in range(4))
        a, b = a * hl.cos(spread) + b * hl.sin(spread), b * hl.cos(spread) - a * hl.sin(spread)
        b, c = b * hl.cos(bend) + c * hl.sin(bend), c * hl.cos(bend) - b * hl.sin(bend)
        posed = define("posed", (column, row, bone), hl.mux(column, [a, b, c, d]))

        # All bones climb towards the wrist at once, and each stops when it has passed it.
        transform, ancestor = self.inverse, define("ancestor", (bone,), bone + 0)
        for _ in range(DEPTH):
            at = within(ancestor[bone], self.parents, 0)
            product = hl.sum(posed[k, row, at] * transform[column, k, bone])
            climbed = hl.select(ancestor[bone] < 0, transform[column, row, bone], product)
            transform = define("transform", (column, row, bone), climbed)
            ancestor = define(
                "ancestor", (bone,), hl.select(ancestor[bone] < 0, -1, self.parents[at])
            )

        every = hl.RDom([(0, self.parents.width())]).x
        moved = transform[3, row, every]
        for i in range(3):
            moved = moved + transform[i, row, every] * self.positions[i, v]
        skinned = define("skinned", (v, row), hl.sum(self.weights[every, v] * moved))
        turned = rotate([self.pose[i] for i in range(3)], [skinned[v, i] for i in range(3)])
        self.output[row, v] = hl.mux(row, [turned[i] + self.pose[3 + i] for i in range(3)])


@hl.generator(name="adbench_distances")
class Distances:
    """From the weighted mean of each point's corners to the point."""

    points = hl.InputBuffer(F64, 2)
    vertices = hl.InputBuffer(F64, 2)
    corners = hl.InputBuffer(I32, 2)
    shares = hl.InputBuffer(F64, 2)
    output = hl.OutputBuffer(F64, 2)

    def generate(self) -> None:
        i, n = hl.vars("i n")
        r = hl.RDom([(0, self.corners.width())])
        vertex = self.vertices[i, within(self.corners[r.x, n], self.vertices, 1)]
        self.output[i, n] = self.points[i, n] - hl.sum(self.shares[r.x, n] * vertex)


skin = phg.operator(Skin, shape=lambda pose, parents, relative, inverse, at, weights: at.shape)
distances = phg.operator(Distances)


def differentiate(problem: Problem) -> tuple[np.ndarray, ...]:
    """The distances (N, 3), and their Jacobian (N, 3, 26) or (N, 3, 28).

    The two further columns come first, and are for each point's own barycentric coordinates.
    """
    pose, free, corners, points, model = problem
    shares = np.column_stack([free, 1 - free.sum(axis=1)])

    def of_pose(pose: np.ndarray) -> np.ndarray:
        return distances(points, skin(pose, *model), corners, shares)

    def of_shares(shares: np.ndarray) -> np.ndarray:
        return distances(points, vertices, corners, shares)

    vertices = skin(pose, *model)
    # A point depends on its own shares alone, so one tangent gives a column for all points.
    steps = np.eye(shares.shape[1])
    tangents = [np.tile(step - steps[-1], (len(shares), 1)) for step in steps[:-1]]
    columns = [phg.jvp(of_shares, (shares,), (tangent,))[1] for tangent in tangents]
    return of_shares(shares), np.dstack([*columns, phg.jacobian(of_pose)(pose)])
