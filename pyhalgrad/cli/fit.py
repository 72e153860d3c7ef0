"""The `fit` command."""

import signal
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad import fitting
from pyhalgrad.fitting.datasets import Pairs

from . import files, layer_pairs, params_file
from .alpha import PLAIN, Handling, filtered
from .call import Invocation
from .figure import write_figure


def fit(args: Namespace) -> int:
    call = Invocation.of(args)
    call.require_values()
    call.require_real_output()
    start = _free(call, [name for names in args.fix for name in names.split(",")])
    pairs = Pairs.of(args.source, args.target)
    # The result and the figure show the first pair.
    image, target = files.read(pairs.inputs[0]), files.read(pairs.targets[0])
    suffix = ".png" if image.dtype in (np.uint8, np.uint16) else ".tif"
    outputs = [args.out / name for name in ("params.json", f"result{suffix}", "figure.png")]
    files.protect([*pairs.inputs, *pairs.targets, *call.sources.values()], outputs)
    _match(call(image.colour), target.colour, pairs.inputs[0], pairs.targets[0])
    args.out.mkdir(parents=True, exist_ok=True)
    for folder in filter(Path.is_dir, (args.source, args.target)):
        files.name_skipped(folder)

    result = _solve(args, call, pairs, start)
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
    fitted, like = filtered(call, image, **result.params)
    files.write(outputs[1], fitted, like)
    fitted = np.clip(fitted, 0, 1) if _is_clipped(target) else fitted
    before, wanted, after = map(_over_grey, (image, target, replace(like, colour=fitted)))
    write_figure(outputs[2], before, wanted, after, result.history)

    for name, value in result.params.items():
        print(f"{name} = {np.array2string(np.asarray(value), precision=6, threshold=20)}")
    print(f"{args.loss} {result.loss:.4g}: {result.message}")
    print(f"wrote {', '.join(path.name for path in outputs)} to {args.out}")
    return 128 + signal.SIGINT if _was_interrupted(result) else 0


def _solve(
    args: Namespace, call: Invocation, pairs: Pairs, start: dict[str, Any]
) -> fitting.Result:
    def solve(chosen: list[Handling], init: dict[str, Any], **options: Any) -> fitting.Result:
        problem: tuple[Any, Any, Any] = (
            call,
            [*map(_input, pairs.inputs)],
            [*map(_target, pairs.targets)],
        )
        if any(handling != PLAIN for handling in chosen):
            problem = layer_pairs.problem(call, pairs, chosen)
        return fitting.fit(
            *problem,
            init,
            loss=args.loss,
            method=args.method,
            learning_rate=args.learning_rate,
            batch_size=args.batch_size,
            **options,
        )

    chosen, otherwise = layer_pairs.handlings(call, pairs)
    result = solve(chosen, start, steps=args.steps, checkpoint=args.checkpoint)
    if not result.converged:
        return result
    try:
        # How alpha follows a filter can depend on its parameters: a kernel may come to sum to 0.
        now, _ = layer_pairs.handlings(replace(call, values=call.values | result.params), pairs)
        if now != chosen:
            steps = args.steps and max(args.steps - len(result.history), 0)
            later = solve(now, result.params, steps=steps)
            result = replace(later, history=result.history + later.history)
        if result.converged and otherwise != chosen:
            other = solve(otherwise, start, steps=args.steps)
            if _was_interrupted(other):
                raise KeyboardInterrupt
            result = other if other.loss < result.loss else result
    except KeyboardInterrupt:
        return replace(result, converged=False, message="interrupted while allowing for alpha")
    return result


def _was_interrupted(result: fitting.Result) -> bool:
    return result.message.startswith("interrupted")


def _input(path: Path) -> Any:
    """`fit` reads image files itself."""
    return files.read(path).colour if files.is_npy(path) else path


def _target(path: Path) -> Any:
    if not files.is_npy(path):
        return path
    array = files.read_npy(path)
    return array if array.dtype in (np.uint8, np.uint16) else files.read(path).colour


def _is_clipped(image: files.InputImage) -> bool:
    return image.dtype is not None and image.dtype.kind in "bu"


def _over_grey(image: files.InputImage) -> np.ndarray:
    if image.alpha is None or image.alpha.shape != image.colour.shape[:2]:
        return image.colour
    return 0.5 + (np.atleast_3d(image.colour) - 0.5) * image.alpha[..., None]


def _free(call: Invocation, fixed: list[str]) -> dict[str, Any]:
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
