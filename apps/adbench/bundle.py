"""Bundle adjustment's errors, and their Jacobian as one small block for each observation."""

from pathlib import Path
from typing import NamedTuple

import halide as hl
import numpy as np

import pyhalgrad as phg

from ._shared import F64, I32, Numbers, rotate, within


class Problem(NamedTuple):
    # (N, 11): axis-angle rotation, centre, focal length, principal point, two radial terms.
    cameras: np.ndarray
    points: np.ndarray  # (M, 3)
    weights: np.ndarray  # (P,), one for each observation, as are the rest.
    features: np.ndarray  # (P, 2)
    camera_of: np.ndarray  # (P,) int32
    point_of: np.ndarray  # (P,) int32


def read(path: Path) -> Problem:
    """The file holds one camera, point, weight and feature, which ADBench repeats."""
    numbers = Numbers(path)
    n, m, p = numbers.sizes(3)
    cameras, points, weights, features = (
        np.tile(numbers.take(size), (count, 1)) for count, size in ((n, 11), (m, 3), (p, 1), (p, 2))
    )
    observations = np.arange(p, dtype=np.int32)
    return Problem(cameras, points, weights[:, 0], features, observations % n, observations % m)


@hl.generator(name="adbench_rows")
class Rows:
    """`table[index]`."""

    table = hl.InputBuffer(F64, 2)
    index = hl.InputBuffer(I32, 1)
    output = hl.OutputBuffer(F64, 2)

    def generate(self) -> None:
        i, o = hl.vars("i o")
        self.output[i, o] = self.table[i, within(self.index[o], self.table, 1)]


@hl.generator(name="adbench_reprojection")
class Reprojection:
    """Each observation's weighted error in x and in y, given its own camera and point."""

    camera = hl.InputBuffer(F64, 2)
    point = hl.InputBuffer(F64, 2)
    weight = hl.InputBuffer(F64, 1)
    feature = hl.InputBuffer(F64, 2)
    error_x = hl.OutputBuffer(F64, 1)
    error_y = hl.OutputBuffer(F64, 1)

    def generate(self) -> None:
        for buffer, size in ((self.camera, 11), (self.point, 3), (self.feature, 2)):
            buffer.dim(0).set_bounds(0, size)
        o = hl.Var("o")
        camera = [self.camera[i, o] for i in range(11)]
        turn, centre, focal, principal, radial = (
            camera[:3], camera[3:6], camera[6], camera[7:9], camera[9:],
        )  # fmt: skip
        seen = rotate(turn, [self.point[i, o] - centre[i] for i in range(3)])
        flat = [seen[i] / seen[2] for i in range(2)]
        radius2 = flat[0] * flat[0] + flat[1] * flat[1]
        zoom = focal * (1 + radius2 * (radial[0] + radius2 * radial[1]))
        for i, error in enumerate((self.error_x, self.error_y)):
            error[o] = self.weight[o] * (zoom * flat[i] + principal[i] - self.feature[i, o])


rows = phg.operator(Rows, shape=lambda table, index: (index.shape[0], table.shape[1]))
reprojection = phg.operator(Reprojection)


@phg.jit
def _differentiate(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    cameras, points, weights, features, camera_of, point_of = arrays
    own = rows(cameras, camera_of), rows(points, point_of), weights

    # With a camera and a point of its own, no observation affects another. So the gradient of the
    # sum of the x errors is every block's first row, and that of the y errors its second.
    def block_row(axis: int) -> np.ndarray:
        gradient = phg.grad(lambda *args: reprojection(*args, features)[axis].sum(), (0, 1, 2))
        d_camera, d_point, d_weight = gradient(*own)
        return np.concatenate([d_camera, d_point, d_weight[:, None]], axis=1)

    errors = np.stack(reprojection(*own, features), axis=1)
    penalties, slopes = phg.jvp(lambda w: 1 - w * w, (weights,), (np.ones_like(weights),))
    return errors, penalties, np.stack([block_row(0), block_row(1)], axis=1), slopes


def differentiate(problem: Problem) -> tuple[np.ndarray, ...]:
    """The reprojection errors (P, 2), the weight errors (P,), and the Jacobian blocks of each.

    The first's are (P, 2, 15), for the observation's camera, point and weight; the second's (P,).
    """
    return _differentiate(*problem)
