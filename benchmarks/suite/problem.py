"""One operator on one input, and the files that hold that input and its true results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

WORKS = ("forward", "vjp", "fit")
FORMS = ("last", "planar", "grey", "batched", "uint8")
IMAGES = ("image", "a", "b")
WITH_CHANNELS = (*IMAGES, "flow", "other", "output")
PER_PIXEL = (*WITH_CHANNELS, "guide")
BATCH = 4


@dataclass(frozen=True)
class Problem:
    """Its arrays are stored planar. "other" is the cotangent of "vjp" and the target of "fit"."""

    operator: str
    height: int
    width: int
    form: str
    sigma: float | None
    root: Path

    @property
    def label(self) -> str:
        sigma = "" if self.sigma is None else f" sigma={self.sigma:g}"
        return f"{self.operator} {self.height}x{self.width} {self.form}{sigma}"

    @property
    def folder(self) -> Path:
        form = "last" if self.form == "planar" else self.form
        return self.root / f"{self.operator}-{self.height}x{self.width}-{form}-{self.sigma}"

    def save(self, name: str, arrays: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        np.savez(self.folder / "partial.npz", **arrays)
        (self.folder / "partial.npz").replace(self.folder / f"{name}.npz")

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.npz").exists()

    def load(self, name: str) -> dict[str, np.ndarray]:
        with np.load(self.folder / f"{name}.npz") as arrays:
            return dict(arrays)

    def options(self) -> dict[str, int]:
        return {key: int(value) for key, value in self.load("options").items()}

    def inputs(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        arrays = self.load("inputs")
        return arrays, arrays.pop("other")


def result_names(work: str, inputs: list[str]) -> list[str]:
    return {"forward": ["output"], "vjp": ["output", *inputs], "fit": ["loss", *inputs[1:]]}[work]
