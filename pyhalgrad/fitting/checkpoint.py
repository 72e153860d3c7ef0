"""Saving a fit's state, as a NumPy .npz file with a JSON header and no pickles."""

import io
import json
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad.files.whole_files import replacing

from .vectors import Params, like, to_host

FORMAT = "pyhalgrad checkpoint"
VERSION = 1

_PROGRESS = {"gain", "sum", "settled", "previous", "lowest"}
# Each method's state: its numbers, its parameter dicts, and those that it has after a first step.
_STATES: dict[str, tuple[set[str], set[str], set[str]]] = {
    "lbfgs": (set(), set(), set()),
    "lm": ({"damping", "stalls"}, set(), {"diagonal"}),
    "sgd": (_PROGRESS, {"anchor"}, {"rates"}),
    "adam": (_PROGRESS, {"anchor", "mean", "square"}, {"rates"}),
}


@dataclass(frozen=True)
class FitState:
    """A fit at the start of `step`. Immutable, so that Ctrl-C never finds one half updated.

    `state` is the solver's own: floats and parameter dicts. `best_score` ranks `best` among the
    points so far; it is their loss, except with minibatches.
    """

    step: int
    params: Params
    loss: float
    state: dict[str, Any]
    best: Params
    best_score: float


def save(path: Path, settings: dict[str, Any], snapshot: FitState, history: list[float]) -> None:
    trees = {key: x for key, x in snapshot.state.items() if isinstance(x, dict)}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "settings": settings,
        "loss": snapshot.loss,
        "best_score": snapshot.best_score,
        "numbers": {key: x for key, x in snapshot.state.items() if key not in trees},
        "trees": list(trees),
    }
    # Arrays go by position, since a parameter's name may be any text.
    arrays: dict[str, Any] = {
        f"{key}.{i}": to_host(value)
        for key, tree in {"params": snapshot.params, "best": snapshot.best, **trees}.items()
        for i, value in enumerate(tree.values())
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        np.savez(file, header=json.dumps(header), history=history[: snapshot.step], **arrays)


def load(path: Path, settings: dict[str, Any], template: Params) -> tuple[FitState, list[float]]:
    """The snapshot and the history before it. `settings` must be those that it was saved with."""
    damaged = unusable(path, "it is not a checkpoint, or is damaged")
    content = path.read_bytes()
    try:
        arrays = _arrays(content)
        header = json.loads(str(arrays.pop("header")))
        _require(header["format"] == FORMAT)
        version = header["version"]
    except Exception as error:  # zipfile and NumPy report damage with exceptions of every type.
        raise damaged from error
    if version != VERSION:
        raise unusable(path, f"its format is version {version}, and this release reads {VERSION}")
    saved = header.get("settings")
    if not isinstance(saved, dict) or not saved.keys() >= settings.keys():
        raise damaged
    for key, value in settings.items():
        if saved[key] != value:
            raise unusable(path, f"it has {key} {saved[key]}, not {value}")
    try:
        return _contents(header, arrays, template)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise damaged from error


def _arrays(content: bytes) -> dict[str, np.ndarray]:
    """An .npz file's arrays. `np.load` skips a member's checksum if damage shrinks its shape."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
        }


def _contents(
    header: dict[str, Any], arrays: dict[str, np.ndarray], template: Params
) -> tuple[FitState, list[float]]:
    def take(member: str, shape: tuple[int, ...], least: float = -math.inf) -> np.ndarray:
        array = arrays.pop(member)
        _require(array.dtype.kind == "f" and array.shape == shape and not np.isnan(array).any())
        _require(np.all(array >= least))
        return array

    def tree(key: str) -> Params:
        found = {}
        for i, (name, value) in enumerate(template.items()):
            shape = () if key == "rates" else tuple(np.shape(value))
            array = take(f"{key}.{i}", shape, 0 if key in ("rates", "square") else -math.inf)
            _require(key not in ("params", "best") or np.isfinite(array).all())
            found[name] = like(array, value) if shape else float(array)
        return found

    numbers, trees = header["numbers"], header["trees"]
    _require(isinstance(numbers, dict) and isinstance(trees, list))
    wanted, needed, optional = _STATES[header["settings"]["method"]]
    _require(numbers.keys() == wanted and needed <= set(trees) <= needed | optional)
    for value in (header["loss"], header["best_score"], *numbers.values()):
        _require(isinstance(value, int | float) and not math.isnan(value))
    _require(math.isfinite(header["loss"]) and numbers.get("gain", 0) >= 0)
    _require(numbers.get("damping", 1) > 0)
    history = take("history", (arrays["history"].size,))
    state = numbers | {key: tree(key) for key in trees}
    snapshot = FitState(
        len(history), tree("params"), header["loss"], state, tree("best"), header["best_score"]
    )
    _require(np.isfinite(history).all() and not arrays)
    return snapshot, history.tolist()


def _require(holds: Any) -> None:
    if not holds:
        raise ValueError("a member is missing, or has the wrong type, shape or value")


def unusable(path: Path, reason: str) -> ValueError:
    return ValueError(f"cannot resume from checkpoint {path}: {reason}. Remove it or name another")
