"""Write operators.md and its pictures from the generators' declarations and docstrings.

Run `python docs/make_gallery.py` after changing a generator. A new operator is shown with its
defaults; an entry in EXAMPLES gives it better arguments.
"""

import importlib
import inspect
from pathlib import Path
from typing import Any

import halide as hl
import imageio.v3 as iio
import numpy as np
from scipy import ndimage
from skimage import data, transform
from tqdm import tqdm

import pyhalgrad as phg
from pyhalgrad import declare, filters

DOCS = Path(__file__).parent
SIDE = 192

INTRODUCTION = """\
# Operators

<!-- Written by docs/make_gallery.py from the generators. Edit those, and run it again. -->

Each is a function in `pyhalgrad.filters`. Positional arguments are differentiable, to any order.
Keyword-only ones are fixed, and a new value of one marked *compiled in* builds a kernel on first
use. Every operator also takes `channel_axis` and a leading batch axis; a loss then gives one value
for each image. [interface.md](interface.md) has the rules for shapes and types.

Each picture shows the input, the output and a derivative. Derivatives are scaled to fit, with 0 as
mid-grey. The photograph is NASA's portrait of Eileen Collins, from scikit-image's data.

## Values outside 0 to 1

Float images may be negative or above 1, and nothing is clipped. Rounding errors grow in proportion
to the values, as those of the inputs themselves do.

- `sigma_r`, `h` and `eps` are in the image's units, so scale them with it. The `eps` of
  `guided_filter` and `local_ncc` is a variance, and scales as the square.
- The levels of `bilateral_grid` and `local_laplacian` reach as far as the image's values. Time and
  memory grow with that range, and past 1024 steps it is a `ValueError`.
- SSIM and the sRGB curves keep their formulas, with the constants for a white of 1.
- The tables of `bilateral_slice`, `lut3d` and `tone_curve` span 0 to 1, and their ends hold beyond.

A NaN pixel gives NaN wherever it is read, in `dilate` and `erode` too. That is the whole image for
the domain transforms and the losses, and as far as the coarsest pyramid level reaches for
`local_laplacian`.
"""

ADDING = """\
## Adding an operator

1. Write `generators/NAME.py`: one generator registered as `pyhalgrad_NAME`, with inputs declared
   by the classes of `pyhalgrad.declare`. It becomes `filters.NAME`, and compiles on first use.
2. Add a case to `tests/operator_cases.py` and a PyTorch version to `tests/operators_in_torch.py`.
   The tests fail without them, and `benchmarks/others.py` times it from them.
3. Run `python docs/make_gallery.py`.
"""

PHOTO = np.float32(transform.resize(data.astronaut()[:320, 70:390], (SIDE, SIDE)))
NOISY = np.float32(PHOTO + np.random.default_rng(0).normal(0, 0.06, PHOTO.shape))
ROWS, COLUMNS = np.indices((SIDE, SIDE))
IMAGES = {
    "image": PHOTO,
    "guide": PHOTO,
    "a": np.float32(ndimage.gaussian_filter(PHOTO, (2, 2, 0))),
    "b": PHOTO,
    "raw": PHOTO[ROWS, COLUMNS, ROWS % 2 + COLUMNS % 2],
    "flow": np.float32(5 * np.sin(np.dstack([ROWS, COLUMNS]) / 12)),
}


def split_toning() -> np.ndarray:
    """A grid of affine maps that cools the shadows and warms the highlights."""
    maps = np.tile(np.eye(3, 4)[..., None], 8)
    maps[:, 3] = np.outer([0.15, 0.05, -0.1], np.sin(np.linspace(-2, 2, 8)))
    return np.tile(maps.reshape(12, 8, 1, 1), (4, 4))


