"""Saving the apps' results, whole or not at all."""

from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad.files.whole_files import replacing


def save_figure(figure: Any, path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)


def save_text(path: Path, rows: np.ndarray, **options: Any) -> None:
    with replacing(path) as file:
        np.savetxt(file, rows, **options)
