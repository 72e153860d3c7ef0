"""The pairs of `pyhalgrad fit` where alpha matters: the model is then what `apply` computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad.files import images
from pyhalgrad.fitting.datasets import Pairs

from . import files
from .alpha import PLAIN, Handling, Layer, handling_of, overall
from .call import Invocation
from .files import InputImage


def handlings(call: Invocation, pairs: Pairs) -> tuple[list[Handling], list[Handling]]:
    """Two ways in which each target may have been made, which are often the same.

    The first is `apply`'s. In the second, a target that has its input's own alpha was made by
    filtering the colour alone. A target with no alpha was made so in both.
    """

    def both(source: Path, goal: Path) -> tuple[Handling, Handling]:
        picture = files.read(source)
        handling = handling_of(call, picture)
        if handling.kind != "premultiplied":
            return handling, handling
        alpha = files.read(goal).alpha
        if alpha is None or picture.alpha is None:
            return PLAIN, PLAIN
        is_own = (
            alpha.shape == picture.alpha.shape and np.abs(alpha - picture.alpha).max() < 1 / 255
        )
        return handling, PLAIN if is_own else handling

    first, second = zip(*map(both, pairs.inputs, pairs.targets), strict=True)
    return list(first), list(second)


class LayerPair:
    """One example. `pair(**params)` is compared with `pair.target`."""

    def __init__(self, layer: Layer, target: InputImage) -> None:
        self._layer, self._prepared = layer, layer.prepared(layer.picture.colour)
        self._colour = samples = np.atleast_3d(target.colour)
        hidden = np.zeros(samples.shape, bool)
        if target.alpha is not None:
            hidden |= np.atleast_3d(target.alpha) <= 0
        own = layer.picture.alpha
        if target.alpha is not None and layer.handling.kind == "premultiplied":
            samples = np.dstack([samples, target.alpha])
            hidden = np.dstack([hidden, np.zeros(hidden.shape[:2], bool)])
        elif own is not None and own.shape == hidden.shape[:2]:
            hidden |= np.atleast_3d(own) <= 0
        if target.dtype in (np.uint8, np.uint16):  # So that `fit` allows for their clipping.
            samples = images.convert(samples, target.dtype)
        self.target = np.ma.array(samples, mask=hidden)

    def __call__(self, /, **params: Any) -> Any:
        if self._layer.handling.kind != "premultiplied":
            return self._layer(self._prepared, **params)[0].reshape(self._colour.shape)
        weighted, cover, offset = self._layer.premultiplied(self._prepared, **params)
        # The result is laid over the target's colour. That equals the target just where the two
        # colours are equal, and unlike the result's own colour it has no jump where alpha ends.
        goal = self._colour if weighted.ndim == 3 else self._colour[..., 0]
        return np.dstack([weighted + cover * (offset - goal) + goal, overall(cover)])


@dataclass(frozen=True)
class _Lazy:
    count: int
    item: Callable[[int], Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.item(index)


def problem(
    call: Invocation, pairs: Pairs, chosen: Sequence[Handling]
) -> tuple[Callable[..., Any], Any, Any]:
    """The model, the inputs and the targets for `fit`. Files are read as they are needed."""

    @lru_cache(maxsize=1)
    def pair(index: int) -> LayerPair:
        layer = Layer(call, files.read(pairs.inputs[index]), chosen[index])
        return LayerPair(layer, files.read(pairs.targets[index]))

    def model(example: LayerPair, /, **params: Any) -> Any:
        return example(**params)

    return model, _Lazy(len(pairs), pair), _Lazy(len(pairs), lambda index: pair(index).target)
