"""Recover the settings of a local Laplacian retouch from a before/after pair.

The "after" picture comes from the NumPy and SciPy filter below, which shares no code with
pyhalgrad. Gradient descent through pyhalgrad's filter then finds the alpha and beta that made it.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import data

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.files.whole_files import replacing

START = {"alpha": 0.0, "beta": 1.0}  # These change nothing.


def halve(plane: np.ndarray) -> np.ndarray:
    for axis in (0, 1):
        plane = ndimage.correlate1d(plane, [1, 3, 3, 1], axis, mode="nearest", origin=-1) / 8
    return plane[::2, ::2]


def double(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return ndimage.zoom(plane, 2, order=1, mode="nearest", grid_mode=True)[: shape[0], : shape[1]]


def pyramid(plane: np.ndarray, depth: int) -> list[np.ndarray]:
    return [plane] + (pyramid(halve(plane), depth - 1) if depth > 1 else [])


def retouch(photo: np.ndarray, alpha: float, beta: float, tones: int = 8) -> np.ndarray:
    """The fast local Laplacian filter of Aubry et al. 2014, on RGB in [0, 1]."""
    grey = photo @ [0.299, 0.587, 0.114]
    guides = pyramid(grey, 8)
    bands = [np.zeros_like(guide) for guide in guides]
    for tone in np.linspace(0, 1, tones):
        offset = grey - tone
        bump = offset * np.exp(-0.5 * (offset * (tones - 1)) ** 2)
        levels = pyramid(tone + beta * offset + alpha * bump, len(guides))
        for i, (band, guide) in enumerate(zip(bands, guides, strict=True)):
            coarser = double(levels[i + 1], guide.shape) if i + 1 < len(levels) else 0
            band += np.maximum(1 - np.abs(guide - tone) * (tones - 1), 0) * (levels[i] - coarser)
    result = bands.pop()
    for band in reversed(bands):
        result = band + double(result, band.shape)
    return (photo + 0.01) * ((result + 0.01) / (grey + 0.01))[..., None] - 0.01


def draw(pictures: dict[str, np.ndarray], path: list[dict], truth: dict, losses: list) -> Figure:
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    top, bottom = figure.subfigures(2, 1)
    for axes, (title, picture) in zip(top.subplots(1, 3), pictures.items(), strict=True):
        axes.imshow(np.clip(picture, 0, 1))
        axes.set_title(title)
        axes.set_axis_off()
    settings, loss = bottom.subplots(1, 2)
    for name, value in truth.items():
        (line,) = settings.plot([params[name] for params in path], marker=".", label=name)
        settings.axhline(value, color=line.get_color(), linestyle=":")
    settings.set(xlabel="step", title="Settings (dotted: the true ones)")
    settings.legend()
    loss.semilogy(losses, marker=".")
    loss.set(xlabel="step", title="Mean squared error")
    for axes in (settings, loss):
        axes.locator_params("x", integer=True)
    return figure


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alpha", type=float, default=1.2, help="detail added (default 1.2)")
    parser.add_argument("--beta", type=float, default=0.7, help="contrast kept (default 0.7)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for demo.png")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    truth = {"alpha": args.alpha, "beta": args.beta}

    photo = data.coffee() / np.float32(255)
    target = retouch(photo, **truth).astype(np.float32)

    path: list[dict] = []
    losses: list[float] = []

    def record(step: int, params: dict, loss: float) -> None:
        path.append(dict(params))
        losses.append(loss)

    began = time.perf_counter()
    result = phg.fit(filters.local_laplacian, photo, target, init=START, callback=record)
    print(f"{len(path)} steps in {time.perf_counter() - began:.2f} s, loss {result.loss:.1e}")
    for name, value in truth.items():
        print(f"{name:5}  true {value:.5f}  recovered {result.params[name]:.5f}")

    fitted = filters.local_laplacian(photo, **result.params)
    pictures = {"Before": photo, "After (NumPy and SciPy)": target, "Recovered": fitted}
    with replacing(args.out / "demo.png") as file:
        draw(pictures, path, truth, losses).savefig(file, format="png", dpi=100)
    print(f"wrote {args.out / 'demo.png'}")
    return result.params


if __name__ == "__main__":
    main()
