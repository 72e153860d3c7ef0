"""The `fit` command."""

import signal
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pyhalgrad import fitting
from pyhalgrad.fitting.datasets import Pairs

from . import files, params_file
from .call import Call
from .figure import write_figure

_MOST_ROUNDS = 50
_LEAST_GAIN = 1e-4  # The share of the loss that a round must remove for another to follow.


def fit(args: Namespace) -> int:
    call = Call.of(args)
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
    fitted = call(image.colour, **result.params)
    files.write(outputs[1], fitted, image)
    fitted = np.clip(fitted, 0, 1) if _is_clipped(target) else fitted
    write_figure(outputs[2], image.colour, target.colour, fitted, result.history)

    for name, value in result.params.items():
        print(f"{name} = {np.array2string(np.asarray(value), precision=6, threshold=20)}")
    print(f"{args.loss} {result.loss:.4g}: {result.message}")
    print(f"wrote {', '.join(path.name for path in outputs)} to {args.out}")
    return 128 + signal.SIGINT if result.message.startswith("interrupted") else 0


def _solve(args: Namespace, call: Call, pairs: Pairs, start: dict[str, Any]) -> fitting.Result:
    """Fit, and refit for as long as the targets' clipped samples hold the parameters back.

    Each round lowers the loss that forgives an output for passing a clipped target. Putting that
    loss into one fit would need kernels other than the prebuilt ones.
    """

    def one_round(targets: Any, params: dict[str, Any], **options: Any) -> fitting.Result:
        is_one = len(pairs) == 1  # One pair stays in memory; many are read as they are needed.
        return fitting.fit(
            call,
            files.read(pairs.inputs[0]).colour if is_one else pairs.inputs,
            targets[0] if is_one else targets,
            params,
            loss=args.loss,
            method=args.method,
            learning_rate=args.learning_rate,
            batch_size=args.batch_size,
            **options,
        )

    targets = pairs.targets if len(pairs) > 1 else [files.read(pairs.targets[0]).colour]
    result = one_round(targets, start, steps=args.steps, checkpoint=args.checkpoint)
    try:
        if result.converged and _Unclipped(call, pairs, result.params).differs():
            for _ in range(_MOST_ROUNDS):
                steps = args.steps and max(args.steps - len(result.history), 0)
                later = one_round(
                    _Unclipped(call, pairs, result.params), result.params, steps=steps
                )
                settled = later.loss >= (1 - _LEAST_GAIN) * result.loss
                result = replace(later, history=result.history + later.history)
                if settled or not result.converged:
                    break
    except KeyboardInterrupt:
        return replace(result, converged=False, message="interrupted between rounds")
    return result


def _is_clipped(image: files.Source) -> bool:
    return image.dtype is not None and image.dtype.kind in "bu"


@dataclass(frozen=True)
class _Unclipped:
    """The targets, with the output for `params` wherever it passes their pure black or white.

    A file of integers cuts off what lies beyond those. Taken at its word, it would make a fit
    weaken a filter that overshoots: by a tenth, for the local Laplacian's alpha on a photograph.
    """

    call: Call
    pairs: Pairs
    params: dict[str, Any]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._both(index)[1]

    def differs(self) -> bool:
        both = map(self._both, range(len(self)))
        return any(not np.allclose(stored, unclipped, atol=1e-5) for stored, unclipped in both)

    def _both(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        target = files.read(self.pairs.targets[index])
        stored = target.colour
        if not _is_clipped(target):
            return stored, stored
        output = self.call(files.read(self.pairs.inputs[index]).colour, **self.params)
        beyond = ((stored == 0) & (output < 0)) | ((stored == 1) & (output > 1))
        return stored, np.where(beyond, output, stored)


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
