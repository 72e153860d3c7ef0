"""Filtering a picture that has alpha, with a filter that knows only colour.

The colour under a transparent pixel means nothing, and must not show in the result. What else is
right depends on the filter, which is one of these:

- It is pointwise. Alpha stays as it is.
- It scales with its input, apart from an offset, as blurs, warps and dilations do. It is run on the
  premultiplied colour and on alpha, and the first result is divided by the second.
- It says, with `keeps_outlines = True`, that it moves no edge. Alpha stays as it is, and each
  transparent pixel first takes the colour of the nearest visible one. So it does for a filter of
  differences, such as Sobel's, which would leave nothing of alpha.

Any other filter is refused.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pyhalgrad.ir.expr import var
from pyhalgrad.ir.func import Func
from pyhalgrad.ir.walk import funcs, reads_of, state_reads

from .call import Invocation
from .files import InputImage

_LEAST_COVER = 1e-6  # Under the last bit of a 16-bit alpha, and over float32's rounding.
_ROUNDING = 1e-4  # What a long float32 pipeline may be off by, relative to its result.


@dataclass(frozen=True)
class Handling:
    kind: Literal["plain", "filled", "premultiplied"]
    has_offset: bool = False  # Whether the filter turns black into something else.
    # Whether it has one gain throughout. Then a white image comes out darker only where the filter
    # reads outside it, and that makes the result transparent there.
    has_even_gain: bool = False


PLAIN, FILLED = Handling("plain"), Handling("filled")


class Layer:
    """A filter and a picture. `layer(layer.prepared(colour))` is the result's colour and alpha."""

    def __init__(
        self, call: Invocation, picture: InputImage, handling: Handling | None = None
    ) -> None:
        self.picture, self.handling = picture, handling or handling_of(call, picture)
        if self.handling != PLAIN and not is_opaque(picture):
            filled = {name: _filled(call.values[name], a) for name, a in call.alphas.items()}
            call = replace(call, values=call.values | filled)
        self.call = call

    def prepared(self, colour: np.ndarray) -> np.ndarray:
        """What the filter is given. That is linear in `colour`, so it serves a tangent too."""
        if self.handling == PLAIN:
            return colour
        if self.handling == FILLED:
            return _filled(colour, self.picture.alpha)
        return colour * self._alpha()

    def __call__(self, prepared: Any, /, **changed: Any) -> tuple[Any, Any]:
        if self.handling.kind != "premultiplied":
            return self.call(prepared, **changed), self.picture.alpha
        weighted, cover, offset = self.premultiplied(prepared, **changed)
        colour = np.where(cover > _LEAST_COVER, weighted / np.maximum(cover, _LEAST_COVER), 0)
        return colour + offset, np.clip(overall(cover), 0, 1)

    def premultiplied(self, prepared: Any, /, **changed: Any) -> tuple[Any, Any, Any]:
        """`weighted`, `cover` and `offset`, where the colour is `weighted / cover + offset`."""
        ones = np.ones_like(self.picture.colour)
        offset = self.call(0 * ones, **changed) if self.handling.has_offset else 0.0
        weighted, cover, gain = (
            self.call(image, **changed) - offset for image in (prepared, ones * self._alpha(), ones)
        )
        if self.handling.has_even_gain:
            gain = np.sign(np.sum(gain, axis=(0, 1))) * np.max(np.abs(gain), axis=(0, 1))
        is_lit = np.abs(gain) > _LEAST_COVER
        return weighted, np.where(is_lit, cover / np.where(is_lit, gain, 1), 0), offset

    def _alpha(self) -> np.ndarray:
        alpha = self.picture.alpha
        assert alpha is not None
        return alpha if self.picture.colour.ndim == 2 else alpha[..., None]


def filtered(call: Invocation, picture: InputImage, **changed: Any) -> tuple[Any, InputImage]:
    """The result's colour, and `picture` with the result's alpha."""
    layer = Layer(replace(call, values=call.values | changed), picture)
    colour, alpha = layer(layer.prepared(picture.colour))
    return colour, replace(picture, alpha=alpha)


def overall(cover: Any) -> Any:
    """One alpha for channels that a filter may have moved apart."""
    return np.max(cover, axis=2) if cover.ndim == 3 else cover


