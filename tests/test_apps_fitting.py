"""Small versions of apps/match_look.py and apps/deblur.py."""

import numpy as np
import pytest
from scipy import interpolate, ndimage
from skimage import data, metrics

import pyhalgrad as phg
from apps import deblur, match_look


@pytest.fixture(scope="module")
def matched(tmp_path_factory):
    out = tmp_path_factory.mktemp("look")
    return out, *match_look.demonstrate(out, steps=100, stride=4)


def test_the_look_carries_over_to_a_photo_that_was_not_fitted(matched):
    out, _, psnr = matched
    assert psnr > 35 and (out / "match_look.png").stat().st_size > 0


def test_the_cube_file_holds_the_colour_part(matched):
    out, result, _ = matched
    match_look.write_cube(out / "look.cube", result.params)
    header, *rows = (out / "look.cube").read_text().splitlines()
    assert header == "LUT_3D_SIZE 33"
    by_rgb = np.loadtxt(rows).reshape(33, 33, 33, 3).transpose(2, 1, 0, 3)
    photo = data.coffee()[::9, ::9] / np.float32(255)
    graded = interpolate.interpn([np.linspace(0, 1, 33)] * 3, by_rgb, photo)
    assert graded == pytest.approx(match_look.grade(photo, **result.params).clip(0, 1), abs=0.01)


def test_a_look_is_learnt_from_folders_and_keeps_a_photos_alpha(tmp_path):
    photo = data.chelsea()[::6, ::6] / np.float32(255)
    wanted, alpha = photo * np.float32([1, 0.9, 0.7]), photo[..., 0]
    for name, image in (
        ("a/1.png", photo),
        ("b/1.png", wanted),
        ("new.png", np.dstack([photo, alpha])),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        phg.imwrite(tmp_path / name, image)
    a, b, new = (str(tmp_path / name) for name in ("a", "b", "new.png"))
    match_look.main(["--pairs", a, b, new, "--steps", "40", "--out", str(tmp_path)])
    result = phg.imread(tmp_path / "new.png.look.png")
    assert result == pytest.approx(np.dstack([wanted, alpha]), abs=0.02)


def test_deblurring_beats_richardson_lucy_and_wiener(tmp_path):
    scores = deblur.demonstrate(tmp_path, size=9, weight=1.5e-3, steps=60, stride=4)
    assert scores["kernel error"] < 0.05
    assert scores["Total variation"] > max(scores["Richardson-Lucy"], scores["Wiener"]) + 1


def test_files_are_deblurred_with_the_pairs_kernel(tmp_path):
    chart, scene = (x[::4, ::4] / 255 for x in (data.coins(), data.camera()))
    images = [chart, *(ndimage.convolve(x, deblur.shake(9)) for x in (chart, scene))]
    paths = [str(tmp_path / f"{i}.png") for i in range(3)]
    for path, image in zip(paths, images, strict=True):
        phg.imwrite(path, image)
    deblur.main(["--pair", *paths, "--size", "9", "--steps", "40", "--out", str(tmp_path)])
    before, after = (
        metrics.peak_signal_noise_ratio(scene, x.astype(float))
        for x in (images[2], phg.imread(tmp_path / "2.png.deblurred.png"))
    )
    assert after > before + 5
