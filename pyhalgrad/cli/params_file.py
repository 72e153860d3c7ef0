"""params.json, in which a fit's parameters are kept. docs/command-line.md defines the format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad.files.whole_files import replacing

from .terminal import unknown

VERSION = 1
# Each key's type, and that type in JSON's terms.
_KEYS = {
    "filter": (str, "a string"),
    "relax": (bool, "true or false"),
    "params": (dict, "an object"),
    "fixed": (dict, "an object"),
    "fit": (dict, "an object"),
}


@dataclass(frozen=True)
class Saved:
    filter: str
    relax: bool
    params: dict[str, Any]
    fixed: dict[str, Any]


def write(path: Path, saved: Saved, report: dict[str, Any]) -> None:
    """`report` says how the fit went. It is for people, and is not read back."""
    content = {"version": VERSION, **vars(saved), "fit": report}
    text = json.dumps(content, indent=2, allow_nan=False, default=lambda x: np.asarray(x).tolist())
    with replacing(path) as file:
        file.write(f"{text}\n".encode())


def read(path: Path) -> Saved:
    try:
        return _saved(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _saved(content: Any) -> Saved:
    if not isinstance(content, dict) or "version" not in content:
        raise ValueError("it has no 'version', so it is not a params.json from `pyhalgrad fit`")
    version = content.pop("version")
    if type(version) not in (int, float):
        raise ValueError(f"'version' must be a number, without quotes, not {version!r}")
    if version != VERSION:
        raise ValueError(f"its format version is {version!r}, and this pyhalgrad reads {VERSION}")
    for key, value in content.items():
        if key not in _KEYS:
            raise unknown("unknown key", key, _KEYS)
        if not isinstance(value, _KEYS[key][0]):
            raise ValueError(f"{key!r} must be {_KEYS[key][1]}")
    for key in ("filter", "params"):
        if key not in content:
            raise ValueError(f"{key!r} is missing")
    params, fixed = content["params"], content.get("fixed", {})
    _without_repeats([*params.items(), *fixed.items()])
    return Saved(content["filter"], content.get("relax", False), params, fixed)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = value
    return found
