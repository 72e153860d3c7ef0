"""The figure that `fit` writes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pyhalgrad.files.whole_files import replacing

_LONGEST_SIDE = 1200  # Matplotlib's memory use is many times an image's.


def write_figure(
    path: Path, image: np.ndarray, target: np.ndarray, result: np.ndarray, losses: Sequence[float]
) -> None:
    from matplotlib.figure import Figure

    image, target, result = map(_thinned, (image, target, result))
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    panels = figure.subplot_mosaic([["Input", "Target", "Result"], ["Error", "Loss", "Loss"]])
    for title, picture in (("Input", image), ("Target", target), ("Result", result)):
        shown = picture[..., :3] if picture.shape[2] >= 3 else picture[..., 0]
        panels[title].imshow(np.clip(shown, 0, 1), cmap="gray", vmin=0, vmax=1)
    error = panels["Error"].imshow(np.abs(result - target).mean(axis=2), cmap="magma", vmin=0)
    figure.colorbar(error, label="mean |result - target| over the channels", location="bottom")
    panels["Loss"].plot(losses, marker=".")
    panels["Loss"].set(xlabel="step", yscale="log" if min(losses, default=0) > 0 else "linear")
    panels["Loss"].locator_params("x", integer=True)
    for title, axes in panels.items():
        axes.set_title(title)
        if title != "Loss":
            axes.set_axis_off()
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _thinned(image: np.ndarray) -> np.ndarray:
    step = -(-max(image.shape[:2]) // _LONGEST_SIDE)
    return np.atleast_3d(image[::step, ::step])
