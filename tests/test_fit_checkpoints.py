"""Ctrl-C, checkpoints and resuming."""

import io
import json
import signal
from pathlib import Path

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


T = np.linspace(0, 1, 50)
CURVE = 1.5 * T - 0.2 + 0.1 * T * T + 0.01 * np.sin(40 * T)
# The fits that release 0.1.0 saved after two steps.
STORED = {
    "lbfgs": (T, CURVE, {}),
    "lm": (T, CURVE, {"method": "lm"}),
    "adam": (T, CURVE, {"method": "adam"}),
    "sgd": (T, CURVE, {"method": "sgd"}),
    "minibatches": (np.split(T, 2), np.split(CURVE, 2), {"method": "adam", "batch_size": 1}),
    "clipped": (T, np.uint8(np.rint(np.clip(CURVE, 0, 1) * 255)), {}),
}


def stored(name):
    return (Path(__file__).parent / "data" / "checkpoints_v1" / f"{name}.npz").read_bytes()


def fit_curve(name, **more):
    def curve(t, slope, offsets):
        return slope * t + offsets[0] + offsets[1] * t * t

    inputs, target, options = STORED[name]
    return phg.fit(curve, inputs, target, {"slope": 1.0, "offsets": np.zeros(2)}, **options | more)


@pytest.mark.parametrize("name", STORED)
def test_a_version_1_file_resumes_whole(tmp_path, name):
    path = tmp_path / "fit.npz"
    path.write_bytes(stored(name))
    history, steps = np.load(path)["history"].tolist(), []
    resumed = fit_curve(name, steps=40, checkpoint=path, callback=lambda i, *_: steps.append(i))
    whole = fit_curve(name, steps=40)
    assert steps[0] == 2 and resumed.history[:2] == history
    assert resumed.loss == pytest.approx(whole.loss, rel=1e-6)
    if "method" in STORED[name][2]:
        assert resumed.history[:4] == pytest.approx(whole.history[:4], rel=1e-9)


def test_a_file_with_flipped_bits_or_cut_short_is_refused_unless_its_content_is_whole(tmp_path):
    path, content, random = tmp_path / "fit.npz", stored("adam"), np.random.default_rng(0)
    path.write_bytes(content)
    expected, refused = fit_curve("adam", steps=4, checkpoint=path), 0
    for trial, at in enumerate(random.integers(len(content), size=600)):
        spoilt = bytearray(content[:at] if trial % 6 == 0 else content)
        if trial % 6:
            spoilt[at] ^= 1 << random.integers(8)
        path.write_bytes(spoilt)
        try:
            assert fit_curve("adam", steps=4, checkpoint=path).history == expected.history
        except ValueError as error:
            assert "fit.npz" in str(error) and path.read_bytes() == spoilt
            refused += 1
    assert refused > 400


def malformed(arrays):
    """Copies of a checkpoint's members, each with one member or one entry of its header spoilt."""
    for key, value in arrays.items():
        yield {k: v for k, v in arrays.items() if k != key}
        for other in (value[None], np.full(value.shape, np.nan), "text", np.ones(value.shape, "D")):
            yield arrays | {key: other}
    header = json.loads(str(arrays["header"]))
    for part in (header, header["settings"], header["numbers"]):
        for key, value in list(part.items()):
            for other in ("text", [[]], {"a": 1}, np.nan):
                part[key] = other
                yield arrays | {"header": json.dumps(header)}
            del part[key]
            yield arrays | {"header": json.dumps(header)}
            part[key] = value


@pytest.mark.parametrize("name", ["lbfgs", "lm", "adam"])
def test_a_file_with_a_wrong_member_is_refused(tmp_path, name):
    path = tmp_path / "fit.npz"
    for arrays in malformed(dict(np.load(io.BytesIO(stored(name))))):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=r"cannot resume from checkpoint .*fit\.npz"):
            fit_curve(name, checkpoint=path)
