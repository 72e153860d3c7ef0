"""Direct two-view alignment: two full depth maps and the relative pose, from the pixels alone.

python -m apps.photometric synthetic    recover a known pose from a standing start
python -m apps.photometric motorcycle   refine OpenCV's stereo matcher on a real pair
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial.transform import Rotation
from skimage import data, transform

import pyhalgrad as phg

from ._files import save_figure
from .two_views import patch_error, photometric_error, visible

Unknowns = dict[str, np.ndarray]
Panels = dict[str, tuple[np.ndarray, tuple[float, float] | None]]  # Pictures and colour limits.

MAPS = ("nearness_0", "nearness_1")
OUTLIER = 0.02  # Huber's loss grows only linearly beyond this residual.
HIDDEN = 2.0  # A point is hidden behind a surface whose disparity is greater by this many pixels.

# CROSS @ w is the matrix that takes the cross product with w.
CROSS = np.cross(np.eye(3)[:, None], np.eye(3)).transpose(2, 1, 0).astype(np.float32)


def single(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.float32)


@dataclass(frozen=True)
class Views:
    images: np.ndarray  # (2, C, H, W) float32
    cameras: np.ndarray  # (2, 4) float32: fx, fy, cx, cy

    def halved(self) -> "Views":
        height, width = (n // 2 for n in self.images.shape[2:])
        blocks = self.images[..., : 2 * height, : 2 * width].reshape(2, -1, height, 2, width, 2)
        return Views(blocks.mean(axis=(3, 5)), self.cameras / 2 - single([0, 0, 0.25, 0.25]))


@dataclass(frozen=True)
class Weights:
    """The size of each term, beside a photometric error that is a difference of intensities."""

    smoothness: float  # For a step of one pixel in disparity between neighbours.
    edge: float = np.inf  # An intensity step this large cuts the smoothness across it to 1/e.
    patches: float = 0.0
    flatness: float = 0.02  # For a step of 1 in tilt between neighbours.


def motions(pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 3x4 matrices there and back, for a pose of six numbers: a rotation, then a translation.

    The rotation is its axis times 2 tan(angle / 2), for which Cayley's formula has no special case.
    """
    turn, shift = pose[:3], pose[3:, None]
    cross = CROSS @ turn
    rotation = np.eye(3, dtype=np.float32) + (cross + cross @ cross / 2) / (1 + turn @ turn / 4)
    back = rotation.transpose()
    return np.concatenate([rotation, shift], 1), np.concatenate([back, -(back @ shift)], 1)


