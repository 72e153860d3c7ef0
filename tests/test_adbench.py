from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from apps.adbench import bundle, gmm, hand, lstm
from apps.adbench.__main__ import OBJECTIVES, TOLERANCE, differences
from benchmarks.adbench import CASES, peer_call

SHARED = Path(__file__).parents[2] / "shared" / "adbench"


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/adbench is not here")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_results_match_those_that_adbench_publishes(objective):
    found = differences(objective, SHARED)
    assert all(difference <= TOLERANCE for difference in found.values()), found


def random_problem(objective):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape)

    def indices(count, *shape):
        return rng.integers(count, size=shape, dtype=np.int32)

    if objective == "gmm":
        return gmm.Problem(normal(5), normal(5, 4), normal(5, 10), normal(37, 4), 1.3, 2.0)
    if objective == "ba":
        cameras = normal(3, 11) * 0.3 + np.eye(11)[6]
        points = normal(7, 3) + 5 * np.eye(3)[2]
        return bundle.Problem(
            cameras, points, normal(19), normal(19, 2), indices(3, 19), indices(7, 19)
        )
    if objective == "lstm":
        return lstm.Problem(normal(2, 2, 4, 5), normal(3, 5), normal(2, 2, 5), rng.random((9, 5)))
    parents = np.int32([-1, *(0 if bone % 4 == 0 else bone for bone in range(21))])
    frames = np.concatenate([normal(2, 22, 3, 4) / 2, np.tile(np.eye(4)[3], (2, 22, 1, 1))], 2)
    model = hand.Model(parents, *frames, normal(11, 3), rng.dirichlet(np.ones(22), 11))
    return hand.Problem(normal(26), rng.random((6, 2)), indices(11, 6, 3), normal(6, 3), model)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_random_problems_agree_with_pytorch(objective):
    pytest.importorskip("torch")
    _, differentiate, prepare = CASES[objective]
    problem = random_problem(objective)
    theirs = peer_call("torch", prepare, problem)()
    for ours, expected in zip(differentiate(problem), theirs, strict=True):
        np.testing.assert_allclose(ours, expected.numpy(), rtol=1e-9, atol=1e-10)


def test_an_unrotated_camera_has_the_right_jacobian():
    camera, point = np.eye(11)[6], np.array([0.3, -0.2, 2.0])
    first = np.zeros(1, np.int32)
    problem = bundle.Problem(camera[None], point[None], np.ones(1), np.zeros((1, 2)), first, first)
    up, down = (Rotation.from_rotvec(step * np.eye(3)).apply(point) for step in (1e-6, -1e-6))
    expected = (up[:, :2] / up[:, 2:] - down[:, :2] / down[:, 2:]).T / 2e-6
    np.testing.assert_allclose(bundle.differentiate(problem)[2][0, :, :3], expected, atol=1e-8)
