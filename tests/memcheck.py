"""Run Python with every kernel and driver under AddressSanitizer. The arguments are Python's:

    python tests/memcheck.py -m pytest tests/test_random_pipelines.py

It fails, and prints the report, if any process reads or writes outside an array or a pool block.
Only generated code is instrumented, so Python runs at nearly its usual speed. It needs gcc.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from pyhalgrad.codegen.toolchain import c_compiler
from pyhalgrad.target import chosen_target, host_targets

OPTIONS = {
    "detect_leaks": 0,  # Python frees little at exit.
    "allocator_may_return_null": 1,  # which becomes MemoryError
    "redzone": 256,  # four of the widest vectors
    "malloc_context_size": 3,
    "quarantine_size_mb": 16,  # A larger one slows Halide's compiler with page faults.
}


def library(name):
    command = [*c_compiler(), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def main(arguments):
    with tempfile.TemporaryDirectory() as reports:
        options = OPTIONS | {"log_path": f'"{reports}/report"'}  # pytest would swallow stderr.
        variables = {
            "HL_JIT_TARGET": f"{(chosen_target() or host_targets()[0]).name}-asan",
            "CC": shlex.join([*c_compiler(), "-fsanitize=address"]),
            # The sanitizer wraps C++'s exceptions, so it must find their library when it starts.
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            "ASAN_OPTIONS": ":".join(f"{name}={value}" for name, value in options.items()),
        }
        status = subprocess.call([sys.executable, *arguments], env=os.environ | variables)
        texts = (path.read_text(errors="replace") for path in Path(reports).iterdir())
        errors = [text.partition("Shadow bytes")[0] for text in texts if "ERROR" in text]
    return "\n".join(errors) or status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
