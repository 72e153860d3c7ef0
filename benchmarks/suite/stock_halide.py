"""Our generators under Halide's own `propagate_adjoints` and autoschedulers.

Stock Halide gets every advantage: planar data, and sizes and radii fixed at compile time.
"""

import importlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import halide as hl
import numpy as np

from pyhalgrad import declare
from pyhalgrad.frontend.generators import declarations, is_generator

from .problem import BATCH, PER_PIXEL, Problem


class FixedImage(hl.ImageParam):
    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(hl.Float(32), len(shape), name)
        self.extents = shape[::-1]
        _fix(self, shape)
        self.set_estimates(_box(shape))

    def width(self) -> hl.Expr:
        return hl.i32(self.extents[0])

    def height(self) -> hl.Expr:
        return hl.i32(self.extents[1])

    def channels(self) -> hl.Expr:
        return hl.i32(self.extents[2])


class ClampedImage(hl.Func):
    """An input that can be read anywhere, as the gradient of a pyramid reads it."""

    def __init__(self, image: FixedImage) -> None:
        super().__init__(f"{image.name()}_clamped")
        at = tuple(hl.vars("x y c w")[: image.dimensions()])
        self[at] = hl.BoundaryConditions.repeat_edge(image, _box(image.extents[::-1]))[at]
        self.width, self.height, self.channels = image.width, image.height, image.channels
        self.dim = image.dim


def _box(shape: tuple[int, ...]) -> list[hl.Range]:
    return [hl.Range(0, extent) for extent in reversed(shape)]


def _fix(buffer: Any, shape: tuple[int, ...]) -> None:
    stride = 1
    for d, extent in enumerate(reversed(shape)):
        buffer.dim(d).set_bounds(0, extent).set_stride(stride)
        stride *= extent


def _output(problem: Problem, inputs: dict[str, Any]) -> hl.Func:
    module = importlib.import_module(f"pyhalgrad.generators.{problem.operator}")
    [generator] = filter(is_generator, vars(module).values())
    members = dict(inputs, output=hl.Func("output"))
    for key, declared in declarations(generator).items():
        if isinstance(declared, declare.Count):
            members[key] = hl.i32(problem.options()[key])
        elif isinstance(declared, declare.Option):
            members[key] = declared.default
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        generator.generate(SimpleNamespace(**members))
    return members["output"]


def _funcs(work: str, output: hl.Func, other: FixedImage, inputs: dict[str, Any]) -> list[hl.Func]:
    if work == "forward":
        return [output]
    at = hl.vars("x y c")
    if work == "vjp":
        cotangent = hl.BoundaryConditions.constant_exterior(other, 0.0, _box(other.extents[::-1]))
        # propagate_adjoints reads a Range's extent as its last coordinate.
        box = [hl.Range(0, extent - 1) for extent in other.extents]
        first, derivative = output, hl.propagate_adjoints(output, cotangent, box)
    else:
        # Row by row: one running float32 sum over the image would be too inaccurate to pass.
        width, height, channels = other.extents
        r, s = hl.RDom([(0, width)]), hl.RDom([(0, height), (0, channels)])
        rows, total, first = hl.Func("rows"), hl.Func("total"), hl.Func("loss")
        rows[at[1:]] = total[()] = 0.0
        rows[at[1:]] += (output[(r.x, *at[1:])] - other[(r.x, *at[1:])]) ** 2
        total[()] += rows[s.x, s.y]
        first[()] = total[()] / (width * height * channels)
        derivative = hl.propagate_adjoints(first)
    wanted = list(inputs.values())[work == "fit" :]
    return [
        first,
        *(derivative[x] if isinstance(x, hl.Param) else derivative[x, -1] for x in wanted),
    ]


def compiled(problem: Problem, scheduler: str, work: str) -> Callable[[], Sequence[Any]]:
    """Inputs are clamped only if Halide would otherwise refuse to run, since clamps cost time."""
    # Its errors are exceptions; what it prints is hundreds of warnings about its own schedules.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        run = _compiled(problem, scheduler, work, clamps=False)
        run()
    except hl.HalideError:
        run = _compiled(problem, scheduler, work, clamps=True)
    return run


def _compiled(
    problem: Problem, scheduler: str, work: str, clamps: bool
) -> Callable[[], Sequence[Any]]:
    arrays, other = problem.inputs()
    count = BATCH if problem.form == "batched" else 1
    batches = {key for key in [*arrays, "other"] if key in PER_PIXEL and count > 1}
    arrays["other"] = other
    shapes = {key: x.shape[key in batches :] for key, x in arrays.items()}
    inputs: dict[str, Any] = {}
    for key, shape in shapes.items():
        inputs[key] = FixedImage(key, shape) if shape else hl.Param(hl.Float(32), key)
        if not shape:
            inputs[key].set_estimate(float(arrays[key]))
    arguments = list(inputs.values())
    extra = inputs.pop("other")
    inputs |= {key: ClampedImage(x) for key, x in inputs.items() if clamps and shapes[key]}
    results = {"forward": ["other"], "vjp": ["other", *inputs], "fit": ["loss", *list(inputs)[1:]]}
    outputs = []
    for key, func in zip(
        results[work], _funcs(work, _output(problem, inputs), extra, inputs), strict=True
    ):
        # Halide cannot read an output outside its buffer, so each is a copy, which gets inlined.
        shape, at = shapes.get(key, ()), tuple(hl.vars("x y c w")[: func.dimensions()])
        outputs.append(hl.Func(f"{key}_result"))
        outputs[-1][at] = func[at]
        _fix(outputs[-1].set_estimates(_box(shape)).output_buffer(), shape)
    pipeline, target = hl.Pipeline(outputs), hl.get_host_target()
    [plugin] = Path(hl.install_dir()).glob(f"lib*/libautoschedule_{scheduler.lower()}.*")
    hl.load_plugin(str(plugin))
    settings = {"parallelism": str(4 * len(os.sched_getaffinity(0)))}
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, settings))
    call = pipeline.compile_to_callable(arguments, target)

    def run() -> Sequence[Any]:
        given = {k: x / np.float32(255) if x.dtype == np.uint8 else x for k, x in arrays.items()}
        found = [np.empty((count, *shapes.get(key, ())), np.float32) for key in results[work]]
        for i in range(count):
            values = [x[i] if k in batches else x if x.ndim else float(x) for k, x in given.items()]
            call(*values, *(hl.Buffer(x[i]) if x.ndim > 1 else _scalar(x, i) for x in found))
        if count == 1:
            return found
        merged = [
            x if k in batches else x.sum(0) for k, x in zip(results[work], found, strict=True)
        ]
        return [x / count for x in merged] if work == "fit" else merged

    return run


def _scalar(values: np.ndarray, i: int) -> hl.Buffer:
    return hl.Buffer(values).sliced(0, i)
