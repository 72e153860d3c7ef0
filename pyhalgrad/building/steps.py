"""The command line that CMake uses, through cmake/launch.py."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from ..codegen.toolchain import CompileError
from ..errors import NotDifferentiableError
from ..runtime import cache
from . import built_in, objects
from .module import build_module


def _build_filters(args: argparse.Namespace, scratch: Path) -> None:
    groups = dict(group for name in args.names for group in built_in.usual_programs(name))
    compiled = objects.compile_programs(groups, args.targets, scratch)
    # With no filters the linker still needs one input.
    (scratch / "empty.c").touch()
    empty = objects.compile_c(scratch / "empty.c", scratch)
    objects.merge([empty, *(path for c in compiled.values() for path in c.objects)], args.output)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pyhalgrad")
    parser.add_argument("--cc", required=True)
    parser.add_argument("--work", type=Path, required=True, help="kept from one build to the next")
    parser.add_argument("--levels", required=True, help="a CMake list")
    steps = parser.add_subparsers(required=True)
    step = steps.add_parser("filters")
    step.set_defaults(run=_build_filters)
    step.add_argument("names", nargs="*")
    step.add_argument("--output", type=Path, required=True)
    step = steps.add_parser("module")
    step.set_defaults(run=build_module)
    step.add_argument("name")
    step.add_argument("--folder", type=Path, required=True, help="for the headers")
    step.add_argument("--objcopy", required=True)
    step.add_argument("--generators", type=Path, nargs="+", required=True)
    step.add_argument("--params", nargs="*", default=[])
    step.add_argument("--shapes", nargs="*", default=[])
    step.add_argument("--images", nargs="*", default=[])
    step.add_argument("--relax", action="store_true")
    return parser


def main() -> None:
    args = _parser().parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    os.environ["CC"] = shlex.quote(args.cc)
    os.environ.pop("HL_JIT_TARGET", None)
    if not os.environ.get("PYHALGRAD_CACHE_DIR"):
        os.environ["PYHALGRAD_CACHE_DIR"] = str(args.work / "cache")
    try:
        args.targets = objects.targets_for(args.levels.split(";"))
        with cache.work_folder() as scratch:
            args.run(args, scratch)
    except (ValueError, CompileError, NotDifferentiableError) as error:
        sys.exit(f"pyhalgrad: {error}")
