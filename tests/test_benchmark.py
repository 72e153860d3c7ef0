"""The benchmark's verdicts. No test here depends on a timing."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.suite import oracle, report
from benchmarks.suite.problem import Problem


@pytest.mark.parametrize(
    ("key", "factor", "fault"),
    [
        ("image", 1, None),
        ("output", 1.01, "output is off by 0.01"),
        ("sigma", 1.04, "d/dsigma is off by 0.04"),
        ("image", np.r_[np.nan, np.ones(4999)], "d/dimage is off by nan"),
    ],
)
def test_a_planted_error_is_found(tmp_path, key, factor, fault):
    problem = Problem("gaussian_blur", 50, 100, "grey", None, tmp_path)
    truth = {"output": np.ones(5000), "image": np.ones(5000), "sigma": np.array(3.0)}
    problem.save("vjp", truth)
    assert oracle.fault(problem, "vjp", truth | {key: truth[key] * factor}, 1) == fault


def test_only_correct_peers_that_differentiate_set_the_ratio():
    peers = {
        "pyhalgrad": {"ms": 2, "wrong": None},
        "torch": {"ms": 10, "wrong": None},
        "jax": {"failed": "took too long"},
        "li2018": {"ms": 1, "wrong": "output is off"},
        "opencv": {"ms": 1, "wrong": None},
    }
    assert report.ratio(peers) == 5
    assert report.ratio(peers | {"pyhalgrad": peers["li2018"]}) is None


def test_the_benchmark_runs_from_the_repository_alone(tmp_path):
    script = Path(__file__).parent.parent / "benchmarks" / "run.py"
    options = "--operators warp --sizes 24x40 --peers torch jax --works vjp --seconds 0.001"
    command = [sys.executable, script, *options.split(), "--json", "results.json"]
    subprocess.run(command, cwd=tmp_path, check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    verdicts = {row["peer"]: row.get("failed") or row["wrong"] for row in rows}
    assert verdicts == {"pyhalgrad": None, "torch": None, "jax": None}
