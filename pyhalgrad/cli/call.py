"""FILTER and its settings, as a function from an image to an image."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad import declare
from pyhalgrad.api.operators import Parameter
from pyhalgrad.files import images

from . import files, params_file
from .lookup import Filter, find
from .terminal import unknown

REAL_KINDS = ("image", "array", "scalar")


@dataclass
class Invocation:
    filter: Filter
    relax: bool
    values: dict[str, Any] = field(default_factory=dict)  # Those given, and the rest's defaults.
    sources: dict[str, Path] = field(default_factory=dict)  # The files that values came from.
    alphas: dict[str, np.ndarray] = field(default_factory=dict)  # Those of further images.

    @classmethod
    def of(cls, args: Namespace) -> "Invocation":
        """A setting on the command line goes before one in params.json."""
        path = args.params
        if path is not None and path.is_dir():
            path = path / "params.json"
        saved = None if path is None else params_file.read(path)
        relax = args.relax or (saved is not None and saved.relax)
        call = cls(find(args.filter, relax), relax)
        for name, parameter in call.filter.parameters.items():
            if parameter.ndim and parameter.default is not None:
                call.values[name] = np.asarray(parameter.default, parameter.dtype)
            elif parameter.default is not None:
                call.values[name] = parameter.default
        if saved is not None:
            try:
                call._restore(saved)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from error
        call._set(args.settings)
        if call.filter.generator_params:
            call.filter = find(args.filter, relax, call.values)
        if not call.filter.operator.parameters or call.parameter(call.first).ndim not in (2, 3):
            raise ValueError(f"the first input of {call.name} must be an image, with 2 or 3 axes")
        return call

    @property
    def name(self) -> str:
        return self.filter.operator.name

    @property
    def first(self) -> str:
        """The name of the input that IN is given to."""
        return next(iter(self.filter.parameters))

    def parameter(self, name: str) -> Parameter:
        if name not in self.filter.parameters:
            raise unknown(f"{self.name} has no parameter", name, self.filter.parameters)
        return self.filter.parameters[name]

    def is_image(self, name: str) -> bool:
        """Whether an input is a picture. A plain buffer is one if it comes from an image file."""
        if name == self.first or (name in self.sources and not files.is_npy(self.sources[name])):
            return self.parameter(name).kind == "image"
        return self.filter.declared(name, "__class__") in (declare.Image, declare.Plane)

    def is_real(self, name: str) -> bool:
        parameter = self.parameter(name)
        if parameter.kind not in REAL_KINDS:
            return False
        return np.dtype(parameter.dtype).kind == "f" or (self.relax and self.is_image(name))

    def require_values(self) -> None:
        if self.first in self.values:
            raise ValueError(f"{self.first!r} is IN, and cannot be set as well")
        for name, parameter in list(self.filter.parameters.items())[1:]:
            if name not in self.values and parameter.kind in REAL_KINDS:
                form = "FILE" if parameter.ndim else "NUMBER"
                raise ValueError(f"{self.name} has no default for {name!r}; add {name}={form}")

    def require_real_output(self) -> None:
        if self.filter.output_type.kind != "f" and not self.relax:
            raise ValueError(
                f"{self.name} gives {self.filter.output_type}, whose derivative is zero; "
                "add --relax to differentiate through the rounding"
            )

    def __call__(self, image: Any, /, **changed: Any) -> Any:
        """The output for an `(H, W)` or `(H, W, C)` image. In every image here, 1 is white."""
        values = self.values | changed | {self.first: image}
        if self.parameter(self.first).ndim == 2 and image.ndim == 3:
            planes = (
                {k: v[..., c] if self._is_colour_for_grey(k, v) else v for k, v in values.items()}
                for c in range(image.shape[2])
            )
            return np.stack([self._run(plane) for plane in planes], axis=-1)
        return self._run(values)

    def _is_colour_for_grey(self, name: str, value: Any) -> bool:
        return self.parameter(name).ndim == 2 and value.ndim == 3

    def _run(self, values: dict[str, Any]) -> Any:
        arguments = {}
        for name, parameter in self.filter.operator.parameters.items():
            value: Any = values.get(name)
            dtype: Any = np.dtype(parameter.dtype)
            if dtype.kind in "iu" and self.is_image(name):
                value = value * np.iinfo(dtype).max if self.relax else images.convert(value, dtype)
            arguments[name] = value
        size = values[self.first].shape[:2]
        pictures = tuple(
            name
            for name, value in arguments.items()
            if self.parameter(name).kind == "image"
            and (self.is_image(name) or np.shape(value)[:2] == size)
        )
        output, stored = self.filter.with_images(pictures)(**arguments), self.filter.output_type
        if isinstance(output, tuple):
            raise ValueError(f"{self.name} has {len(output)} outputs; the command line needs one")
        return output / np.float32(np.iinfo(stored).max) if stored.kind in "iu" else output

    def _restore(self, saved: params_file.Saved) -> None:
        if saved.filter != self.name:
            raise ValueError(f"it holds the parameters of {saved.filter}, not of {self.name}")
        for name, value in (saved.params | saved.fixed).items():
            self.values[name] = _checked(name, self.parameter(name), value)

    def _set(self, settings: Iterable[str]) -> None:
        given = set()
        for setting in settings:
            name, equals, text = setting.partition("=")
            if not equals or not text:
                hint = "; give it as --params FILE" if setting.endswith(".json") else ""
                raise ValueError(f"expected name=value, not {setting!r}{hint}")
            parameter = self.parameter(name)
            if name in given:
                raise ValueError(f"{name!r} is given twice")
            given.add(name)
            if not parameter.ndim or (text.startswith("[") and text.endswith("]")):
                self.values[name] = _checked(name, parameter, _parsed(text, parameter))
                continue
            path = self.sources[name] = Path(text).expanduser()  # Not every shell does, after =.
            if files.is_npy(path) and np.dtype(parameter.dtype).kind != "f" and name != self.first:
                self.values[name] = _checked(name, parameter, files.read_npy(path).tolist())
            elif self.filter.declared(name, "channel_counts") == (2,) and not files.is_npy(path):
                self.values[name] = images.imread(path)  # The second channel is no alpha.
            else:
                picture = files.read(path)
                self.values[name] = picture.colour
                if picture.alpha is not None and self.is_image(name):
                    self.alphas[name] = picture.alpha


def _parsed(text: str, parameter: Parameter) -> Any:
    """What the text would be in params.json."""
    if isinstance(parameter.default, str):
        return text
    for parse in (int, float, json.loads):
        try:
            return parse(text.lower())
        except (ValueError, RecursionError):
            pass
    return text


def _checked(name: str, parameter: Parameter, value: Any) -> Any:
    """A JSON value as the type that `parameter` takes. The operator checks ranges and shapes."""
    dtype = np.dtype(parameter.dtype or type(parameter.default))

    def fits(x: Any) -> bool:
        if dtype.kind == "b":
            return x in (True, False)
        if type(x) not in (int, float) or not abs(x) <= sys.float_info.max:
            return False
        return dtype.kind == "f" or (x % 1 == 0 and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max)

    number = {"f": "finite number", "b": "truth value"}.get(dtype.kind, "whole number")
    if parameter.ndim:
        array = np.asarray(value, object)
        if array.ndim and all(map(fits, array.flat)):
            return array.astype(dtype)
        expected = f"a rectangular list of {number}s"
    elif dtype.kind == "U":
        if isinstance(value, str):
            return value
        expected = "a string"
    elif fits(value):
        return {"f": float, "b": bool}.get(dtype.kind, int)(value)
    else:
        expected = f"a {number}, such as " + {"f": "1.5", "b": "true"}.get(dtype.kind, "2")
    raise ValueError(f"{name!r} must be {expected}, not {value!r:.60}")
