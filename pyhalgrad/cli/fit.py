"""The `fit` command."""

import signal
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad import fitting
from pyhalgrad.fitting.datasets import Pairs

from . import files, params_file
from .call import Call
from .figure import write_figure


def fit(args: Namespace) -> int:
    call = Call.of(args)
    call.require_values()
    call.require_real_output()
    start = _free(call, [name for names in args.fix for name in names.split(",")])
    pairs = Pairs.of(args.source, args.target)
    # The result and the figure show the first pair.
    image, target = files.read(pairs.inputs[0]), files.read(pairs.targets[0]).colour
    suffix = ".png" if image.dtype in (np.uint8, np.uint16) else ".tif"
    outputs = [args.out / name for name in ("params.json", f"result{suffix}", "figure.png")]
    files.protect([*pairs.inputs, *pairs.targets, *call.sources.values()], outputs)
    _match(call(image.colour), target, pairs.inputs[0], pairs.targets[0])
    args.out.mkdir(parents=True, exist_ok=True)

    many = len(pairs) > 1
    result = fitting.fit(
        call,
        args.source if many else image.colour,
        args.target if many else target,
        start,
        loss=args.loss,
        method=args.method,
        steps=args.steps,
        learning_rate=args.learning_rate,
        batch_size=args.batch_size,
        checkpoint=args.checkpoint,
    )

    fixed = {
        name: value
        for name, value in call.values.items()
        if name not in start and not call.is_image(name)
    }
    report = {
        "loss_function": args.loss,
        "method": args.method,
        "loss": result.loss,
        "steps": len(result.history),
        "converged": result.converged,
        "message": result.message,
    }
    saved = params_file.Saved(call.name, call.relax, result.params, fixed)
    params_file.write(outputs[0], saved, report)
    fitted = call(image.colour, **result.params)
    files.write(outputs[1], fitted, image)
    write_figure(outputs[2], image.colour, target, fitted, result.history)

    for name, value in result.params.items():
        print(f"{name} = {np.array2string(np.asarray(value), precision=6, threshold=20)}")
    print(f"{args.loss} {result.loss:.4g}: {result.message}")
    print(f"wrote {', '.join(path.name for path in outputs)} to {args.out}")
    return 128 + signal.SIGINT if result.message.startswith("interrupted") else 0


def _free(call: Call, fixed: list[str]) -> dict[str, Any]:
    """The parameters to fit, at their starting values. Further images are data, and stay fixed."""
    for name in fixed:
        call.parameter(name)
    free = {
        name: call.values[name]
        for name in call.filter.parameters
        if call.is_real(name) and not call.is_image(name) and name not in fixed
    }
    if not free:
        raise ValueError(f"{call.name} has no parameter {'left ' * bool(fixed)}to fit")
    return free


def _match(output: np.ndarray, target: np.ndarray, source: Path, goal: Path) -> None:
    def size(image: np.ndarray) -> str:
        height, width, channels = np.atleast_3d(image).shape
        return f"{width}x{height} with {channels} channel{'s' * (channels > 1)}"

    if np.ndim(output) not in (2, 3):
        raise ValueError("fit needs a filter whose output is an image")
    if output.shape != target.shape:
        raise ValueError(f"{goal} is {size(target)}, but {source} gives {size(output)}")
