"""Every built-in operator in plain PyTorch, on planar `(C, H, W)` images.

In float64 these are the tests' oracle for values and gradients; in float32 they are the peers of
benchmarks/others.py, so each is written as a PyTorch user who cared for speed would write it.

The seven reference operators come from benchmarks/reference. Its bilateral grid and local Laplacian
are for images in [0, 1]; the versions here are for any range.
"""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.reference import in_torch as reference

bilateral_slice, warp, ssim_map = reference.bilateral_slice, reference.warp, reference.ssim_map

NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "wrap": "wrap"}


def pad(image, left, right, top, bottom, mode="nearest"):
    if mode in ("nearest", "constant"):
        name = "replicate" if mode == "nearest" else mode
        return F.pad(image[None], (left, right, top, bottom), name)[0]
    # PyTorch's own modes refuse a margin wider than the image.
    rows = np.pad(np.arange(image.shape[1]), (top, bottom), NUMPY_MODES[mode])
    columns = np.pad(np.arange(image.shape[2]), (left, right), NUMPY_MODES[mode])
    return image.index_select(1, torch.tensor(rows)).index_select(2, torch.tensor(columns))


def surround(image, radius, mode="nearest"):
    return pad(image, *[radius] * 4, mode)


def correlate(image, kernel):
    """Slide one 2-D kernel over each channel, where it fits."""
    return F.conv2d(image[None], kernel.expand(len(image), 1, -1, -1), groups=len(image))[0]