def is_opaque(picture: InputImage) -> bool:
    return picture.alpha is None or bool(picture.alpha.min() >= 1)


def handling_of(call: Invocation, picture: InputImage) -> Handling:
    alpha = picture.alpha
    if alpha is None or _is_pointwise(call):
        return PLAIN
    if getattr(call.filter.generator, "keeps_outlines", False):
        return PLAIN if is_opaque(picture) else FILLED
    white = call(np.ones_like(picture.colour))
    if np.ndim(white) not in (2, 3):  # A loss compares the colours as they are stored.
        return PLAIN
    is_uniform = alpha.min() == alpha.max()
    if is_uniform and np.ptp(white, axis=(0, 1)).max() <= _ROUNDING * np.abs(white).max():
        return PLAIN
    with np.errstate(all="ignore"):
        found = _measured(call, white, picture.colour.shape)
    if is_uniform:
        return found if found and found.has_even_gain else PLAIN
    if found is None:
        raise ValueError(
            f"the image has transparent parts, and {call.name} mixes or moves pixels in a way that "
            "alpha cannot follow, since it does not scale with its input. If it leaves every edge "
            "in place, add `keeps_outlines = True` to its class; otherwise flatten the image first"
        )
    return found


def _is_pointwise(call: Invocation) -> bool:
    """Whether each pixel of the output depends on that pixel of the first input alone."""
    if hasattr(call.filter.generator, "output_shape"):
        return False
    template, here = call.filter.template(call.values), (var(0), var(1))
    dependent: set[Func] = {template.inputs[0]}
    for f in funcs(output.func for output in template.program.outputs):
        if reads := [read for read in reads_of(f) if read.func in dependent]:
            places = [e.args for e in (*reads, *state_reads(f.exprs))] + [w.index for w in f.writes]
            if any(place[:2] != here for place in places):
                return False
            dependent.add(f)
    return True


def _measured(call: Invocation, white: np.ndarray, shape: tuple[int, ...]) -> Handling | None:
    """How the filter treats a test image: noise, beside a white area that no blur evens out."""
    random = np.random.default_rng(0)
    probe = random.random(shape, np.float32)
    probe[:, : shape[1] // 3] = 1
    black, half, whole = (call(probe * np.float32(gain)) for gain in (0, 0.5, 1))
    stored: list[Any] = [call.filter.output_type, np.dtype(call.parameter(call.first).dtype)]
    step = max(1 / np.iinfo(t).max if t.kind in "iu" else 0 for t in stored)
    tolerance = _ROUNDING * np.abs(whole).max() + 4 * step

    # Many filters end by clipping their result.
    doubled = 2 * half - black
    if np.abs(np.clip(doubled, 0, 1) - np.clip(whole, 0, 1)).max() <= tolerance:
        gain = np.abs(white - black)
        if np.any((gain <= _ROUNDING * np.abs(whole).max()) & (abs(whole - black) > 8 * tolerance)):
            return FILLED
        is_at_peak = gain >= (1 - _ROUNDING / 10) * gain.max(axis=(0, 1)) - step
        is_even = 2 * np.count_nonzero(is_at_peak & (gain > 0)) > np.count_nonzero(gain)
        return Handling("premultiplied", bool(black.any()), bool(is_even))

    # A pointwise filter may read through a boundary condition, or order its Vars in another way.
    is_kept = random.random(shape[:2]) < 0.5
    for other in (0, 1, 1 - probe):
        changed = call(np.where(is_kept if len(shape) == 2 else is_kept[..., None], probe, other))
        if changed.shape[:2] != shape[:2] or not np.allclose(
            changed[is_kept], whole[is_kept], atol=1e-6, equal_nan=True
        ):
            return None
    return PLAIN


def _filled(colour: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """`colour`, with each transparent pixel's taken from the nearest visible one."""
    from scipy.ndimage import distance_transform_edt

    if alpha is None or alpha.min() > 0 or alpha.max() <= 0:
        return colour
    nearest = distance_transform_edt(alpha <= 0, return_distances=False, return_indices=True)
    return colour[tuple(nearest)]
