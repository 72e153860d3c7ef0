"""`list`, `apply`, `grad` and `check`: each takes parsed arguments and gives the exit status."""

import inspect
import math
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad import filters
from pyhalgrad.api import transforms
from pyhalgrad.api.checking import check_grads

from . import files
from .alpha import Layer, filtered
from .call import REAL_KINDS, Invocation
from .lookup import Filter, find, generators_in
from .terminal import complain, describe

_CHECKED_SIZE = (19, 23)


def list_filters(args: Namespace) -> int:
    if args.filter is not None and not args.filter.endswith(".py"):
        found = find(args.filter)
        print(f"{_usage(args.filter, found)}\n\n{found.operator.__doc__ or ''}\n")
        for name in found.parameters:
            print(f"  {name:16}{_domain(found, name)}")
        return 0
    specs = sorted(filters.__all__)
    if args.filter is not None:
        names = {generator: name for name, generator in generators_in(args.filter).items()}
        specs = sorted(f"{args.filter}:{name}" for name in names.values())
    for spec in specs:
        found = find(spec)
        summary = (found.operator.__doc__ or "").partition("\n")[0]
        print(f"{_usage(spec, found)}\n    {summary}")
    return 0


def _usage(spec: str, found: Filter) -> str:
    words = [spec]
    for name, parameter in list(found.parameters.items())[1:]:
        if parameter.default is None and parameter.kind in REAL_KINDS:
            words.append(f"{name}={'FILE' if parameter.ndim else 'NUMBER'}")
        else:
            shown = "FILE" if parameter.ndim else parameter.default
            words.append(f"[{name}={'N' if shown is None else shown}]")
    return " ".join(words)


def _domain(found: Filter, name: str) -> str:
    parameter, choices = found.parameters[name], found.declared(name, "choices")
    if shape := found.declared(name, "shape"):
        return f"an array of shape ({', '.join(str(n or 'any') for n in shape)})"
    if counts := found.declared(name, "channel_counts"):
        return f"an image whose channel count is {' or '.join(map(str, counts))}"
    if parameter.ndim:
        return "an image" if parameter.kind == "image" else f"a {parameter.ndim}-D array"
    if isinstance(choices, range):
        return f"a whole number from {choices[0]} to {choices[-1]}"
    if parameter.kind == "option":
        return f"one of {', '.join(map(str, choices))}" if choices else "a GeneratorParam"
    what = "a number" if np.dtype(parameter.dtype).kind == "f" else "a whole number"
    unbounded = math.isinf(parameter.low) and math.isinf(parameter.high)
    return what if unbounded else f"{what} from {parameter.low:g} to {parameter.high:g}"


def apply(args: Namespace) -> int:
    call = Invocation.of(args)
    call.require_values()

    def one(source: Path, out: Path) -> None:
        files.write(out, *filtered(call, files.read(source)))

    if not args.source.is_dir():
        files.check_output(args.out)
        files.protect([args.source, *call.sources.values()], [args.out])
        one(args.source, args.out)
        return 0

    from tqdm import tqdm

    sources = files.images_in(args.source)
    if args.out == files.PRINT or args.out.is_file():
        raise ValueError(f"OUT must be a folder, as IN is, and {args.out} is not")
    files.protect(
        [*sources, *call.sources.values()], [args.out / source.name for source in sources]
    )
    args.out.mkdir(parents=True, exist_ok=True)
    files.name_skipped(args.source)
    status = 0
    for source in tqdm(sources, unit="image", disable=None):
        try:
            one(source, args.out / source.name)
        except (ValueError, OSError, MemoryError) as error:  # The other files are still done.
            message = describe(error)
            with tqdm.external_write_mode():
                complain(message if source.name in message else f"{source}: {message}")
            status = 1
    return status