def smooth(image, taps):
    return correlate(correlate(surround(image, len(taps) // 2), taps[None]), taps[:, None])


def shifts(image, radius):
    """`(dy, dx, image moved by that much)` for each offset of a square window."""
    wide, (_, height, width) = surround(image, radius), image.shape
    for i, j in itertools.product(range(2 * radius + 1), repeat=2):
        yield i - radius, j - radius, wide[:, i : i + height, j : j + width]


def coordinates(height, width, like):
    return torch.meshgrid(
        *(torch.arange(n, dtype=like.dtype) for n in (height, width)), indexing="ij"
    )


def tents(at, size):
    """The weight of each of `size` nodes in a linear interpolation at `at`, on a new first axis."""
    nodes = torch.arange(size, dtype=at.dtype).view(-1, *[1] * at.ndim)
    return (1 - (at.clamp(0, size - 1) - nodes).abs()).clamp(min=0)


def whole_numbers(at, among=None):
    """Those that span `among`, and the weight of each in a linear interpolation at `at`."""
    among = (at if among is None else among).detach()
    nodes = torch.arange(math.floor(among.min()) - 1, math.floor(among.max()) + 3)
    k, below = nodes[:, None, None], at.detach().floor()
    return nodes, (k == below) * (below + 1 - at) + (k == below + 1) * (at - below)


def sample(image, rows, columns, padding="border"):
    _, height, width = image.shape
    grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], -1)
    return F.grid_sample(image[None], grid[None], padding_mode=padding, align_corners=False)[0]


# Linear filters


def gaussian_blur(image, sigma, radius=None):
    radius = int(4 * sigma.item() + 0.5) if radius is None else radius
    return reference.gaussian_blur(image, sigma, radius)


def unsharp_mask(image, sigma, amount, radius=None):
    return torch.lerp(image, gaussian_blur(image, sigma, radius), -amount)


def box_filter(image, radius=1):
    return smooth(image, image.new_full([2 * radius + 1], 1 / (2 * radius + 1)))


def convolve(image, kernel, mode="reflect"):
    height, width = kernel.shape
    wide = pad(image, (width - 1) // 2, width // 2, (height - 1) // 2, height // 2, mode)
    return correlate(wide, kernel.flip(0, 1))


# Edge-aware filters


def joint_bilateral_filter(image, guide, sigma_s, sigma_r, radius=None):
    radius = math.ceil(2 * sigma_s.item()) if radius is None else radius
    total = weights = 0
    for (dy, dx, pixel), (_, _, edge) in zip(
        shifts(image, radius), shifts(guide, radius), strict=True
    ):
        apart = (edge - guide).square().sum(0) / sigma_r**2 + (dx * dx + dy * dy) / sigma_s**2
        weight = torch.exp(apart / -2)
        total, weights = total + weight * pixel, weights + weight
    return total / weights


def bilateral_filter(image, sigma_s, sigma_r, radius=None):
    radius = math.ceil(2 * sigma_s.item()) if radius is None else radius
    return reference.bilateral_filter(image, sigma_s, sigma_r, radius)


def bilateral_grid(image, sigma_r, cell=8):
    """As matrices: along each axis, splatting and then blurring is one linear map."""
    binomial = image.new_tensor([1, 4, 6, 4, 1, 0])

    def blur(to, source):
        return binomial[(to[:, None] - source + 2).clamp(-1, 5)]

    def spatial(size):
        nodes = (size - 1) // cell + 2
        pixels = torch.arange(-3 * cell, (nodes + 3) * cell)
        spread = blur(torch.arange(nodes), (pixels + cell // 2) // cell)
        splat = image.new_zeros(nodes, size).index_add(1, pixels.clamp(0, size - 1), spread)
        return splat, tents(torch.arange(size, dtype=image.dtype) / cell, nodes)

    (splat_y, slice_y), (splat_x, slice_x) = spatial(image.shape[1]), spatial(image.shape[2])
    bins, members = whole_numbers(reference.luma(image) / sigma_r)
    values = torch.cat([image, torch.ones_like(image[:1])])
    grid = splat_y @ (values[:, None] * members) @ splat_x.T
    grid = torch.einsum("wz,czji->cwji", blur(bins, bins), grid)
    result = ((slice_y.T @ grid @ slice_x) * members).sum(1)
    return result[:-1] / result[-1]


def local_laplacian(image, alpha, beta, levels=8, pyramid_levels=8):
    def down(planes):
        taps = planes.new_tensor([1, 3, 3, 1]) / 8
        return correlate(pad(planes, 1, 2, 1, 2), torch.outer(taps, taps))[:, ::2, ::2]

    def up(planes, like):
        rows, columns = coordinates(*like.shape[1:], like)
        return sample(planes, rows / 2 - 0.25, columns / 2 - 0.25)

    def collapse(stack, guide, depth):
        _, shares = whole_numbers(guide * (levels - 1), among=position)
        if depth == 1:
            return (shares * stack).sum(0, keepdim=True)
        coarse = down(stack)
        detail = (shares * (stack - up(coarse, stack))).sum(0, keepdim=True)
        return detail + up(collapse(coarse, down(guide), depth - 1), stack)

    luma = reference.luma(image)[None]
    position = luma * (levels - 1)
    k = whole_numbers(position)[0].to(image.dtype)[:, None, None]
    offset = luma - k / (levels - 1)
    gain = beta + alpha * torch.exp((offset * (levels - 1)) ** 2 / -2)
    result = collapse(k / (levels - 1) + gain * offset, luma, pyramid_levels)
    brightness = torch.where(luma < -image.amin(0), -image.amin(0), luma)
    return result + (image - luma) * (1 + (result - luma) / (brightness + 0.01))


def guided_filter(image, guide, eps, radius=4):
    def mean(planes):
        return box_filter(planes.flatten(0, -3), radius).view(planes.shape)

    guide_mean, image_mean = mean(guide), mean(image)
    spread = mean(guide[:, None] * guide) - guide_mean[:, None] * guide_mean
    cross = mean(guide[:, None] * image) - guide_mean[:, None] * image_mean
    system = spread.permute(2, 3, 0, 1) + eps * torch.eye(len(guide), dtype=image.dtype)
    slope = torch.linalg.solve(system, cross.permute(2, 3, 0, 1)).permute(2, 3, 0, 1)
    offset = image_mean - (slope * guide_mean[:, None]).sum(0)
    return (mean(slope.contiguous()) * guide[:, None]).sum(0) + mean(offset)


def joint_domain_transform(image, guide, sigma_s, sigma_r, iterations=3):
    for i in range(1, iterations + 1):
        sigma = sigma_s * math.sqrt(3) * 2 ** (iterations - i) / math.sqrt(4**iterations - 1)
        for axis in (2, 1):
            distance = 1 + sigma_s / sigma_r * guide.diff(dim=axis).abs().sum(0, keepdim=True)
            feedback = torch.exp(-math.sqrt(2) / sigma * distance)
            links = feedback.movedim(axis, 0).contiguous().unbind()
            lines = list(image.movedim(axis, 0).contiguous().unbind())
            for n, link in enumerate(links):
                lines[n + 1] = torch.lerp(lines[n + 1], lines[n], link)
            for n, link in reversed(list(enumerate(links))):
                lines[n] = torch.lerp(lines[n], lines[n + 1], link)
            image = torch.stack(lines).movedim(0, axis)
    return image


def domain_transform(image, sigma_s, sigma_r, iterations=3):
    return joint_domain_transform(image, image, sigma_s, sigma_r, iterations)


def non_local_means(image, h, radius=3, patch_radius=1):
    wide, (_, height, width) = surround(image, patch_radius), image.shape
    inner = (slice(None), *(slice(patch_radius, patch_radius + n) for n in (height, width)))
    total = weights = 0
    for _, _, moved in shifts(wide, radius):
        apart = F.avg_pool2d((moved - wide).square().mean(0)[None], 2 * patch_radius + 1, 1)
        weight = torch.exp(apart / -(h**2))
        total, weights = total + weight * moved[inner], weights + weight
    return total / weights


def dilate(image, radius=1, footprint="square"):
    if footprint == "square":
        return F.max_pool2d(image, 2 * radius + 1, 1, radius)
    disk = [moved for dy, dx, moved in shifts(image, radius) if dx * dx + dy * dy <= radius**2]
    return torch.stack(disk).amax(0)


def erode(image, radius=1, footprint="square"):
    return -dilate(-image, radius, footprint)


# Geometry


def warp_homography(image, matrix, height=None, width=None, mode="nearest"):
    rows, columns = coordinates(height or image.shape[1], width or image.shape[2], image)
    u, v, w = torch.tensordot(matrix, torch.stack([columns, rows, torch.ones_like(rows)]), 1)
    return sample(image, v / w, u / w, "border" if mode == "nearest" else "zeros")


def resize(image, height, width, method="bilinear", antialias=True):
    return F.interpolate(image[None], (height, width), mode=method, antialias=antialias)[0]


# Camera


def demosaic(raw, pattern="RGGB", method="malvar"):
    """With the kernels of Malvar, He and Cutler's figure 2, in eighths."""
    if method == "malvar":
        green = [[0, 0, -1], [0, 0, 2], [-1, 2, 4]]
        beside = [[0, 0, 0.5], [0, -1, 0], [-1, 4, 5]]
        opposite = [[0, 0, -1.5], [0, 2, 0], [-1.5, 0, 6]]
    else:
        green, beside, opposite = [[0, 2], [2, 0]], [[0, 0], [4, 0]], [[2, 0], [0, 0]]
    radius = len(green) - 1
    quarters = np.array([green, beside, np.transpose(beside), opposite]) / 8
    kernels = raw.new_tensor(np.pad(quarters, [(0, 0), (0, radius), (0, radius)], "reflect"))
    estimates = F.conv2d(surround(raw, radius, "mirror"), kernels[:, None])
    result = raw.new_empty(3, *raw.shape[1:])
    for site, measured in enumerate(pattern):
        at = (slice(site // 2, None, 2), slice(site % 2, None, 2))
        own, (cross, across, down, diagonal) = raw[0, *at], estimates[:, *at]
        if measured == "G":
            found = {"G": own, pattern[site ^ 1]: across, pattern[site ^ 2]: down}
        else:
            found = {measured: own, "G": cross, pattern[site ^ 3]: diagonal}
        result[:, *at] = torch.stack([found[colour] for colour in "RGB"])
    return result


def white_balance(image, gains):
    return image * gains[:, None, None]


def color_matrix(image, matrix):
    return torch.tensordot(matrix, image, 1)


def vignette(image, strength):
    v, u = ((torch.arange(n, dtype=image.dtype) + 0.5) / n - 0.5 for n in image.shape[1:])
    return image * torch.exp(-strength * (u**2 + v[:, None] ** 2))


def tone_curve(image, curve):
    position = image.clamp(0, 1).flatten() * (len(curve) - 1)
    below = position.detach().long()
    slopes = torch.cat([curve.diff(), curve.new_zeros(1)])
    result = curve.index_select(0, below) + slopes.index_select(0, below) * (position - below)
    return result.view(image.shape)


def lut3d(image, table):
    grid = image.permute(1, 2, 0)[None, None] * 2 - 1
    volume = table.permute(3, 0, 1, 2)[None]
    return F.grid_sample(volume, grid, padding_mode="border", align_corners=True)[0, :, 0]


def srgb_encode(image):
    curved = 1.055 * image.clamp(min=0.0031308) ** (1 / 2.4) - 0.055
    return torch.where(image > 0.0031308, curved, 12.92 * image)


def srgb_decode(image):
    curved = ((image.clamp(min=0.04045) + 0.055) / 1.055) ** 2.4
    return torch.where(image > 0.04045, curved, image / 12.92)


# Losses

mse, l1 = F.mse_loss, F.l1_loss


def moments(a, b, average):
    """The two means, the two variances and the covariance."""
    mean_a, mean_b, aa, bb, ab = average(torch.cat([a, b, a * a, b * b, a * b])).chunk(5)
    return mean_a, mean_b, aa - mean_a**2, bb - mean_b**2, ab - mean_a * mean_b


def ssim(a, b):
    return ssim_map(a, b).mean()


def local_ncc(a, b, eps, radius=4):
    _, _, var_a, var_b, cov = moments(a, b, lambda planes: box_filter(planes, radius))
    return (cov * ((var_a + eps) * (var_b + eps)).rsqrt()).mean()


def total_variation(image, eps, isotropic=False):
    dy, dx = image.diff(dim=1), image.diff(dim=2)
    if isotropic:
        squares = [F.pad(dy, (0, 0, 0, 1)) ** 2 + F.pad(dx, (0, 1)) ** 2]
    else:
        squares = [dy**2, dx**2]
    return sum(((square + eps**2).sqrt() - eps).sum() for square in squares) / image.numel()
