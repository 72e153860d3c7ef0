"""For each built-in operator: arguments to test it on, and what other libraries make of them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import cv2
import kornia
import numpy as np
import operators_in_torch
import torch
from PIL import Image
from scipy import interpolate, ndimage
from skimage import color, data, metrics, morphology, transform

IMAGES = ("image", "raw", "a", "b", "guide", "flow", "output")


class Draw:
    """Seeded arguments for one image size."""

    def __init__(self, height, width, channels, seed):
        self.size, self.channels, self.rng = (height, width), channels, np.random.default_rng(seed)

    def image(self, channels=None):
        """A noisy photograph inside (0, 1), so that no pixel is on a kink or ties with another."""
        rows, columns = (np.linspace(40, 250, n).astype(int) for n in self.size)
        bands = np.arange(channels or self.channels) % 3
        photo = ASTRONAUT[np.ix_(rows, columns + 100, bands)] / 255
        return 0.8 * photo + self.rng.uniform(0.001, 0.199, photo.shape)

    def near(self, centre, spread):
        return centre + spread * self.rng.normal(size=np.shape(centre))

    def homography(self):
        extent = max(self.size)
        slant = [[1.05, 0.1, -1.3], [-0.08, 0.97, 0.6], [0.1 / extent, -0.05 / extent, 1.0]]
        return slant * self.near(np.ones((3, 3)), 0.01)


@dataclass(frozen=True)
class Case:
    """`draw` gives the positional arguments by name; `variants` are other sets of options.

    `library` takes the same arguments, and agrees to `tolerance` from `margin` pixels inwards.
    """

    draw: Callable[[Draw], dict]
    library: Callable | None = None
    options: dict = field(default_factory=dict)
    variants: tuple[dict, ...] = ()
    channels: tuple[int, ...] = (3, 1, 4)
    margin: int = 0
    tolerance: float = 2e-5

    def arguments(self, height, width, channels=None, seed=0, dtype=np.float32):
        """Values that float32 holds exactly, so that both precisions get the same problem."""
        drawn = self.draw(Draw(height, width, channels or self.channels[0], seed))
        rounded = {name: np.asarray(value, np.float32) for name, value in drawn.items()}
        return {name: v.astype(dtype) if v.ndim else float(v) for name, v in rounded.items()}


def has_channels(name, value):
    return name in IMAGES and np.ndim(value) == 3


def to_torch(arguments, dtype=torch.float64):
    """Leaf tensors, with the images planar."""
    planar = (np.moveaxis(v, 2, 0) if has_channels(k, v) else v for k, v in arguments.items())
    return [torch.tensor(np.array(v, order="C"), dtype=dtype, requires_grad=True) for v in planar]


def from_torch(tensor, name="image"):
    array = tensor.detach().numpy()
    return np.moveaxis(array, 0, 2) if has_channels(name, array) else array


def oracle(name, arguments, options):
    """The float64 output, and a pullback that gives the gradients by name."""
    leaves = to_torch(arguments)
    output = getattr(operators_in_torch, name)(*leaves, **options)

    def pullback(cotangent):
        (planar,) = to_torch({"image": cotangent})
        gradients = torch.autograd.grad(output, leaves, planar, materialize_grads=True)
        return {key: from_torch(g, key) for key, g in zip(arguments, gradients, strict=True)}

    return from_torch(output), pullback


def _blur(image, sigma, radius=None):
    return ndimage.gaussian_filter(image, sigma, mode="nearest", radius=radius, axes=(0, 1))


def _kornia(function, *images, **keywords):
    batches = [tensor[None] for tensor in to_torch(dict(zip(IMAGES, images, strict=False)))]
    return from_torch(function(*batches, **keywords)[0])


def _joint_bilateral(image, guide, sigma_s, sigma_r, radius=None):
    return _kornia(
        kornia.filters.joint_bilateral_blur,
        image,
        guide,
        kernel_size=2 * (radius or int(np.ceil(2 * sigma_s))) + 1,
        sigma_color=sigma_r,
        sigma_space=(sigma_s, sigma_s),
        border_type="replicate",
        color_distance_type="l2",
    )


def _guided(image, guide, eps, radius=4):
    keywords = {"kernel_size": 2 * radius + 1, "eps": eps, "border_type": "replicate"}
    return _kornia(kornia.filters.guided_blur, guide, image, **keywords)


def _morphology(function):
    def library(image, radius=1, footprint="square"):
        mask = morphology.disk(radius) if footprint == "disk" else np.ones([2 * radius + 1] * 2)
        return function(image, footprint=mask[..., None], mode="nearest")

    return library


def _warp(image, flow):
    at = np.indices(image.shape[:2]) + flow.transpose(2, 0, 1)[::-1]
    planes = image.transpose(2, 0, 1)
    return np.dstack([ndimage.map_coordinates(p, at, order=1, mode="nearest") for p in planes])


def _homography(image, matrix, height=None, width=None, mode="nearest"):
    shape = (height or image.shape[0], width or image.shape[1])
    mode = {"nearest": "edge"}.get(mode, mode)
    return transform.warp(image, matrix, output_shape=shape, order=1, mode=mode, clip=False)


def _resize(image, height, width, method="bilinear", antialias=True):
    if not antialias:
        flag = cv2.INTER_CUBIC if method == "bicubic" else cv2.INTER_LINEAR
        return np.atleast_3d(cv2.resize(image, (width, height), interpolation=flag))
    planes = [Image.fromarray(np.float32(plane)) for plane in image.transpose(2, 0, 1)]
    return np.dstack([p.resize((width, height), Image.Resampling[method.upper()]) for p in planes])


def _ssim_map(a, b):
    return metrics.structural_similarity(
        a,
        b,
        data_range=1,
        channel_axis=2,
        gaussian_weights=True,
        use_sample_covariance=False,
        full=True,
    )[1]


def _lut(image, table):
    axes = [np.linspace(0, 1, n) for n in table.shape[:3]]
    return interpolate.interpn(axes, table, image[..., ::-1].clip(0, 1))


def _linear(image):
    """scikit-image's decoding, which it offers only on the way to XYZ."""
    return color.rgb2xyz(np.stack([image] * 3, -1))[..., 1]


