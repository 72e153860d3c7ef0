"""The (inputs, target) pairs of a fit: one pair, two sequences, or two folders."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad.files import images

from .vectors import detached


@dataclass(frozen=True)
class File:
    """An image file's samples, in the type that it stores them in."""

    colour: np.ndarray
    alpha: np.ndarray | None


@dataclass(frozen=True)
class Pairs:
    """Two sequences of equal length. A path in them is read each time that its pair is used."""

    inputs: Sequence[Any]
    targets: Sequence[Any]

    @classmethod
    def of(cls, inputs: Any, target: Any) -> "Pairs":
        if _is_folder(inputs) or _is_folder(target):
            return cls(*_matched(inputs, target))
        if not _is_dataset(target):
            return cls([_anchored(inputs)], [_anchored(target)])
        if not _is_dataset(inputs):
            # Plain data, such as one NumPy row per list item, rather than examples.
            if isinstance(target, list) and target and not any(map(_is_path, target)):
                return cls([_anchored(inputs)], [target])
            raise TypeError("'target' is a sequence of examples, so 'inputs' must be one too")
        if len(inputs) != len(target) or not len(target):
            raise ValueError(
                f"'inputs' has {len(inputs)} examples and 'target' has {len(target)}; "
                "they need the same number, at least one"
            )
        return cls(*([*map(_anchored, x)] if isinstance(x, list) else x for x in (inputs, target)))

    def __len__(self) -> int:
        return len(self.targets)

    def load(self, index: int) -> tuple[tuple[Any, ...], tuple[Any, ...], str]:
        """The inputs, the targets, and words that say which pair this is, for errors."""
        inputs, targets = (_as_tuple(side[index]) for side in (self.inputs, self.targets))
        files = " and ".join(os.fspath(x) for x in (*inputs, *targets) if _is_path(x))
        where = files or (f"example {index}" if len(self) > 1 else "")
        return tuple(map(_loaded, inputs)), tuple(map(_loaded, targets)), where


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_folder(value: Any) -> bool:
    return _is_path(value) and os.path.isdir(value)


def _is_dataset(value: Any) -> bool:
    if isinstance(value, list):  # A list of numbers, nested or not, is an array.
        return not value or any(
            _is_path(x) or isinstance(x, tuple) or getattr(x, "ndim", 0) for x in value
        )
    if isinstance(value, str | tuple | range | Mapping) or hasattr(value, "shape"):
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _anchored(value: Any) -> Any:
    """Paths made absolute, since a worker has a working directory of its own."""
    if isinstance(value, tuple):
        return tuple(map(_anchored, value))
    return Path(value).absolute() if _is_path(value) else value


def _loaded(value: Any) -> Any:
    if _is_path(value):
        return File(*images.split_alpha(images.read_stored(value).pixels))
    if not isinstance(value, list | range):
        return detached(value)
    return np.ma.array(value) if any(map(np.ma.isMaskedArray, value)) else np.asarray(value)


def _matched(inputs: Any, target: Any) -> tuple[list[Path], list[Path]]:
    """Two folders' images, paired by name without the suffix."""
    sources, goals = _by_stem("inputs", inputs), _by_stem("target", target)
    for these, those, other in ((sources, goals, target), (goals, sources, inputs)):
        if lone := [path for stem, path in these.items() if stem not in those]:
            more = f" (nor have {len(lone) - 1} more)" if len(lone) > 1 else ""
            raise ValueError(
                f"{lone[0]} has no image of the same name in {other}{more}; "
                "to pair files in another way, pass two lists of paths"
            )
    return list(sources.values()), [goals[stem] for stem in sources]


def _by_stem(argument: str, folder: Any) -> dict[str, Path]:
    if not _is_folder(folder):
        found = os.fspath(folder) if _is_path(folder) else type(folder).__name__
        raise ValueError(f"'{argument}' must be a folder, as the other side is; {found} is not")
    files: dict[str, Path] = {}
    for path in images.image_files(Path(folder).absolute()):
        # macOS spells accents in file names as separate characters.
        stem = unicodedata.normalize("NFC", path.stem)
        if files.setdefault(stem, path) != path:
            raise ValueError(f"'{argument}' has two images of one name: {files[stem]} and {path}")
    if not files:
        raise ValueError(f"'{argument}' has no image files: {folder}")
    return files
