"""Ctrl-C, checkpoints and resuming."""

import json
import signal

import numpy as np
import pytest

import pyhalgrad as phg

RANDOM = np.random.default_rng(0)
MATRICES = [RANDOM.normal(size=(30 + i, 40)) for i in range(5)]
TARGETS = [RANDOM.normal(size=len(matrix)) for matrix in MATRICES]
RUNS = {
    "lbfgs": {},
    "lm": {"method": "lm", "cg_steps": 2},
    "adam": {"method": "adam"},
    "sgd": {"method": "sgd"},
    "minibatches": {"method": "adam", "batch_size": 2},
}


def affine(matrix, weights, bias):
    return matrix @ weights + bias


def fit(targets=TARGETS, **options):
    init = {"weights": np.zeros(40), "bias": 0.0}
    return phg.fit(affine, MATRICES, targets, init, **{"steps": 12} | options)


def ctrl_c_at(when):
    def callback(step, params, loss):
        if step == when:
            signal.default_int_handler(signal.SIGINT, None)

    return callback


def test_ctrl_c_returns_the_best_so_far():
    options = {"method": "adam", "learning_rate": 0.1}
    result = fit(callback=ctrl_c_at(4), **options)
    best = int(np.argmin(result.history))
    assert result.message == "interrupted at step 4" and not result.converged and 0 < best < 4
    assert result.loss == result.history[best]
    assert np.array_equal(result.params["weights"], fit(steps=best, **options).params["weights"])


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    "stop", [{"callback": ctrl_c_at(0)}, {"callback": ctrl_c_at(5)}, {"steps": 4}]
)
def test_a_resumed_run_continues_where_it_stopped(tmp_path, run, stop):
    options = RUNS[run] | {"checkpoint": tmp_path / "new folder" / "fit.npz"}
    whole, first = fit(**RUNS[run]), fit(**options | stop)
    steps = []
    resumed = fit(callback=lambda step, *_: steps.append(step), **options)
    assert steps[0] == len(first.history) - ("callback" in stop)
    assert resumed.history[: len(first.history)] == first.history
    if run == "lbfgs":  # SciPy keeps its curvature pairs to itself.
        assert resumed.loss == pytest.approx(whole.loss, rel=1e-3)
    else:
        assert resumed.history == whole.history and resumed.loss == whole.loss
        assert np.array_equal(resumed.params["weights"], whole.params["weights"])


def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    options = {"method": "adam", "checkpoint": tmp_path / "fit.npz", "checkpoint_interval": 0}

    def full_disk(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    def fill_the_disk(step, params, loss):
        if step == 3:
            monkeypatch.setattr(np, "savez", full_disk)

    with pytest.raises(OSError, match=r"fit\.npz"):
        fit(callback=fill_the_disk, **options)
    monkeypatch.undo()
    assert [path.name for path in tmp_path.iterdir()] == ["fit.npz"]
    steps = []
    assert (
        fit(callback=lambda step, *_: steps.append(step), **options).loss == fit(method="adam").loss
    )
    assert steps[0] == 3


def newer(path):
    arrays = dict(np.load(path))
    header = json.loads(str(arrays["header"])) | {"version": 99}
    np.savez(path, **arrays | {"header": json.dumps(header)})


@pytest.mark.parametrize(
    ("spoil", "change", "text"),
    [
        (None, {"method": "adam"}, "method lbfgs, not adam"),
        (None, {"targets": [2 * y for y in TARGETS]}, "the data or the loss has changed"),
        (None, {"bounds": {"weights": (-1e-6, 1e-6)}}, "outside the bounds"),
        (newer, {}, "version 99"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), {}, "damaged"),
        (lambda path: path.write_text("my thesis"), {}, "not a checkpoint"),
        (lambda path: np.savez(path, mine=[1]), {}, "not a checkpoint"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_left_alone(tmp_path, spoil, change, text):
    path = tmp_path / "fit.npz"
    fit(checkpoint=path, steps=3)
    if spoil:
        spoil(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=text):
        fit(checkpoint=path, **change)
    assert path.read_bytes() == before
