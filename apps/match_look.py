"""Learn a look from before/after pairs, apply it to new photos, and export it as a .cube file.

    python -m apps.match_look                                   a demonstration
    python -m apps.match_look --pairs BEFORE AFTER [PHOTO ...]  two folders of your own

The demonstration's look is made with scikit-image and SciPy, from other operations than those that
are fitted, and is judged on a photograph that the fit never sees.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import color, data, metrics

import pyhalgrad as phg
from pyhalgrad import filters

from ._files import save_figure, save_text

Params = dict[str, Any]


def lattice(size: int) -> np.ndarray:
    """The table that changes nothing: each colour at [blue, green, red]."""
    return np.stack(np.mgrid[:size, :size, :size][::-1], -1).astype(np.float32) / (size - 1)


START = {
    "gains": np.ones(3, np.float32),
    "curve": np.linspace(0, 1, 17, dtype=np.float32),
    "table": lattice(9),
    "alpha": 0.0,
    "beta": 1.0,
}


def grade(photo: np.ndarray, gains: Any, curve: Any, table: Any, **_: float) -> np.ndarray:
    """The part of the look that depends on a pixel's colour alone."""
    return filters.lut3d(filters.tone_curve(filters.white_balance(photo, gains), curve), table)


def look(photo: np.ndarray, alpha: float, beta: float, **colour: Any) -> np.ndarray:
    return filters.local_laplacian(grade(photo, **colour), alpha, beta)


def roughness(curve: Any, table: Any, **_: Any) -> Any:
    """Keeps the look smooth, which also carries it over to colours that no pair shows."""

    def bend(x: Any) -> Any:
        return np.mean((x[2:] - 2 * x[1:-1] + x[:-2]) ** 2)

    turned = table, table.transpose(1, 0, 2, 3), table.transpose(2, 1, 0, 3)
    return 0.03 * sum(map(bend, (curve, *turned)))


def learn(befores: Any, afters: Any, steps: int) -> phg.Result:
    bounds = {"gains": (0.1, 10)}
    return phg.fit(look, befores, afters, START, bounds=bounds, penalty=roughness, steps=steps)


def write_cube(path: Path, params: Params, size: int = 33) -> None:
    """Red varies fastest in a .cube file, as it does in `lattice`."""
    colours = grade(lattice(size).reshape(size * size, size, 3), **params)
    rows = np.clip(colours, 0, 1).reshape(-1, 3)
    save_text(path, rows, fmt="%.6f", header=f"LUT_3D_SIZE {size}", comments="")


def retouch(photo: np.ndarray) -> np.ndarray:
    """Warm, with an S curve, lifted blacks, muted colour, teal shadows and added clarity."""
    warm = (photo * [1.0, 0.92, 0.78]) ** 0.85
    contrasty = 0.07 + 0.9 * (0.4 * warm + 0.6 * warm * warm * (3 - 2 * warm))
    light, a, b = np.moveaxis(color.rgb2lab(contrasty), -1, 0)
    tint = np.tanh((light - 45) / 30)
    detail = light - ndimage.gaussian_filter(light, 8)
    clear = np.clip(light + 2.5 * np.tanh(detail / 6), 1, 99)
    lab = np.stack([clear, 0.65 * a + 5 * tint, 0.65 * b + 10 * tint], -1)
    return color.lab2rgb(lab).astype(np.float32)


def draw(pictures: dict[str, np.ndarray], result: phg.Result) -> Figure:
    figure = Figure(figsize=(3.4 * len(pictures) + 3, 2.7), layout="constrained")
    *panels, loss = figure.subplots(1, len(pictures) + 1)
    for axes, (title, picture) in zip(panels, pictures.items(), strict=True):
        axes.imshow(np.clip(picture, 0, 1))
        axes.set_title(title)
        axes.set_axis_off()
    loss.semilogy(result.history)
    loss.set(xlabel="step", title="Loss on the training pairs")
    return figure


def demonstrate(out: Path, steps: int, stride: int = 1) -> tuple[phg.Result, float]:
    """The fit, and its PSNR on the photograph held out."""
    sources = data.astronaut(), data.chelsea(), data.rocket(), data.stereo_motorcycle()[0]
    *befores, new = (x[::stride, ::stride] / np.float32(255) for x in (*sources, data.coffee()))
    result = learn(befores, [retouch(photo) for photo in befores], steps)
    wanted, matched = retouch(new), np.clip(look(new, **result.params), 0, 1)
    before, after = (metrics.peak_signal_noise_ratio(wanted, x) for x in (new, matched))
    print(f"on a photo that was not fitted: {after:.1f} dB, from {before:.1f} dB untouched")
    pictures = {"A new photo": new, "The look": wanted, f"Matched ({after:.1f} dB)": matched}
    save_figure(draw(pictures, result), out / "match_look.png")
    return result, after


def apply(path: Path, params: Params, out: Path) -> np.ndarray:
    photo = np.atleast_3d(phg.imread(path))
    channels = 3 if photo.shape[2] >= 3 else 1
    matched = look(np.repeat(photo[..., :channels], 3 // channels, axis=2), **params)
    phg.imwrite(out / f"{path.name}.look.png", np.dstack([matched, photo[..., channels:]]))
    return matched


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("photos", nargs="*", type=Path, help="photos to give the look to")
    parser.add_argument(
        "--pairs", nargs=2, metavar=("BEFORE", "AFTER"), help="colour images, paired by name"
    )
    parser.add_argument("--steps", type=int, default=100, help="of L-BFGS (default 100)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args(argv)
    if missing := [path for path in args.photos if not path.is_file()]:
        parser.error(f"no such photo: {missing[0]}")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.pairs:
        result = learn(*args.pairs, args.steps)
        chart = color.hsv2rgb(
            np.dstack([*np.mgrid[0:1:192j, 0:1:256j][::-1], np.full((192, 256), 0.8)])
        )
        pictures = {
            "A colour chart": chart,
            "Graded": grade(chart.astype(np.float32), **result.params),
        }
        save_figure(draw(pictures, result), args.out / "match_look.png")
    else:
        result, _ = demonstrate(args.out, args.steps)
    write_cube(args.out / "look.cube", result.params)
    for path in args.photos:
        apply(path, result.params, args.out)
    print(f"{result.message}, with loss {result.loss:.2g}; the results are in {args.out}")


if __name__ == "__main__":
    main()
