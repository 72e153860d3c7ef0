"""Time the seven reference operators beside PyTorch, torch.compile, JAX, stock Halide and OpenCV.

There are three kinds of work, all in float32:
  forward  the output
  vjp      the output, and the gradient of every input for a given cotangent
  fit      the mean squared error against a target, and its gradient for all but the first input

Each peer has a process of its own, planar data (OpenCV: channels last), and the better of two
malloc settings. Every result is first checked against float64 PyTorch. The ratio is the fastest
correct peer's median time over ours; OpenCV, which has no gradients, is shown but not counted.
Memory is the peak beyond inputs and outputs, under the default malloc setting. Linux only.
"""

import argparse
import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil
from reference.cases import NAMES
from suite import measure, report
from suite.contenders import CONTENDERS, OURS, works_of
from suite.measure import Row, Settings
from suite.problem import FORMS, WORKS, Problem


def size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 256x256, not {text!r}")
    return int(match[1]), int(match[2])


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, cpus = parser.add_argument, len(os.sched_getaffinity(0))
    add("--operators", nargs="+", choices=NAMES, default=NAMES)
    add("--peers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="we always run")
    add("--works", nargs="+", choices=WORKS, default=WORKS)
    add("--sizes", nargs="+", type=size, default=[(1536, 2560)], metavar="HxW")
    add("--forms", nargs="+", choices=FORMS, default=["last"], help="our input; a batch is of 4")
    add("--sigmas", nargs="+", type=positive, default=[None], help="of gaussian_blur; default 2")
    add("--threads", type=int, choices=range(1, cpus + 1), default=cpus, metavar="N")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--seconds", type=positive, default=1.0, help="of timing, for each peer and work")
    add("--time-limit", type=positive, default=300.0, metavar="S", help="for each peer and work")
    add("--memory-limit", type=positive, metavar="GB", help="default: 3/4 of what is free")
    add("--keep", type=Path, metavar="DIR", help="keep the oracle's results here, and reuse them")
    add(
        "--load",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="report on earlier results; run nothing",
    )
    add("--json", type=Path, metavar="FILE")
    add("--markdown", type=Path, metavar="FILE")
    add("--chart", type=Path, metavar="FILE", help="a .png or .svg")
    args = parser.parse_args()
    for path in filter(None, (args.json, args.markdown, args.chart)):
        path.parent.mkdir(parents=True, exist_ok=True)
    return args


def describe_machine(settings: Settings) -> Row:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine: Row = {"cpu": model and model[1], "threads": settings.threads}
    if settings.device == "cuda":
        rows, stopped = measure.isolated(measure.card, settings)
        if stopped:
            sys.exit("--device cuda needs a GPU and a CUDA build of PyTorch")
        machine |= rows[0] | {"copy_gb_s": round(rows[0]["copy_gb_s"])}
    wanted = ("halide", "torch", "jax", "opencv-python-headless")
    return machine | {
        d.name: d.version for name in wanted for d in metadata.distributions(name=name)
    }


def problems(args: argparse.Namespace, root: Path) -> Iterator[Problem]:
    for (height, width), form, name in itertools.product(args.sizes, args.forms, args.operators):
        if (name, form) != ("bilateral_slice", "grey"):  # Its colour maps need three channels.
            for sigma in args.sigmas if name == "gaussian_blur" else [None]:
                yield Problem(name, height, width, form, sigma, root)


def moved_mb(problem: Problem, work: str) -> float:
    """The least that `work` can read and write."""
    inputs, other = problem.inputs()
    arrays = [*inputs.values(), *problem.load(work).values(), *([other] * (work != "forward"))]
    return sum(x.nbytes for x in arrays) / 1e6


def compare(problem: Problem, args: argparse.Namespace, settings: Settings) -> Iterator[Row]:
    if not problem.has("fit") and (
        stopped := measure.isolated(measure.solve, settings, problem)[1]
    ):
        for work in args.works:
            yield {"peer": OURS, "work": work, "failed": f"the oracle {stopped}"}
        return
    for peer in dict.fromkeys([OURS, *args.peers]):
        pending = works_of(peer, problem, list(dict.fromkeys(args.works)), args.device)
        while pending:
            # Our memory pool would carry over from one work to the next, and hide its peak.
            works = pending[:1] if peer == OURS else pending
            rows, stopped = measure.isolated(measure.time_contender, settings, problem, peer, works)
            found = {row["work"]: row for row in rows}
            if unfinished := [work for work in works if work not in found]:
                found[unfinished[0]] = {"work": unfinished[0], "failed": stopped}
            for work, row in found.items():
                yield {"peer": peer, **row, "moved_mb": moved_mb(problem, work)}
            pending = [work for work in pending if work not in found]


def run(args: argparse.Namespace) -> Row:
    memory = (
        args.memory_limit * 1e9 if args.memory_limit else 0.75 * psutil.virtual_memory().available
    )
    settings = Settings(args.device, args.threads, args.seconds, args.time_limit, memory)
    results: Row = {"machine": describe_machine(settings), "rows": []}
    with tempfile.TemporaryDirectory() as scratch:
        for problem in problems(args, args.keep or Path(scratch)):
            for row in compare(problem, args, settings):
                results["rows"].append({"problem": problem.label, **row})
                print(problem.label, row["work"], row["peer"], report.cell(row), file=sys.stderr)
                if args.json:
                    args.json.write_text(json.dumps(results, indent=1))
    return results


def main() -> None:
    args = parse_arguments()
    runs = [json.loads(path.read_text()) for path in args.load] if args.load else [run(args)]
    rows = [row for results in runs for row in results["rows"]]
    table = report.markdown(runs[-1]["machine"], rows)
    print(table, end="")
    if args.markdown:
        args.markdown.write_text(table)
    if args.chart and rows:
        report.chart(rows, args.chart)
    if any(row["peer"] == OURS and (row.get("failed") or row["wrong"]) for row in rows):
        sys.exit("pyhalgrad gave a wrong result, or none")


if __name__ == "__main__":
    main()
