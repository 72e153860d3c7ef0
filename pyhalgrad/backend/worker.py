"""Compiles serialised kernels, one for each line of its input.

It is a process of its own because Halide holds the GIL while it compiles, and so that LLVM's memory
and any crash stay out of the user's program. It imports nothing but Halide, to start quickly.
"""

import json
import sys
from pathlib import Path

import halide as hl


def compile_kernel(source: str, output: str, name: str, target: str, arguments: list) -> None:
    data = Path(source).read_bytes()
    known = hl.deserialize_parameters(data)
    ordered = []
    for argument, code, bits, rank in arguments:
        type = hl.Bool() if code == "b" else {"f": hl.Float, "i": hl.Int, "u": hl.UInt}[code](bits)
        unused = hl.Param(type, argument) if rank is None else hl.ImageParam(type, rank, argument)
        ordered.append(known.get(argument, unused.parameter())._to_argument())
    pipeline = hl.deserialize_pipeline(data, known)
    pipeline.compile_to_object(output, ordered, name, hl.Target(target))


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            compile_kernel(*json.loads(line))
            print("\ndone null", flush=True)
        except hl.HalideError as error:
            print(f"\ndone {json.dumps(str(error))}", flush=True)
