"""The `pyhalgrad` command: its arguments, and its errors as single lines."""

import argparse
import contextlib
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from . import commands
from .fit import fit
from .terminal import complain, describe

_INTERRUPTED, _TERMINATED = 128 + signal.SIGINT, 128 + signal.SIGTERM


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see {self.prog} --help)")
        raise SystemExit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pyhalgrad", description="Apply, differentiate and fit image filters.")
    parser.add_argument("--cmake-dir", action="store_true", help="print the CMake package's folder")
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    subparsers = parser.add_subparsers(metavar="COMMAND")

    def command(name: str, run: Callable[..., int], summary: str, **paths: str) -> _Parser:
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        if run is commands.list_filters:
            sub.add_argument("filter", nargs="?", metavar="FILTER", help="a filter, or a file.py")
            return sub
        sub.add_argument("filter", metavar="FILTER", help="a built-in name, or file.py:generator")
        for dest, text in paths.items():
            metavar = {"source": "IN"}.get(dest, dest.upper())
            sub.add_argument(dest, type=Path, metavar=metavar, help=text)
        sub.add_argument(
            "settings",
            nargs="*",
            default=[],
            metavar="name=value",
            help="a number, a word, a list such as [1,2], or an image or .npy file",
        )
        sub.add_argument("--params", type=Path, metavar="FILE", help="a fit's params.json")
        sub.add_argument("--relax", action="store_true", help="treat integer pixels as real")
        return sub

    result = "an image file, a .npy file for the raw values, or - to print them"
    command("list", commands.list_filters, "list the filters, or describe one")
    command(
        "apply",
        commands.apply,
        "filter an image, or each image in a folder",
        source="an image file or a folder",
        out=f"{result}; or a folder",
    )
    sub = command(
        "grad",
        commands.grad,
        "picture the derivative of the output, with zero as mid-grey",
        source="an image file",
        out=result,
    )
    sub.add_argument("--wrt", required=True, metavar="NAME", help="a parameter, or NAME[i,j]")
    sub.add_argument("--scale", type=float, help="the derivative that is shown as white")
    sub = command(
        "fit",
        fit,
        "find the parameters that turn IN into TARGET",
        source="an image file or a folder",
        target="an image of the wanted result, or a folder of them under IN's names",
    )
    sub.add_argument("--out", type=Path, required=True, metavar="DIR", help="folder for results")
    sub.add_argument("--fix", action="append", default=[], metavar="NAME", help="do not fit NAME")
    sub.add_argument("--loss", default="mse", help="mse (the default), l1, ssim, huber or cauchy")
    sub.add_argument("--method", default="lbfgs", help="lbfgs (the default), adam, sgd or lm")
    sub.add_argument("--steps", type=int, help="the most steps to take")
    sub.add_argument("--learning-rate", type=float, metavar="RATE", help="for adam and sgd")
    sub.add_argument("--batch-size", type=int, metavar="N", help="images per step of adam or sgd")
    sub.add_argument("--checkpoint", type=Path, metavar="FILE", help="save to, and resume from")
    sub = command("check", commands.check, "compare derivatives with finite differences")
    sub.add_argument("--order", type=int, choices=(1, 2), default=1, help="the highest to check")
    return parser


@contextlib.contextmanager
def _terminating_as_ctrl_c(received: list[int]) -> Iterator[None]:
    """So that SIGTERM, which a job scheduler sends, also ends a fit with its best result."""

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line on `argv`, by default the process's own; gives the exit status."""
    parser = _parser()
    # argparse leaves over the settings that follow an option.
    args, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(args, "settings") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    args.settings = [*getattr(args, "settings", ()), *rest]
    if args.cmake_dir:
        print(Path(__file__).resolve().parents[1] / "cmake")
        return 0
    if not hasattr(args, "run"):
        parser.error("a command is required: list, apply, grad, fit or check")
    terminations: list[int] = []
    try:
        with warnings.catch_warnings(), _terminating_as_ctrl_c(terminations):
            warnings.showwarning = lambda message, *_, **__: complain(str(message), "warning")
            # Halide says this of almost every decimal in a generator.
            warnings.filterwarnings("ignore", "The floating-point value", RuntimeWarning)
            status = args.run(args)
        sys.stdout.flush()
        return _TERMINATED if terminations else status
    except KeyboardInterrupt:
        complain("interrupted")
        return _TERMINATED if terminations else _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if args.traceback:
            traceback.print_exc()
        complain(describe(error, (args.filter or "").rpartition(":")[0] or args.filter))
        return 1
