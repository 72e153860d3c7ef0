"""Train a small HDRNet (Gharbi et al. 2017) in PyTorch, through `filters.bilateral_slice`.

    python -m apps.hdrnet [--device cuda]

A network looks at a thumbnail and predicts a bilateral grid of colour maps, which is sliced at full
size under a learned guide. It learns a local tone mapping, made with SciPy, from crops of
scikit-image's photographs, and is scored on one that it has not seen. A training step is also
timed with the slicing done by `grid_sample`.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import data
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from pyhalgrad import filters

from ._files import save_figure

DEPTH, THUMBNAIL = 8, 64

Slicer = Callable[[Tensor, Tensor, Tensor], Tensor]


def slice_with_pyhalgrad(image: Tensor, guide: Tensor, grid: Tensor) -> Tensor:
    return filters.bilateral_slice(image, guide, grid, channel_axis=1)


def slice_with_grid_sample(image: Tensor, guide: Tensor, grid: Tensor) -> Tensor:
    y, x = ((torch.arange(n, device=guide.device) + 0.5) / n for n in guide.shape[1:])
    where = torch.stack(torch.broadcast_tensors(x, y[:, None], guide), -1)[:, None] * 2 - 1
    maps = functional.grid_sample(grid, where, padding_mode="border", align_corners=False)
    maps = maps[:, :, 0].unflatten(1, (3, 4))
    return (maps[:, :, :3] * image[:, None]).sum(2) + maps[:, :, 3]


class HDRNet(nn.Module):
    """It starts as the identity, guided by the mean of the channels."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()

        def layer(inputs: int, stride: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, width, 3, stride, 1, padding_mode="replicate")
            return nn.Sequential(convolution, nn.ReLU())

        self.features = nn.Sequential(layer(3, 2), layer(width, 2))
        self.nearby, self.overall = layer(width, 1), nn.Linear(width, width)
        self.maps = nn.Conv2d(width, 12 * DEPTH, 1)
        self.luma = nn.Parameter(torch.full((3,), 1 / 3))
        identity = torch.eye(3, 4).flatten().repeat_interleave(DEPTH)
        self.maps.load_state_dict({"weight": self.maps.weight * 0, "bias": identity})

    def forward(self, image: Tensor, slicer: Slicer = slice_with_pyhalgrad) -> Tensor:
        thumbnail = functional.interpolate(image, (THUMBNAIL, THUMBNAIL), mode="bilinear")
        features = self.features(4 * thumbnail - 2)
        mixed = self.nearby(features) + self.overall(features.mean((2, 3)))[..., None, None]
        grid = self.maps(mixed.relu()).unflatten(1, (12, DEPTH))
        return slicer(image, torch.einsum("nchw,c->nhw", image, self.luma), grid)


def retouch(photo: np.ndarray) -> np.ndarray:
    """The look to learn: dark regions are lifted, colours are richer, and the tone is warmer."""
    grey = photo.mean(2, keepdims=True)
    surround = ndimage.gaussian_filter(grey, (len(photo) / 16, photo.shape[1] / 16, 0))
    lifted = (grey + 1.3 * (photo - grey)).clip(0, 1) ** (0.5 + 0.8 * surround)
    return (lifted * np.array([1.05, 1, 0.9], np.float32)).clip(0, 1)


def pair(photo: np.ndarray) -> Tensor:
    """The photo and its retouched version, as (2, 3, H, W)."""
    photo = photo / np.float32(255)
    return torch.tensor(np.stack([photo, retouch(photo)]).transpose(0, 3, 1, 2).copy())


def crops(count: int, size: int) -> Tensor:
    """Training pairs, as (2, count, 3, size, size), with their channels shuffled for variety."""
    photos = [data.astronaut(), data.coffee(), data.rocket(), data.immunohistochemistry()]
    rng, pairs = np.random.default_rng(0), []
    for i in range(count):
        photo = photos[i % len(photos)]
        side = rng.integers(250, 400)
        top, left = (rng.integers(n - side) for n in photo.shape[:2])
        at = np.linspace(0, side, size).astype(int)
        pairs.append(pair(photo[np.ix_(top + at, left + at, rng.permutation(3))]))
    return torch.stack(pairs, 1)


def step(model: HDRNet, optimizer: torch.optim.Optimizer, batch: Tensor, slicer: Slicer) -> float:
    optimizer.zero_grad()
    loss = functional.mse_loss(model(batch[0], slicer), batch[1])
    loss.backward()
    optimizer.step()
    return loss.item()  # On a GPU, this waits for the step.


def train(pairs: Tensor, steps: int, batch: int) -> HDRNet:
    torch.manual_seed(0)
    model = HDRNet().to(pairs.device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in (progress := trange(steps, desc="training", disable=None)):
        chosen = pairs[:, torch.randint(pairs.shape[1], (batch,))]
        progress.set_postfix(loss=step(model, optimizer, chosen, slice_with_pyhalgrad))
        schedule.step()
    return model


def step_times(model: HDRNet, batch: Tensor, repeats: int) -> dict[str, float]:
    """The median seconds of a whole training step. The two versions take turns."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    slicers = {"bilateral_slice": slice_with_pyhalgrad, "grid_sample": slice_with_grid_sample}
    torch.testing.assert_close(*(model(batch[0], s) for s in slicers.values()), rtol=0, atol=1e-4)
    times: dict[str, list[float]] = {name: [] for name in slicers}
    for _ in range(repeats + 1):
        for name, slicer in slicers.items():
            start = time.perf_counter()
            step(model, optimizer, batch, slicer)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def psnr(image: Tensor, target: Tensor) -> float:
    return -10 * functional.mse_loss(image, target).log10().item()


def draw(pictures: dict[str, Tensor]) -> Figure:
    figure = Figure(figsize=(4 * len(pictures), 3), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(pictures)), pictures, strict=True):
        axes.imshow(pictures[title].permute(1, 2, 0).cpu())
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=400, help="of training (default 400)")
    parser.add_argument("--size", type=int, default=512, help="of the crops (default 512)")
    parser.add_argument("--batch", type=int, default=4, help="crops in a step (default 4)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the figure")
    args = parser.parse_args(argv)
    if min(args.steps, args.size, args.batch) < 1:
        parser.error("--steps, --size and --batch must be at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    pairs = crops(max(32, args.batch), args.size).to(args.device)
    model = train(pairs, args.steps, args.batch)
    photo, target = pair(data.chelsea()).to(args.device)
    with torch.no_grad():
        result = model(photo[None])[0].clamp(0, 1)
    before, after = psnr(photo, target), psnr(result, target)
    pictures = {f"Input ({before:.1f} dB)": photo, f"Network ({after:.1f} dB)": result}
    save_figure(draw(pictures | {"Target": target}), args.out / "hdrnet.png")
    print(f"on a photo that it has not seen: {after:.1f} dB, from {before:.1f} dB")

    times = step_times(model, pairs[:, : args.batch], repeats=9)
    for name, seconds in times.items():
        print(
            f"a step on {args.batch}x3x{args.size}x{args.size} with {name}: {seconds * 1e3:.1f} ms"
        )
    print(f"the figure is in {args.out}")
    return {"before": before, "after": after, **times}


if __name__ == "__main__":
    main()