def grad(args: Namespace) -> int:
    call = Invocation.of(args)
    call.require_values()
    name, _, element = args.wrt.partition("[")
    call.require_real_output()
    if not call.is_real(name):
        what = "an integer image; add --relax" if call.is_image(name) else "a fixed setting"
        raise ValueError(f"--wrt needs a real parameter, and {name!r} is {what}")
    if args.scale is not None and not 0 < args.scale < math.inf:
        raise ValueError(f"--scale must be a positive number, not {args.scale}")
    files.check_output(args.out)
    files.protect([args.source, *call.sources.values()], [args.out])
    image = files.read(args.source)
    layer = Layer(call, image)
    prepared = layer.prepared(image.colour)

    def output(value: Any) -> Any:
        return (layer(value) if name == call.first else layer(prepared, **{name: value}))[0]

    at = prepared if name == call.first else layer.call.values[name]
    tangent = _direction(args.wrt, at) if element else np.ones_like(at) if np.ndim(at) else 1.0
    tangent = layer.prepared(np.asarray(tangent)) if name == call.first else tangent
    result, derivative = transforms.jvp(output, (at,), (tangent,))
    if layer.handling.kind == "premultiplied":
        image = replace(image, alpha=layer(prepared)[1])
    if not np.ndim(result) and not element:
        derivative = transforms.grad(output)(at)
    if files.holds_values(args.out) or not np.ndim(derivative):
        files.write(args.out, derivative, image)
        return 0
    scale = args.scale or _typical_size(derivative)
    picture = np.clip(0.5 + np.nan_to_num(derivative / (2 * (scale or 1)), nan=0), 0, 1)
    files.write(args.out, picture, image)
    if scale:
        print(f"black is {-scale:.4g}, mid-grey 0 and white {scale:.4g}")
    else:
        complain(f"the derivative for {args.wrt} is zero everywhere", "warning")
    if not np.isfinite(derivative).all():
        complain("the derivative is not finite everywhere; NaN is shown as mid-grey", "warning")
    return 0


def _direction(wrt: str, at: Any) -> np.ndarray:
    """1 at the elements that `wrt`, such as "gains[0]", picks."""
    tangent = np.zeros_like(at)
    match = re.fullmatch(r"\w+\[([-\d, ]+)\]", wrt)
    try:
        tangent[tuple(map(int, (match[1] if match else "").split(",")))] = 1
    except (ValueError, IndexError):
        raise ValueError(f"--wrt {wrt} is no element of the shape {tangent.shape}") from None
    return tangent


def _typical_size(derivative: np.ndarray) -> float:
    """A size that 1% of the values exceed, so that a few peaks do not leave the rest flat grey.

    Values at the level of rounding do not count, or a sparse derivative would show only noise.
    """
    sizes = np.abs(derivative[np.isfinite(derivative)])
    sizes = sizes[sizes > 1e-6 * sizes.max(initial=0)]
    return float(np.quantile(sizes, 0.99)) if sizes.size else 0.0


def check(args: Namespace) -> int:
    call = Invocation.of(args)
    call.require_real_output()
    _make_up_values(call)
    names = [name for name in call.filter.parameters if call.is_real(name)]
    if not names:
        raise ValueError(f"{call.name} has no real input; add --relax to treat its pixels as real")

    def output(*arguments: Any) -> Any:
        values = call.values | dict(zip(names, arguments, strict=True))
        return call(values.pop(call.first), **values)

    # The report takes each input's name from here.
    output.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    )
    values = [call.values[name] for name in names]
    shown = (
        f"{name} of shape {value.shape}" if np.ndim(value) else f"{name}={value}"
        for name, value in call.values.items()
    )
    print(f"checking {call.name} with {', '.join(shown)}", flush=True)
    print(check_grads(output, values, order=args.order))
    return 0


def _make_up_values(call: Invocation) -> None:
    """Random arrays, and 0.5 for numbers, wherever a real input has no value."""
    rng = np.random.default_rng(0)
    given = [value.shape[:2] for name, value in call.values.items() if call.is_image(name)]
    size = given[0] if given else _CHECKED_SIZE
    for name, parameter in call.filter.parameters.items():
        if name in call.values or parameter.kind not in REAL_KINDS:
            continue
        if not (call.is_real(name) or call.is_image(name)):
            raise ValueError(f"{call.name} has no default for {name!r}; add {name}=VALUE")
        if parameter.kind == "image":
            channels = np.atleast_3d(call.values.get(call.first, np.empty((1, 1, 3)))).shape[2]
            counts = call.filter.declared(name, "channel_counts") or (channels,)
            shape = (*size, channels if channels in counts else counts[0])[: parameter.ndim]
        else:
            shape = tuple(
                n or 5 for n in call.filter.declared(name, "shape") or [0] * parameter.ndim
            )
        call.values[name] = rng.uniform(0.05, 0.95, shape).astype(np.float32) if shape else 0.5
