import numpy as np
import pytest
from scipy import ndimage

import pyhalgrad as phg
from apps import photometric
from apps.two_views import FLAT_PATCH, patch_error, photometric_error

CAMERAS = np.float32([[40, 42, 15, 11], [41, 39, 16, 12]])
POSE = np.float32([0.02, -0.05, 0.03, 0.1, 0.02, 0.04])


def test_a_small_scene_gives_its_pose_and_a_figure(tmp_path):
    scores = photometric.main(["synthetic", "--size", "120", "160", "--out", str(tmp_path)])
    assert scores["rotation error, %"] < 2
    assert scores["translation direction error, %"] < 1
    assert scores["median depth error, %"] < 2
    assert phg.imread(tmp_path / "photometric_synthetic.png").std() > 0.1


@pytest.mark.slow
def test_the_full_size_scene_gives_its_pose_to_one_percent(tmp_path):
    scores = photometric.main(["synthetic", "--out", str(tmp_path)])
    assert scores["rotation error, %"] < 1
    assert scores["translation direction error, %"] < 1


@pytest.mark.slow
def test_refining_improves_on_sgbm():
    pytest.importorskip("cv2")
    scores, _ = photometric.motorcycle(slice(200, 280))
    assert scores["mean error, refined, px"] < scores["mean error, SGBM, px"]


def test_the_patch_term_is_the_ncc_under_the_planes_homography():
    rng = np.random.default_rng(0)
    image, other = rng.random((2, 24, 32), np.float32)
    nearness = rng.uniform(0.5, 1, (24, 32)).astype(np.float32)
    tilt = rng.uniform(-0.5, 0.5, (2, 24, 32)).astype(np.float32)
    motion = photometric.motions(POSE)[0]
    errors = patch_error(image, other, nearness, tilt, motion, CAMERAS)

    here, there = (np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]) for fx, fy, cx, cy in CAMERAS)
    for x, y in [(5, 7), (20, 15)]:
        normal = np.array([*tilt[:, y, x], -1])
        distance = normal @ np.linalg.solve(here, [x, y, 1]) / nearness[y, x]
        plane = motion[:, :3] + np.outer(motion[:, 3], normal) / distance
        rows, columns = np.mgrid[y - 2 : y + 3 : 2, x - 2 : x + 3 : 2].reshape(2, -1)
        u, v, w = there @ plane @ np.linalg.solve(here, [columns, rows, np.ones(9)])
        a, b = image[rows, columns], ndimage.map_coordinates(other, [v / w, u / w], order=1)
        assert 9 * min(a.var(), b.var()) > 100 * FLAT_PATCH
        score = 1 - np.sum(errors[:, y, x] ** 2) / 2
        assert score == pytest.approx(np.corrcoef(a, b)[0, 1], abs=0.01)


def test_no_depth_makes_a_term_or_its_gradient_read_out_of_bounds():
    images = np.random.default_rng(0).random((2, 3, 24, 32), np.float32)
    motion, tilt = photometric.motions(POSE)[0], np.zeros((2, 24, 32), np.float32)

    def cost(nearness, tilt):
        patches = patch_error(*images[:, 0], nearness, tilt, motion, CAMERAS)
        pixels = photometric_error(*images, nearness, motion, CAMERAS)
        return np.sum(patches * patches) + np.sum(pixels * pixels)

    nearness = np.ones((24, 32), np.float32)
    sound = phg.grad(cost)(nearness, tilt)
    nearness[0, :8] = tilt[0, 1, :8] = [np.nan, np.inf, -np.inf, 0, -1, 3e38, -3e38, -25]
    hostile = phg.grad(cost)(nearness, tilt)
    assert np.abs(sound[2:]).max() > 0
    np.testing.assert_array_equal(hostile[2:], sound[2:])
