"""Writes Halide's runtime as an object file. It also runs as a script, before any build."""

import sys

import halide as hl


def write_halide_runtime(path: str) -> None:
    """With no optional instructions, so that any CPU of this architecture can load it."""
    host = hl.get_host_target()
    baseline = hl.Target(host.os, host.arch, host.bits)
    hl.compile_standalone_runtime({hl.OutputFileType.object: path}, baseline)


if __name__ == "__main__":
    write_halide_runtime(sys.argv[1])
