"""The command line on pictures with transparent parts."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.cli import main

COLOUR = data.astronaut()[100:180:2, 180:276:2] / np.float32(255)
ALPHA = np.clip(13 - np.hypot(*(np.indices((40, 48)) - [[[19]], [[25]]])), 0, 2) / 2
LOSSES = {"l1", "local_ncc", "mse", "ssim", "total_variation"}
SETTINGS = {
    "bilateral_slice": "guide=grey.tif grid=grid.npy",
    "convolve": "kernel=[[0.5,1,0.5]]",
    "guided_filter": "guide=in.tif",
    "joint_bilateral_filter": "guide=in.tif",
    "joint_domain_transform": "guide=in.tif",
    "resize": "width=31",
    "ssim_map": "b=in.tif",
    "warp": "flow=flow.npy",
    "warp_homography": "matrix=[[1,0.1,2.5],[0,1,0],[0,0,1]]",
}
QUICK = {"bilateral_filter", "convolve", "dilate", "resize", "tone_curve", "unsharp_mask", "warp"}

GENERATORS = """
import halide as hl

x, y, c = hl.vars("x y c")

def make(name, value, type=hl.Float(32), **facts):
    def generate(self):
        self.output[x, y, c] = value(hl.BoundaryConditions.repeat_edge(self.image))

    ports = {"image": hl.InputBuffer(type, 3), "output": hl.OutputBuffer(type, 3)}
    made = __builtins__["type"](name, (), ports | facts | {"generate": generate})
    return hl.generator(name=name)(made)

a = make("negative", lambda f: 1 - f[x + 3, y, c] * hl.select(c == 0, 0.5, 1.0))
b = make("moved_bytes", lambda f: f[x + 3, y, c], hl.UInt(8))
d = make("squared", lambda f: f[x, y, c] ** 2)
e = make("moved_and_squared", lambda f: f[x + 3, y, c] ** 2)
g = make("contrast", lambda f: f[x, y, c] ** 2 / (0.5 + f[x + 1, y, c]), keeps_outlines=True)
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(GENERATORS)
    write("in.tif", COLOUR)


def write(path, colour, alpha=ALPHA, hidden=(0, 1, 0), **options):
    colour = np.where(alpha[..., None] > 0, colour, hidden[: colour.shape[2]])
    phg.imwrite(path, np.dstack([colour, alpha]).astype(np.float32), **options)


def run(line):
    assert main(line.split()) == 0


def applied(line):
    name, *settings = line.split()
    assert main(["apply", name, "in.tif", "out.tif", *settings]) == 0
    out = phg.imread("out.tif")
    return out[..., :-1], out[..., -1]


def premultiplied(function):
    alpha = function(ALPHA[..., None])
    return function(COLOUR * ALPHA[..., None]) / np.maximum(alpha, 1e-9), alpha[..., 0]


def blur(sigma):
    return lambda x: ndimage.gaussian_filter(x, sigma, mode="nearest", axes=(0, 1), radius=8)


def shift(x):
    return ndimage.shift(x, (0, -3, 0), order=0, mode="nearest")


def assert_looks_like(found, expected, atol=1e-4):
    np.testing.assert_allclose(found[1], np.clip(expected[1], 0, 1), atol=atol)
    is_seen = expected[1] > 0.01
    np.testing.assert_allclose(found[0][is_seen], expected[0][is_seen], atol=atol)


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in sorted(set(filters.__all__) - LOSSES)
    ],
)
def test_no_filter_shows_the_colour_under_transparent_pixels(name):
    phg.imwrite("grey.tif", COLOUR[..., 0])
    np.save("grid.npy", np.random.default_rng(0).random((12, 2, 2, 2)))
    np.save("flow.npy", np.full((*ALPHA.shape, 2), 1.5))
    results = []
    for hidden in ((0, 1, 0), (1, 0, 1)):
        write("in.tif", COLOUR[..., : 1 if name == "demosaic" else 3], hidden=hidden)
        results.append(applied(f"{name} {SETTINGS.get(name, '')}"))
    assert results[0][1].max() > 0.99 and results[0][1].min() < 0.1
    assert_looks_like(*results, atol=1e-6)


@pytest.mark.parametrize(
    ("line", "function"),
    [
        ("gaussian_blur sigma=2", blur(2)),
        ("unsharp_mask sigma=2 amount=0.5", lambda x: 1.5 * x - 0.5 * blur(2)(x)),
        ("dilate radius=2", lambda x: ndimage.maximum_filter(x, (5, 5, 1))),
        ("warp_homography matrix=[[1,0,3],[0,1,0],[0,0,1]]", shift),
    ],
)
def test_a_filter_that_mixes_or_moves_pixels_is_premultiplied(line, function):
    assert_looks_like(applied(line), premultiplied(function))


