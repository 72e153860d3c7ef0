"""Pieces that several objectives use."""

from collections.abc import Sequence
from pathlib import Path

import halide as hl
import numpy as np

F64, I32 = hl.Float(64), hl.Int(32)


class Numbers:
    """The numbers in a text file, handed out in order."""

    def __init__(self, path: Path) -> None:
        self.path, self.rest = path, np.array(path.read_text().split(), float)

    def take(self, *shape: int) -> np.ndarray:
        count = int(np.prod(shape))
        if count > len(self.rest):
            raise ValueError(f"{self.path} ends before the numbers that its first line promises")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken.reshape(shape)

    def sizes(self, count: int) -> list[int]:
        return self.take(count).astype(int).tolist()


def define(name: str, variables: tuple[hl.Var, ...], value: hl.Expr) -> hl.Func:
    func = hl.Func(name)
    func[variables] = value
    return func


def within(index: hl.Expr, buffer: hl.ImageParam, dimension: int) -> hl.Expr:
    return hl.clamp(index, 0, buffer.dim(dimension).extent() - 1)


def rotate(turn: Sequence[hl.Expr], point: Sequence[hl.Expr]) -> list[hl.Expr]:
    """Rodrigues' formula for the axis-angle vector `turn`, with the right slope at no turn."""

    def cross(v: Sequence[hl.Expr]) -> list[hl.Expr]:
        return [turn[i - 2] * v[i - 1] - turn[i - 1] * v[i - 2] for i in range(3)]

    angle = hl.sqrt(turn[0] * turn[0] + turn[1] * turn[1] + turn[2] * turn[2])
    sinc = hl.select(angle > 0, hl.sin(angle / 2) / (angle / 2), hl.f64(1))
    once = cross(point)
    twice = cross(once)
    return [point[i] + sinc * (hl.cos(angle / 2) * once[i] + sinc / 2 * twice[i]) for i in range(3)]
