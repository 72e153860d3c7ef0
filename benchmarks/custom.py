"""Time pipelines that are not built in, written as users would, beside torch.compile.

    python benchmarks/custom.py [PIPELINE ...] [--size HEIGHT WIDTH] [--seconds S]

The work is the output and the gradient of every input, in float32 on all cores. We get channels
last; PyTorch gets planar images, stencils as shifted slices, which it can fuse, and glibc set to
reuse freed memory. The two results are compared first.
"""

from typing import Any

import halide as hl
import numpy as np
import torch
from custom_pipelines import PIPELINES
from others import check, parse_arguments
from suite.measure import keep_freed_memory, median_ms

import pyhalgrad as phg


def compare(name: str, height: int, width: int, seconds: float) -> tuple[float, float]:
    """Our time, and torch.compile's."""
    in_halide, in_torch, value = PIPELINES[name]
    inputs = [hl.ImageParam(hl.Float(32), 3, "image"), hl.Param(hl.Float(32), "parameter")]
    operator = phg.operator(in_halide(*inputs), inputs=inputs, channel_axis=-1)
    image, cotangent = np.random.default_rng(0).random((2, height, width, 3), np.float32)
    planar, weights = (torch.tensor(a).permute(2, 0, 1).contiguous() for a in (image, cotangent))
    leaves = planar.requires_grad_(), torch.tensor(value, requires_grad=True)
    compiled = torch.compile(in_torch)

    def ours() -> dict[str, Any]:
        output, pullback = phg.vjp(operator, image, value)
        return dict(zip(("output", "image", "value"), (output, *pullback(cotangent)), strict=True))

    def theirs() -> dict[str, Any]:
        output = compiled(*leaves)
        found = (output.detach(), *torch.autograd.grad(output, leaves, weights))
        last = (a.permute(1, 2, 0) if a.ndim else a for a in found)
        return dict(zip(("output", "image", "value"), (a.numpy() for a in last), strict=True))

    check(name, ours(), theirs())
    return median_ms(ours, seconds), median_ms(theirs, seconds)


def main() -> None:
    args = parse_arguments(__doc__, "pipeline", PIPELINES)
    keep_freed_memory()
    print("| pipeline | ours, ms | `torch.compile`, ms | ratio |\n|---|---|---|---|")
    for name in args.pipelines or PIPELINES:
        ours, theirs = compare(name, args.size[0], args.size[1], args.seconds)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
