"""Run a snippet in a Python process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pyhalgrad

ROOT = Path(pyhalgrad.__file__).parent.parent


def start(code, **variables):
    """The snippet can import the modules beside this one."""
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(path)} | variables
    return subprocess.Popen(
        [sys.executable, "-c", "import numpy as np, pyhalgrad as phg\n" + textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run(code, **variables):
    return output_of(start(code, **variables))
