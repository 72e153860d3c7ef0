"""Time the first gradient of long pipelines, and start-up: python -m benchmarks.compile_time

Each figure comes from a new process and an empty cache, except the one marked cached. The clock
runs from `phg.operator` to the first gradient, and so leaves out the imports. Every Func is a
different nonlinear stencil, so none can reuse another's machine code.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time


def first_gradient(count: int) -> None:
    start = time.perf_counter()
    import halide as hl
    import numpy as np

    import pyhalgrad as phg

    imported = time.perf_counter()
    x, y = hl.vars("x y")
    image = hl.ImageParam(hl.Float(32), 2, "image")
    f = hl.BoundaryConditions.repeat_edge(image)
    for i in range(count):
        dx, dy, weight = i % 2, 1 - i % 2, 0.25 + i / 8192
        f, before = hl.Func(f"stage_{i}"), f
        left, right = before[x - dx, y - dy], before[x + dx, y + dy]
        f[x, y] = before[x, y] * (1 - weight) + (left + right * (right - left)) * weight

    def processor_time() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + time.process_time()

    before_wall, before_processor = time.perf_counter(), processor_time()
    chain = phg.operator(f, inputs=[image])
    gradient = phg.grad(lambda a: np.mean(chain(a)))(np.full((64, 64), 0.5, np.float32))
    seconds, processor = time.perf_counter() - before_wall, processor_time() - before_processor
    assert abs(gradient.sum() - 1) < 1e-3  # Each Func leaves a flat image as it is.
    print(json.dumps([seconds, processor, imported - start]))


def measure(count: int, cache: str) -> list[float]:
    command = [sys.executable, __file__, "--child", str(count)]
    variables = os.environ | {"PYHALGRAD_CACHE_DIR": cache}
    return json.loads(
        subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[2, 10, 100, 1000], help="of Funcs")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return first_gradient(*args.counts)
    print(
        "| Funcs | first gradient, s | processor time, s | per Func, s | cached, s | imports, s |"
    )
    print("|---|---|---|---|---|---|")
    for count in args.counts:
        with tempfile.TemporaryDirectory() as cache:
            (cold, processor, _), (warm, _, imports) = measure(count, cache), measure(count, cache)
        figures = (
            f"{cold:.2f} | {processor:.2f} | {processor / count:.3f} | {warm:.3f} | {imports:.2f}"
        )
        print(f"| {count} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
