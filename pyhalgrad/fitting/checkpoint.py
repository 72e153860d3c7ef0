"""Saving a fit's state, as a NumPy .npz file with a JSON header and no pickles."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad.images import replacing

from .vectors import Params, like, to_host

FORMAT = "pyhalgrad checkpoint"
VERSION = 1


@dataclass(frozen=True)
class Snapshot:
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


def save(path: Path, settings: dict[str, Any], snapshot: Snapshot, history: list[float]) -> None:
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


def load(path: Path, settings: dict[str, Any], template: Params) -> tuple[Snapshot, list[float]]:
    """The snapshot and the history before it. `settings` must be those that it was saved with."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(str(arrays["header"]))
        kind, version = header["format"], header["version"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        kind = version = None
    if kind != FORMAT:
        raise unusable(path, "it is not a checkpoint, or is damaged")
    if version != VERSION:
        raise unusable(path, f"its format is version {version}, and this release reads {VERSION}")
    for key, value in settings.items():
        if header["settings"][key] != value:
            raise unusable(path, f"it has {key} {header['settings'][key]}, not {value}")

    def tree(key: str) -> Params:
        values = {name: arrays[f"{key}.{i}"] for i, name in enumerate(template)}
        return {name: like(x, template[name]) if x.ndim else float(x) for name, x in values.items()}

    history = arrays["history"].tolist()
    state = header["numbers"] | {key: tree(key) for key in header["trees"]}
    snapshot = Snapshot(
        len(history), tree("params"), header["loss"], state, tree("best"), header["best_score"]
    )
    return snapshot, history


def unusable(path: Path, reason: str) -> ValueError:
    return ValueError(f"cannot resume from checkpoint {path}: {reason}. Remove it or name another")
