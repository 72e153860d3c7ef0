"""IN and OUT: a file as float32 colour and alpha, with what it takes to write another like it."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pyhalgrad import filters
from pyhalgrad.files import images
from pyhalgrad.files.whole_files import replacing

from .terminal import complain

PRINT = Path("-")


@dataclass(frozen=True)
class InputImage:
    colour: np.ndarray
    alpha: np.ndarray | None = None
    dtype: np.dtype | None = None
    profile: bytes | None = None


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def holds_values(path: Path) -> bool:
    """Whether `path` stands for raw numbers, rather than a picture."""
    return path == PRINT or is_npy(path)


def read_npy(path: Path) -> np.ndarray:
    try:  # Mapped, so that a header cannot claim more than the file holds.
        array = np.array(np.lib.format.open_memmap(path, "r"))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if array.dtype.kind not in "buif":
        raise ValueError(f"{path} must hold real numbers, not {array.dtype}")
    return array


def read(path: Path) -> InputImage:
    if is_npy(path):
        array = read_npy(path)
        scaled = array.dtype.kind == "u" and array.itemsize <= 2
        return InputImage(images.convert(array, np.float32) if scaled else array.astype(np.float32))
    stored = images.read_stored(path)
    colour, alpha = images.split_alpha(stored.pixels)
    alpha = None if alpha is None else images.convert(alpha, np.float32)
    return InputImage(
        images.convert(colour, np.float32), alpha, stored.pixels.dtype, stored.profile
    )


def write(path: Path, result: np.ndarray, like: InputImage) -> None:
    """An image file gets the bit depth, the alpha and the colour profile of `like`."""
    result = np.asarray(result)
    if path == PRINT:
        print(np.array2string(result, separator=", ", threshold=sys.maxsize, floatmode="unique"))
    elif holds_values(path):
        with replacing(path) as file:
            np.save(file, result)
    else:
        if result.ndim not in (2, 3) or result.shape[2:] not in ((), (1,), (3,)):
            found = f"has shape {result.shape}" if result.ndim else "is a number"
            raise ValueError(f"the result {found}, not a picture; make OUT a .npy file, or -")
        if (alpha := like.alpha) is not None:
            if alpha.shape != result.shape[:2]:
                alpha = filters.resize(alpha, height=result.shape[0], width=result.shape[1])
            result = np.dstack([result, alpha])
        images.imwrite(path, result, dtype=like.dtype, profile=like.profile)


def images_in(folder: Path) -> list[Path]:
    if found := images.image_files(folder):
        return found
    name_skipped(folder)
    raise ValueError(f"{folder} holds no image files")


def name_skipped(folder: Path) -> None:
    for path in sorted(folder.iterdir()):
        if reason := images.why_skipped(path):
            complain(f"skipped {path}: {reason}", "warning")


def check_output(path: Path) -> None:
    """Fail now for what would fail after the work."""
    if path.is_dir():
        raise ValueError(f"OUT must be a file, as IN is, and {path} is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not holds_values(path):
        images.format_for(path)


def protect(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, under whatever name or link."""

    def identity(path: Path) -> tuple[int, int]:
        status = os.stat(path)
        return status.st_dev, status.st_ino

    kept = {identity(path): path for path in inputs if path.exists()}
    for path in outputs:
        if path.exists() and identity(path) in kept:
            raise ValueError(f"writing {path} would overwrite the input {kept[identity(path)]}")