def test_a_kernels_gain_brightens_the_colour_and_not_alpha():
    colour, alpha = premultiplied(lambda x: ndimage.uniform_filter1d(x, 3, axis=1))
    assert_looks_like(applied("convolve kernel=[[0.5,0.5,0.5]]"), (1.5 * colour, alpha))
    assert np.array_equal(applied("convolve kernel=[[1,0,-1]]")[1], np.float32(ALPHA))


def test_what_a_warp_reads_outside_an_opaque_picture_is_transparent():
    write("in.tif", COLOUR, np.ones_like(ALPHA))
    colour, alpha = applied("warp_homography matrix=[[1,0,2.5],[0,1,0],[0,0,1]] mode=constant")
    assert alpha[7, -4:].tolist() == [1, 0.5, 0, 0]
    np.testing.assert_allclose(colour[:, -3], COLOUR[:, -1], atol=1e-6)


def test_a_pointwise_filter_leaves_alpha_and_the_colour_under_it():
    colour, alpha = applied("white_balance gains=[0.5,1,2]")
    np.testing.assert_array_equal(np.dstack([colour, alpha]), phg.imread("in.tif") * [0.5, 1, 2, 1])


def test_a_users_generator_is_followed_or_refused(capfd):
    moved, alpha = premultiplied(shift)
    assert_looks_like(applied("mine.py:negative"), (1 - moved * [0.5, 1, 1], alpha))
    assert_looks_like(applied("mine.py:moved_bytes"), (moved, alpha), atol=0.1)
    assert_looks_like(applied("mine.py:squared"), (COLOUR**2, ALPHA))
    assert np.array_equal(applied("mine.py:contrast")[1], np.float32(ALPHA))
    assert main(["apply", "mine.py:moved_and_squared", "in.tif", "new.tif"]) == 1
    assert "keeps_outlines" in capfd.readouterr().err and not Path("new.tif").exists()
    write("in.tif", COLOUR, np.ones_like(ALPHA))
    assert_looks_like(applied("mine.py:moved_and_squared"), (shift(COLOUR) ** 2, 1 + 0 * ALPHA))


def test_grad_is_the_derivative_of_what_apply_gives():
    run("grad gaussian_blur in.tif out.npy --wrt sigma sigma=2 radius=8")
    (up, alpha), (down, _) = (premultiplied(blur(2 + step)) for step in (1e-4, -1e-4))
    slope = (up - down) / 2e-4
    np.testing.assert_allclose(np.load("out.npy")[alpha > 0.01], slope[alpha > 0.01], atol=1e-4)
    run("grad gaussian_blur in.tif out.tif --wrt image sigma=2 --scale 2")
    picture = phg.imread("out.tif")
    assert_looks_like((picture[..., :3], picture[..., 3]), (0.75 + 0 * COLOUR, alpha), atol=2e-4)


def fitted(line):
    name, *settings = line.split()
    assert main(["fit", name, "in.tif", "target.png", "--out", "fit", *settings]) == 0
    return json.loads(Path("fit/params.json").read_text())["params"]


def test_fit_recovers_a_blur_whether_or_not_the_targets_alpha_was_blurred():
    write("target.png", *premultiplied(blur(1.7)), hidden=(1, 0, 1))
    assert fitted("gaussian_blur")["sigma"] == pytest.approx(1.7, abs=0.01)
    write("target.png", blur(1.7)(phg.imread("in.tif")[..., :3]), hidden=(1, 0, 1))
    assert fitted("gaussian_blur")["sigma"] == pytest.approx(1.7, abs=0.01)


@pytest.mark.parametrize(
    ("name", "truth"),
    [
        ("white_balance", {"gains": [1.6, 0.5, 1]}),
        ("unsharp_mask", {"sigma": 1.5, "amount": 0.6}),
        pytest.param("bilateral_filter", {"sigma_s": 1.7, "sigma_r": 0.2}, marks=pytest.mark.slow),
    ],
)
def test_fit_recovers_what_apply_did(name, truth):
    write("in.tif", COLOUR, np.round(ALPHA), dtype=np.uint8)
    settings = [f"{key}={value}" for key, value in truth.items()]
    assert main(["apply", name, "in.tif", "target.png", *settings]) == 0
    for key, value in fitted(name).items():
        assert value == pytest.approx(truth[key], abs=0.03)


@pytest.mark.slow
def test_fit_finds_the_motion_of_a_plain_shape_from_its_alpha():
    white = np.ones_like(COLOUR)
    write("in.tif", white)
    write("target.png", white, ndimage.shift(ALPHA, (0, -1.25), order=1))
    matrix = np.array(fitted("warp_homography --method lm")["matrix"])
    u, v, w = matrix @ [25, 19, 1]
    assert (u / w, v / w) == pytest.approx((26.25, 19), abs=0.05)