def steps(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return plane[..., 1:] - plane[..., :-1], plane[..., 1:, :] - plane[..., :-1, :]


def refine(
    views: Views, start: Unknowns, fixed: Unknowns, weights: Weights, count: int, cg_steps: int
) -> Unknowns:
    """`count` steps of Levenberg-Marquardt, with what each view can see held as it starts.

    The unknowns are "pose", the inverse depths "nearness_0" and "nearness_1", and for the patch
    term the normals "tilt_0" and "tilt_1". Each is in `start` or in `fixed`.
    """
    known = start | fixed
    cameras = views.cameras, views.cameras[::-1].copy()
    focal = float(views.cameras[0, 0])
    margin = HIDDEN / max(focal * float(np.linalg.norm(known["pose"][3:])), 1e-6)
    seen = [
        visible(known[f"nearness_{i}"], known[f"nearness_{1 - i}"], motion, cameras[i], margin)
        for i, motion in enumerate(motions(known["pose"]))
    ]
    splines, greys = views.images, views.images.mean(axis=1)
    for axis in (2, 3):
        splines = ndimage.spline_filter1d(splines, 2, axis, np.float32, mode="nearest")
    links = [
        [weights.smoothness * np.exp(-np.abs(step).mean(0) / weights.edge) for step in steps(image)]
        for image in views.images
    ]

    def residuals(pose: np.ndarray, **maps: np.ndarray) -> tuple[np.ndarray, ...]:
        terms = []
        # Smoothness is measured on disparity. On depth itself it would favour a long baseline and
        # a flat scene, which explain two views almost as well as the truth does.
        to_disparity = focal * np.sqrt(np.sum(pose[3:] * pose[3:]))
        for i, motion in enumerate(motions(pose)):
            nearness, geometry = maps[f"nearness_{i}"], (motion, cameras[i])
            errors = photometric_error(views.images[i], splines[1 - i], nearness, *geometry)
            terms.append(seen[i] * errors)
            terms += [w * s * to_disparity for w, s in zip(links[i], steps(nearness), strict=True)]
            if weights.patches:
                tilt = maps[f"tilt_{i}"]
                errors = patch_error(greys[i], greys[1 - i], nearness, tilt, *geometry)
                terms.append(weights.patches * seen[i] * errors)
                terms += [weights.flatness * step for step in steps(tilt)]
        return tuple(terms)

    return phg.least_squares(
        residuals,
        start,
        fixed=fixed,
        bounds=dict.fromkeys(MAPS, (1e-3, None)),
        loss="huber",
        loss_scale=OUTLIER,
        steps=count,
        cg_steps=cg_steps,
    ).params


def align(views: Views) -> Unknowns:
    """The pose and both depth maps, coarse to fine from no motion and a flat scene."""
    pyramid = [views]
    while min(pyramid[0].images.shape[2:]) >= 30:
        pyramid.insert(0, pyramid[0].halved())
    found = {"pose": np.zeros(6, np.float32)} | dict.fromkeys(MAPS, np.ones((1, 1), np.float32))
    for level in pyramid:
        size = level.images.shape[2:]
        if level is not views:  # Depths would otherwise fit the aliasing, and trap the pose.
            soft = ndimage.gaussian_filter(level.images, 0.8, mode="nearest", axes=(2, 3))
            level = Views(soft, level.cameras)
        found |= {name: transform.resize(found[name], size, mode="edge") for name in MAPS}
        # Small levels are cheap, and leave the large ones little to do.
        effort = (8, 50) if min(size) < 200 else (4, 60) if min(size) < 400 else (3, 40)
        found = refine(level, found, {}, Weights(smoothness=0.04), *effort)
    return found


def render(height: int, width: int, pose: np.ndarray) -> tuple[Views, np.ndarray]:
    """Two noisy views of a photograph draped over hills, and the first one's depths.

    Rays are traced in NumPy and SciPy, with no code in common with the alignment.
    """
    focal, centre = 0.8 * width, np.array([width - 1, height - 1]) / 2
    photo = data.coffee() / 255

    def depth(right: np.ndarray, down: np.ndarray) -> np.ndarray:
        hill = np.exp(-((right + 0.1) ** 2 + down**2) / 0.06)
        return 1.2 - 0.35 * hill - 0.3 * down + 0.08 * np.sin(7 * right)

    rows, columns = np.mgrid[:height, :width]
    rays = np.dstack([(np.dstack([columns, rows]) - centre) / focal, np.ones((height, width))])
    rotation = Rotation.from_quat([*pose[:3], 2]).as_matrix()
    origin, directions = -pose[3:] @ rotation, rays @ rotation
    hits = origin + directions
    for _ in range(20):
        reach = (depth(*(hits[..., i] / hits[..., 2] for i in range(2))) - origin[2])[..., None]
        hits = origin + directions * reach / directions[..., 2:]

    size = np.array(photo.shape[:2])
    blur = max(size[0] / height - 1, 0) / 2  # Against aliasing in small renderings.
    planes = ndimage.gaussian_filter(np.moveaxis(photo, 2, 0), (0, blur, blur))
    images = []
    for points in (rays, hits):
        at = points[..., 1::-1] / points[..., 2:] * 0.8 * size[0] + size / 2
        at = np.moveaxis(at, 2, 0)
        images.append([ndimage.map_coordinates(plane, at, mode="reflect") for plane in planes])
    noisy = np.random.default_rng(0).normal(images, 1 / 255).astype(np.float32)
    cameras = single([[focal, focal, *centre]] * 2)
    return Views(noisy, cameras), depth(rays[..., 0], rays[..., 1])


def pose_errors(found: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """The relative errors of the rotation and of the translation's direction."""
    norm = np.linalg.norm
    direction = found[3:] / norm(found[3:]) - truth[3:] / norm(truth[3:])
    return float(norm(found[:3] - truth[:3]) / norm(truth[:3])), float(norm(direction))


def synthetic(height: int, width: int, pose: np.ndarray) -> tuple[dict[str, float], Panels]:
    views, depth = render(height, width, pose)
    found = align(views)
    scale = np.linalg.norm(pose[3:]) / np.linalg.norm(found["pose"][3:])
    recovered = scale / found["nearness_0"]
    rotation, direction = pose_errors(found["pose"], pose)
    scores = {
        "rotation error, %": 100 * rotation,
        "translation direction error, %": 100 * direction,
        "median depth error, %": 100 * float(np.median(np.abs(recovered / depth - 1))),
    }
    first, second = np.moveaxis(views.images, 1, 3).clip(0, 1)
    limits = depth.min(), depth.max()
    return scores, {
        "First view": (first, None),
        "Second view": (second, None),
        "True depth": (depth, limits),
        "Recovered depth": (recovered, limits),
    }


def motorcycle(rows: slice = slice(None), count: int = 6) -> tuple[dict[str, float], Panels]:
    """The pair is rectified and calibrated, so the pose is known, and disparity is along x."""
    import cv2

    left, right, truth = (array[rows] for array in data.stereo_motorcycle())
    focal, cx, cy, cx_offset, baseline = 994.978, 311.193, 254.877, 31.086, 0.193001
    cameras = [[focal, focal, cx + offset, cy - (rows.start or 0)] for offset in (0, cx_offset)]
    images = np.moveaxis(single([left, right]) / 255, 3, 1).copy()

    matcher = cv2.StereoSGBM.create(0, 80, 5, P1=600, P2=2400)
    mirrored = matcher.compute(right[:, ::-1], left[:, ::-1])
    matches = matcher.compute(left, right) / 16, mirrored[:, ::-1] / 16
    found = {}
    for i, disparity in enumerate(matches):
        # A pixel with no match starts from the nearest one in its row.
        _, nearest = ndimage.distance_transform_edt(disparity <= 0, (1e3, 1), return_indices=True)
        found[MAPS[i]] = single((disparity[tuple(nearest)] + cx_offset) / (focal * baseline))
        found[f"tilt_{i}"] = np.zeros((2, *disparity.shape), np.float32)
    pose = {"pose": single([0, 0, 0, -baseline, 0, 0])}
    weights = Weights(smoothness=0.15, edge=0.05, patches=0.1)
    found = refine(Views(images, single(cameras)), found, pose, weights, count, 20)

    refined = found["nearness_0"] * focal * baseline - cx_offset
    covered = (matches[0] > 0) & np.isfinite(truth)
    scores = {"pixels that SGBM covers, %": 100 * covered.mean()}
    panels: Panels = {"Left view": (left, None), "Refined disparity": (refined, (5, 62))}
    for name, disparity in (("SGBM", matches[0]), ("refined", refined)):
        errors = np.where(covered, np.abs(disparity - truth), np.nan)
        scores[f"mean error, {name}, px"] = np.nanmean(errors)
        scores[f"median error, {name}, px"] = np.nanmedian(errors)
        panels[f"Error in pixels, {name}"] = errors, (0, 1)
    return scores, panels


def draw(panels: Panels) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    for axes, title in zip(figure.subplots(2, 2).flat, panels, strict=True):
        picture, limits = panels[title]
        shown = axes.imshow(picture, clim=limits)
        if limits is not None:
            figure.colorbar(shown, shrink=0.8)
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description="Direct two-view alignment.")
    parser.add_argument(
        "scene", nargs="?", choices=("synthetic", "motorcycle"), default="synthetic"
    )
    parser.add_argument("--size", type=int, nargs=2, default=(480, 640), metavar=("H", "W"))
    parser.add_argument(
        "--pose",
        type=float,
        nargs=6,
        default=(0.03, -0.08, 0.04, 0.15, 0.03, 0.05),
        help="the synthetic scene's rotation, then its translation; the scene is about 1.2 away",
    )
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the figure")
    args = parser.parse_args(argv)
    pose = single(args.pose)
    if min(args.size) < 8 or not (np.isfinite(pose).all() and pose[:3].any() and pose[3:].any()):
        parser.error("--size must be at least 8 by 8, and --pose must both turn and move")
    args.out.mkdir(parents=True, exist_ok=True)

    height, width = args.size
    began = time.perf_counter()
    scores, panels = motorcycle() if args.scene == "motorcycle" else synthetic(height, width, pose)
    scores["seconds"] = time.perf_counter() - began
    for name, value in scores.items():
        print(f"{name:32} {value:.3f}")
    path = args.out / f"photometric_{args.scene}.png"
    save_figure(draw(panels), path)
    print(f"wrote {path}")
    return scores


if __name__ == "__main__":
    main()