def _pair(d):
    return {"a": d.image(), "b": d.image()}


def _single(d):
    return {"image": d.image()}


def _wide_range(d):
    return 1.4 * d.image() - 0.2


ASTRONAUT = data.astronaut()
LUMA, RGB = (3, 1), (3,)
DISKS = ({"radius": 0}, {"radius": 3, "footprint": "disk"})

CASES = {
    "gaussian_blur": Case(
        lambda d: {"image": d.image(), "sigma": 1.3}, _blur, variants=({"radius": 2},)
    ),
    "unsharp_mask": Case(
        lambda d: {"image": d.image(), "sigma": 1.3, "amount": 1.5},
        lambda image, sigma, amount, **kw: image + amount * (image - _blur(image, sigma, **kw)),
        variants=({"radius": 2},),
    ),
    "box_filter": Case(
        _single,
        lambda image, radius: ndimage.uniform_filter(
            image, 2 * radius + 1, mode="nearest", axes=(0, 1)
        ),
        {"radius": 2},
        ({"radius": 0}, {"radius": 30}),
    ),
    "convolve": Case(
        lambda d: {"image": d.image(), "kernel": d.near(np.full((4, 5), 0.05), 0.2)},
        lambda image, kernel, **kw: ndimage.convolve(image, kernel[..., None], **kw),
        variants=tuple({"mode": mode} for mode in ("constant", "nearest", "mirror", "wrap")),
    ),
    "bilateral_filter": Case(
        lambda d: {"image": d.image(), "sigma_s": 1.2, "sigma_r": 0.2},
        lambda image, **kw: _joint_bilateral(image, image, **kw),
        variants=({"radius": 1},),
    ),
    "joint_bilateral_filter": Case(
        lambda d: {"image": d.image(), "guide": d.image(3), "sigma_s": 1.2, "sigma_r": 0.2},
        _joint_bilateral,
        variants=({"radius": 1},),
    ),
    "bilateral_grid": Case(
        lambda d: {"image": d.image(), "sigma_r": 0.15}, variants=({"cell": 3},), channels=LUMA
    ),
    "local_laplacian": Case(
        lambda d: {"image": d.image(), "alpha": 0.7, "beta": 0.8},
        variants=({"levels": 4, "pyramid_levels": 3},),
        channels=LUMA,
    ),
    "bilateral_slice": Case(
        lambda d: {
            "image": d.image(),
            "guide": d.image(1)[..., 0],
            "grid": d.near(np.zeros((12, 5, 3, 4)), 1),
        },
        channels=RGB,
    ),
    "guided_filter": Case(
        lambda d: {"image": d.image(), "guide": d.image(min(d.channels, 3)), "eps": 0.01},
        _guided,
        {"radius": 2},
    ),
    "domain_transform": Case(
        lambda d: {"image": d.image(), "sigma_s": 6.0, "sigma_r": 0.8},
        variants=({"iterations": 1},),
    ),
    "joint_domain_transform": Case(
        lambda d: {"image": d.image(), "guide": d.image(1), "sigma_s": 6.0, "sigma_r": 0.8},
        options={"iterations": 2},
    ),
    "non_local_means": Case(
        lambda d: {"image": d.image(), "h": 0.2}, variants=({"radius": 1, "patch_radius": 2},)
    ),
    "dilate": Case(_single, _morphology(ndimage.grey_dilation), {"radius": 2}, DISKS),
    "erode": Case(_single, _morphology(ndimage.grey_erosion), {"radius": 2}, DISKS),
    "warp": Case(lambda d: {"image": d.image(), "flow": d.near(np.zeros((*d.size, 2)), 2)}, _warp),
    "warp_homography": Case(
        lambda d: {"image": d.image(), "matrix": d.homography()},
        _homography,
        variants=({"mode": "constant"}, {"height": 9, "width": 40}),
    ),
    "resize": Case(
        _single,
        _resize,
        {"height": 7, "width": 45},
        (
            {"height": 50, "width": 4},
            {"height": 8, "width": 41, "method": "bicubic"},
            {"height": 8, "width": 41, "antialias": False},
            {"height": 41, "width": 8, "method": "bicubic", "antialias": False},
        ),
    ),
    "demosaic": Case(
        lambda d: {"raw": d.image()},
        variants=(
            {"pattern": "BGGR"},
            {"pattern": "GRBG", "method": "bilinear"},
            {"pattern": "GBRG"},
        ),
        channels=(1,),
    ),
    "white_balance": Case(
        lambda d: {"image": d.image(), "gains": d.near(np.ones(3), 0.2)},
        lambda image, gains: image * gains,
        channels=RGB,
    ),
    "color_matrix": Case(
        lambda d: {"image": d.image(), "matrix": d.near(np.eye(3), 0.2)},
        lambda image, matrix: cv2.transform(image, matrix),
        channels=RGB,
    ),
    "vignette": Case(lambda d: {"image": d.image(), "strength": 1.5}),
    "tone_curve": Case(
        lambda d: {"image": _wide_range(d), "curve": d.near(np.linspace(0, 1, 17), 0.02)},
        lambda image, curve: np.interp(image, np.linspace(0, 1, len(curve)), curve),
    ),
    "lut3d": Case(
        lambda d: {"image": _wide_range(d), "table": d.near(np.full((4, 5, 6, 3), 0.5), 0.2)},
        _lut,
        channels=RGB,
    ),
    "srgb_encode": Case(
        lambda d: {"image": _wide_range(d)},
        lambda image: _kornia(kornia.color.linear_rgb_to_rgb, image.reshape(-1, 1, 1).repeat(3, 2))[
            ..., 0
        ].reshape(image.shape),
    ),
    "srgb_decode": Case(lambda d: {"image": _wide_range(d)}, lambda image: _linear(image)),
    "mse": Case(_pair, lambda a, b: metrics.mean_squared_error(a, b)),
    "l1": Case(_pair, lambda a, b: cv2.norm(a, b, cv2.NORM_L1) / a.size),
    "ssim_map": Case(_pair, _ssim_map, margin=5, tolerance=1e-4),
    "ssim": Case(_pair),
    "local_ncc": Case(lambda d: {**_pair(d), "eps": 1e-3}, options={"radius": 2}),
    "total_variation": Case(
        lambda d: {"image": d.image(), "eps": 0.01}, variants=({"isotropic": True},)
    ),
}