RAMP = np.linspace(0, 1, 9)
BLUE, GREEN, RED = np.meshgrid(RAMP, RAMP, RAMP, indexing="ij")
EXAMPLES: dict[str, dict[str, Any]] = {
    "bilateral_filter": {"sigma_r": 0.25, "sigma_s": 3.0},
    "bilateral_slice": {"grid": split_toning(), "guide": PHOTO.mean(2)},
    "box_filter": {"radius": 3},
    "color_matrix": {"matrix": 1.8 * np.eye(3) - 0.8 / 3},
    "convolve": {"kernel": np.eye(11) / 11},
    "dilate": {"radius": 3, "footprint": "disk"},
    "erode": {"radius": 2},
    "gaussian_blur": {"sigma": 2.0},
    "guided_filter": {"eps": 0.02, "image": NOISY},
    "joint_bilateral_filter": {"sigma_r": 0.1, "image": NOISY},
    "joint_domain_transform": {"sigma_r": 0.4, "image": NOISY},
    "local_laplacian": {"alpha": 1.5, "beta": 0.8},
    "lut3d": {"table": np.stack([RED**0.8, GREEN, 0.2 + 0.6 * BLUE**1.3], -1)},
    "non_local_means": {"h": 0.08, "image": NOISY},
    "resize": {"height": 96, "width": 144},
    "tone_curve": {"curve": (1 - np.cos(np.pi * RAMP)) / 2},
    "total_variation": {"eps": 0.05},
    "unsharp_mask": {"sigma": 2.0, "amount": 1.5},
    "vignette": {"strength": 4.0},
    "warp_homography": {
        "matrix": np.array([[1.3, 0.25, -35], [0, 1.5, -20], [0, 0.002, 1]]),
        "mode": "constant",
    },
    "white_balance": {"gains": np.array([0.8, 1.0, 1.3])},
}
# Operators shown by the gradient of their output's sum, and the input that it is taken in.
SUMMED = {
    "bilateral_grid": "image",
    "bilateral_slice": "guide",
    "srgb_decode": "image",
    "srgb_encode": "image",
    "ssim_map": "a",
    "warp": "image",
}


def generator_class(name: str) -> Any:
    members = vars(importlib.import_module(f"pyhalgrad.generators.{name}")).values()
    (generator,) = (m for m in members if isinstance(m, type) and issubclass(m, hl.Generator))
    return generator.__base__  # Halide's decorator derives a class from the one in the file.


def is_fixed(argument: Any) -> bool:
    return isinstance(argument, declare.Count | declare.Option)


def literal(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)


def accepted(argument: Any) -> str:
    match argument:
        case declare.Image(channel_counts=None):
            return "image"
        case declare.Image(channel_counts=counts):
            return f"image, channels: {' or '.join(map(str, counts))}"
        case declare.Plane():
            return "one value for each pixel"
        case declare.Array(shape=shape):
            return f"array of shape ({', '.join(str(n or 'any') for n in shape)})"
        case declare.Option(choices=range() as choices):
            return f"integer from {choices[0]} to {choices[-1]}; compiled in"
        case declare.Option(choices=choices):
            return ", ".join(f"`{literal(choice)}`" for choice in choices) + "; compiled in"
    kind = "integer" if is_fixed(argument) else "number"
    return f"{kind} from {argument.low:g} to {argument.high:g}"


def signature(name: str, arguments: dict[str, Any]) -> str:
    def spell(key: str, argument: Any) -> str:
        if isinstance(argument, declare.Array):
            return f"{key}=..." if argument.default else key
        return f"{key}={literal(argument.default)}" if hasattr(argument, "default") else key

    free = [spell(key, a) for key, a in arguments.items() if not is_fixed(a)]
    fixed = [spell(key, a) for key, a in arguments.items() if is_fixed(a)]
    return f"{name}({', '.join([*free, '*', *fixed] if fixed else free)})"


