"""Measure a blur from one sharp/blurred pair, and undo it in another photo.

    python -m apps.deblur                                   a demonstration
    python -m apps.deblur --pair SHARP BLURRED [PHOTO ...]  files of your own

The demonstration blurs with SciPy and adds noise. It also runs scikit-image's Richardson-Lucy and
Wiener deconvolution on the same input and kernel, each at its best setting.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import data, metrics, restoration

import pyhalgrad as phg
from pyhalgrad import filters

from ._files import save_figure, save_text


def estimate_kernel(sharp: np.ndarray | Path, blurred: np.ndarray | Path, size: int) -> np.ndarray:
    start = {"kernel": np.full((size, size), size**-2, np.float32)}
    bounds = {"kernel": (0, None)}
    result = phg.fit(
        filters.convolve, sharp, blurred, start, bounds=bounds, method="lm", tolerance=1e-4
    )
    return result.params["kernel"]


def deconvolve(blurred: np.ndarray, kernel: np.ndarray, weight: float, steps: int) -> np.ndarray:
    """The image that best explains `blurred`, at a price of `weight` for its total variation."""
    result = phg.fit(
        filters.convolve,
        (),
        blurred,
        {"image": blurred},
        fixed={"kernel": kernel},
        penalty=lambda image: weight * filters.total_variation(image, 0.005, isotropic=True),
        steps=steps,
    )
    return np.clip(result.params["image"], 0, 1)


def shake(size: int) -> np.ndarray:
    """The trace that a point of light leaves as the camera swerves."""
    t = np.linspace(-1, 1, 500)
    rows, columns = 0.5 * np.sin(3 * t) + 0.4 * t * t - 0.15, 0.8 * t
    counts = np.histogram2d(rows, columns, size, [(-1, 1), (-1, 1)])[0]
    return counts / counts.sum()


def rivals(blurred: np.ndarray, kernel: np.ndarray) -> dict[str, list[np.ndarray]]:
    """Each method's results over a range of settings, padded so that the borders do not ring."""
    margin = 4 * len(kernel)
    wide, inside = np.pad(blurred, margin, "symmetric"), (slice(margin, -margin),) * 2
    return {
        "Richardson-Lucy": [
            restoration.richardson_lucy(wide, kernel, n)[inside]
            for n in (5, 10, 15, 20, 30, 50, 80)
        ],
        "Wiener": [restoration.wiener(wide, kernel, b)[inside] for b in np.geomspace(1e-3, 1, 13)],
    }


def draw(pictures: dict[str, np.ndarray], kernel: np.ndarray) -> Figure:
    figure = Figure(figsize=(3.2 * (len(pictures) + 1), 3.5), layout="constrained")
    panels = {"Estimated kernel": kernel / kernel.max(), **pictures}
    for axes, title in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.imshow(panels[title], cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def demonstrate(
    out: Path, size: int, weight: float, steps: int, stride: int = 1
) -> dict[str, float]:
    """Each method's PSNR, and the estimated kernel's relative error."""
    random, truth = np.random.default_rng(0), shake(size)

    def shoot(scene: np.ndarray) -> np.ndarray:
        noisy = ndimage.convolve(scene, truth) + random.normal(0, 0.01, scene.shape)
        return np.clip(noisy, 0, 1).astype(np.float32)

    def psnr(image: np.ndarray) -> float:
        return metrics.peak_signal_noise_ratio(scene, np.clip(image, 0, 1), data_range=1)

    chart, scene = (x[::stride, ::stride] / np.float32(255) for x in (data.coins(), data.camera()))
    kernel = estimate_kernel(chart, shoot(chart), size)
    blurred = shoot(scene)
    results = {"Blurred": blurred}
    results |= {name: max(tries, key=psnr) for name, tries in rivals(blurred, kernel).items()}
    results["Total variation"] = deconvolve(blurred, kernel, weight, steps)
    pictures = {f"{name} ({psnr(image):.1f} dB)": image for name, image in results.items()}
    save_figure(draw(pictures, kernel), out / "deblur.png")
    error = float(np.linalg.norm(kernel - truth) / np.linalg.norm(truth))
    print(f"kernel error {error:.1%}", *pictures, sep="\n")
    return {name: psnr(image) for name, image in results.items()} | {"kernel error": error}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("photos", nargs="*", type=Path, help="photos with the pair's blur")
    parser.add_argument("--pair", nargs=2, type=Path, metavar=("SHARP", "BLURRED"))
    parser.add_argument("--size", type=int, default=15, help="of the kernel (default 15)")
    parser.add_argument(
        "--weight", type=float, default=1.5e-3, help="of the prior; more for more noise"
    )
    parser.add_argument("--steps", type=int, default=100, help="of L-BFGS (default 100)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args(argv)
    if args.photos and not args.pair:
        parser.error("photos need --pair, which shows their blur")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.pair:
        kernel = estimate_kernel(args.pair[0], args.pair[1], args.size)
        save_text(args.out / "kernel.txt", kernel)
        save_figure(draw({}, kernel), args.out / "deblur.png")
        for path in args.photos:
            photo = np.atleast_3d(phg.imread(path))
            colours = photo[..., : 3 if photo.shape[2] >= 3 else 1]
            colours[:] = deconvolve(colours, kernel, args.weight, args.steps)
            phg.imwrite(args.out / f"{path.name}.deblurred.png", photo)
    else:
        demonstrate(args.out, args.size, args.weight, args.steps)
    print(f"the results are in {args.out}")


if __name__ == "__main__":
    main()
