"""Compiles serialised kernels, one for each line of its input.

It is a process of its own because Halide holds the GIL while it compiles, and so that LLVM's memory
and any crash stay out of the user's program. It imports only Halide and llvmlite, to start
quickly.
"""

import functools
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import halide as hl
from llvmlite import binding as llvm

_ARITHMETIC = re.compile(r"= (fadd|fsub|fmul) ")
# Halide's prefetches are for data that is used at once. Ours is to wait in the second-level cache.
_PREFETCH = re.compile(r"(call void @llvm\.prefetch\.p0\(.*, i32 0,) i32 0,")


def _type(code: str, bits: int) -> hl.Type:
    return hl.Bool() if code == "b" else {"f": hl.Float, "i": hl.Int, "u": hl.UInt}[code](bits)


def _lay_out(buffer: Any, extents: Sequence[int], model: Any) -> None:
    """Say what is known of a buffer's layout, which Halide's serialisation would drop.

    Buffers laid out like one model share their address arithmetic. Constant inner extents make the
    next stride constant, so that channels load as whole vectors and not one element at a time.
    """
    for d in range(1, buffer.dimensions()) if buffer is not model else ():
        buffer.dim(d).set_stride(model.dim(d).stride())
    for d, count in enumerate(itertools.takewhile(bool, extents[:-1])):
        buffer.dim(d + 1).set_stride(count * math.prod(extents[:d]))


def _with_fused_products(assembly: str) -> bytes:
    """The object file of strict LLVM code, in which a product may fuse with a sum.

    Halide 21 allows that only along with all the rest of fast maths.
    """
    assembly = _PREFETCH.sub(r"\1 i32 2,", _ARITHMETIC.sub(r"= \1 contract ", assembly))
    module = llvm.parse_assembly(assembly)
    return _machine(module.triple).emit_object(module)


@functools.cache
def _machine(triple: str) -> llvm.TargetMachine:
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(opt=3, reloc="pic", codemodel="small")


def compile_kernel(
    source: str,
    output: str,
    name: str,
    target: str,
    params: list,
    inputs: list,
    outputs: list,
    ahead: int,
) -> None:
    """Each of `inputs` is an `Input` of schedule/plan.py; `outputs` has each sink's extents.

    `ahead` is the number of Funcs that prefetch.py made.
    """
    scalars = [hl.Param(hl.Float(32), "minus_zero")]
    scalars += [hl.Param(_type(*type), f"p{i}") for i, type in enumerate(params)]
    buffers: list[hl.ImageParam] = []
    for i, (type, extents, like, twin) in enumerate(inputs):
        buffers.append(hl.ImageParam(_type(*type), len(extents), f"in{i}"))
        _lay_out(buffers[i], extents, buffers[like])
        for d, count in enumerate(extents):
            if count or twin != i:
                buffers[i].dim(d).set_min(0 if count else buffers[twin].dim(d).min())
    given = {argument.name(): argument.parameter() for argument in (*scalars, *buffers)}
    pipeline = hl.deserialize_pipeline(Path(source).read_bytes(), given)
    for sink, extents in zip(pipeline.outputs(), outputs, strict=True):
        parts = sink.output_buffers()
        for part in parts:
            _lay_out(part, extents, parts[0])
    funcs = map(pipeline.get_func, itertools.count())
    for f in itertools.islice((f for f in funcs if f.name().startswith("ahead_")), ahead):
        rows = hl.VarOrRVar(f.args()[1])
        for i in f.name().partition("$")[0].split("_")[1:]:
            f.prefetch(buffers[int(i)], rows, rows, hl.i32(0), hl.PrefetchBoundStrategy.NonFaulting)
    arguments = [parameter._to_argument() for parameter in given.values()]
    if hl.Target(target).has_gpu_feature():
        pipeline.compile_to_object(output, arguments, name, hl.Target(target))
    else:
        assembly = Path(output).with_suffix(".ll")
        wanted = {hl.OutputFileType.llvm_assembly: str(assembly)}
        pipeline.compile_to(wanted, arguments, name, hl.Target(target))
        Path(output).write_bytes(_with_fused_products(assembly.read_text()))


if __name__ == "__main__":
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in os.environ["HL_LLVM_ARGS"].split():
        llvm.set_option("worker", option)
    for line in sys.stdin:
        try:
            compile_kernel(*json.loads(line))
            print("\ndone null", flush=True)
        except (hl.HalideError, RuntimeError) as error:
            print(f"\ndone {json.dumps(str(error))}", flush=True)