def illustrate(name: str, arguments: dict[str, Any]) -> tuple[list[np.ndarray], str]:
    """The panels and their caption. The derivative is in the example's first parameter."""
    example = EXAMPLES.get(name, {})
    defaults = {key: a.default for key, a in arguments.items() if isinstance(a, declare.Scalar)}
    arrays = {k: a.default() for k, a in arguments.items() if callable(getattr(a, "default", 0))}
    known = {**IMAGES, **defaults, **arrays, **example}
    values = {key: known[key] for key, a in arguments.items() if not is_fixed(a)}
    options = {key: value for key, value in example.items() if key not in values}
    first = next(iter(values))

    def varying(key: str) -> Any:
        return lambda value: getattr(filters, name)(**{**values, key: value}, **options)

    wrt = next((key for key in (*example, *defaults) if key in {**defaults, **arrays}), None)
    if isinstance(generator_class(name).output, hl.OutputScalar):
        output, derivative = phg.value_and_grad(varying(first))(values[first])
        caption = f"The inputs, and the gradient in `{first}` of the result, which is {output:.3g}."
    elif name in SUMMED:
        output, pullback = phg.vjp(varying(SUMMED[name]), values[SUMMED[name]])
        (derivative,) = pullback(np.ones_like(output))
        caption = f"The derivative is the gradient in `{SUMMED[name]}` of the output's sum."
    elif wrt:
        direction = 1.0 if wrt in defaults else np.ones_like(values[wrt], np.float32)
        if wrt in arrays:
            direction *= np.random.default_rng(0).normal(size=np.shape(direction))
        output, derivative = phg.jvp(varying(wrt), (values[wrt],), (direction,))
        caption = f"The derivative is in `{wrt}`{', along a random direction' * (wrt in arrays)}."
    else:
        output, pullback = phg.vjp(varying(first), values[first])
        dots = np.zeros_like(output)
        dots[4::9, 4::9] = 1
        (derivative,) = pullback(dots)
        caption = f"The derivative is the gradient in `{first}` of a sparse grid of output pixels."
    scale = np.quantile(np.abs(derivative[derivative != 0]), 0.98)
    shown = [
        values[first],
        output if output.ndim else values.get("b"),
        0.5 + derivative / scale / 2,
    ]
    settings = ", ".join(f"`{k}={literal(v)}`" for k, v in example.items() if np.ndim(v) == 0)
    return [p for p in shown if p is not None], f"With {settings}. " * bool(settings) + caption


def side_by_side(panels: list[np.ndarray]) -> np.ndarray:
    sheet = np.ones((SIDE, len(panels) * (SIDE + 8) - 8, 3), np.float32)
    for i, panel in enumerate(map(np.atleast_3d, panels)):
        sheet[: len(panel), i * (SIDE + 8) :][:, : panel.shape[1]] = panel.clip(0, 1)
    return sheet


def section(name: str) -> str:
    generator = generator_class(name)
    kinds = (hl.InputBuffer, hl.InputScalar, hl.GeneratorParam)
    arguments = {key: value for key, value in vars(generator).items() if isinstance(value, kinds)}
    docstring = inspect.cleandoc(generator.__doc__)
    panels, caption = illustrate(name, arguments)
    iio.imwrite(DOCS / "gallery" / f"{name}.jpg", np.uint8(255 * side_by_side(panels)), quality=80)
    rows = "".join(f"| `{key}` | {accepted(argument)} |\n" for key, argument in arguments.items())
    return (
        f"## {name}\n\n```\n{signature(name, arguments)}\n```\n\n{docstring}\n\n"
        f"| argument | takes |\n|---|---|\n{rows}\n![{name}](gallery/{name}.jpg)\n\n{caption}\n"
    )


def main() -> None:
    (DOCS / "gallery").mkdir(exist_ok=True)
    names = sorted(filters.__all__)
    contents = ", ".join(f"[{name}](#{name})" for name in names) + "\n"
    sections = [section(name) for name in tqdm(names)]
    (DOCS / "operators.md").write_text("\n".join([INTRODUCTION, contents, *sections, ADDING]))


if __name__ == "__main__":
    main()
