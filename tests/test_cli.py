import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms
from scipy import ndimage
from skimage import data

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.cli import main
from pyhalgrad.files.images import read_stored

PARAMS_V1 = Path(__file__).parent / "data" / "params_v1.json"
PHOTO = data.astronaut()[60:156, 160:288]
UNIT = PHOTO / np.float32(255)

GENERATORS = '''
import halide as hl

x, y, c = hl.vars("x y c")

@hl.generator(name="tint")
class Tint:
    """Scale the red channel."""

    image = hl.InputBuffer(hl.Float(32), 3)
    gain = hl.InputScalar(hl.Float(32))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self):
        self.output[x, y, c] = self.image[x, y, c] * hl.select(c == 0, self.gain, 1.0)

@hl.generator(name="shift")
class Shift:
    by = hl.GeneratorParam(1)
    image = hl.InputBuffer(hl.Float(32), 3)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self):
        self.output[x, y, c] = self.image[(x + self.by) % self.image.width(), y, c]

@hl.generator(name="tiled")
class Tiled:
    image = hl.InputBuffer(hl.Float(32), 3)
    gains = hl.InputBuffer(hl.Float(32), 3)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self):
        self.output[x, y, c] = self.image[x, y, c] * self.gains[x % 2, y % 2, c]

@hl.generator(name="dim")
class Dim:
    image = hl.InputBuffer(hl.UInt(16), 2)
    gain = hl.InputScalar(hl.Float(32))
    output = hl.OutputBuffer(hl.UInt(16), 2)

    def generate(self):
        self.output[x, y] = hl.u16(self.image[x, y] * self.gain)
'''


def blurred(image, sigma, **options):
    return ndimage.gaussian_filter(image, sigma, mode="nearest", axes=(0, 1), **options)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    phg.imwrite("in.png", PHOTO)
    Path("my filters.py").write_text(GENERATORS)


@pytest.fixture
def run(capfd):
    """Runs a command that must succeed quietly, and gives what it printed."""

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        printed = capfd.readouterr()
        assert (status, printed.err) == (0, "")
        return printed.out

    return run


@pytest.fixture
def refuse(capfd):
    """Runs a command that must fail in one line and leave no file, and gives that line."""

    def refuse(line, *more):
        before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
        try:
            status = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        assert status
        assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
        (message,) = capfd.readouterr().err.splitlines()
        return message

    return refuse


def test_the_module_runs_and_names_the_cmake_folder():
    command = [sys.executable, "-m", "pyhalgrad", "--cmake-dir"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert Path(printed.strip()).parts[-2:] == ("pyhalgrad", "cmake")


def test_the_documented_session_recovers_its_settings(run):
    page = (Path(__file__).parents[1] / "docs" / "command-line.md").read_text()
    phg.imwrite("photo.png", PHOTO)
    for line in page.split("```sh\n")[1].split("```")[0].splitlines():
        run(line.removeprefix("pyhalgrad"))
    np.testing.assert_allclose(phg.imread("again.png"), phg.imread("retouched.png"), atol=0.004)


def test_list_names_every_filter_and_describes_one(run):
    assert {line.split()[0] for line in run("list").splitlines()[::2]} == set(filters.__all__)
    assert "sigma" in run("list gaussian_blur")
    assert "my filters.py:tint gain=NUMBER\n    Scale the red" in run("list", "my filters.py")


@pytest.mark.parametrize(
    ("name", "dtype", "channels"),
    [("é a.PNG", "u1", 4), ("a.png", "u2", 4), ("a.png", "u2", 2), ("a.tif", "f4", 3)],
)
def test_apply_keeps_bit_depth_and_alpha(run, name, dtype, channels):
    phg.imwrite(name, np.random.default_rng(0).random((9, 12, channels)), dtype=dtype)
    run("apply gaussian_blur", name, f"out {name}", "sigma=1.5")
    before, after = read_stored(name).pixels, read_stored(f"out {name}").pixels
    assert (after.dtype, after.shape) == (before.dtype, before.shape)
    colours = 3 if channels >= 3 else 1
    alpha = before[..., -1:] * 1.0 if channels % 2 == 0 else np.ones((9, 12, 1))
    expected = blurred(before[..., :colours] * alpha, 1.5) / blurred(alpha, 1.5)
    expected = np.dstack([expected, blurred(alpha, 1.5)])[..., :channels]
    np.testing.assert_allclose(after, expected, atol=1e-6 if dtype == "f4" else 0.53)


def test_apply_keeps_the_colour_profile_and_turns_the_photo_upright(run):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PHOTO).save("in.jpg", exif=exif, icc_profile=profile)
    run("apply gaussian_blur in.jpg out.jpg")
    with Image.open("out.jpg") as out:
        assert (out.size, out.info["icc_profile"]) == (PHOTO.shape[:2], profile)
        assert 0x0112 not in out.getexif()


def test_arrays_come_inline_or_from_files_and_numbers_are_printed(run):
    np.save("gains.npy", [0.5, 1, 2])
    for value in ("gains.npy", "[0.5,1,2]"):
        run(f"apply white_balance in.png out.npy gains={value}")
        np.testing.assert_allclose(np.load("out.npy"), UNIT * [0.5, 1, 2], rtol=1e-6)
    phg.imwrite("flipped.png", PHOTO[::-1])
    printed = run("apply mse in.png - b=flipped.png")
    assert float(printed) == pytest.approx(np.mean((UNIT - UNIT[::-1]) ** 2), rel=1e-5)


def test_apply_on_a_folder_goes_on_past_a_bad_file(capfd):
    os.mkdir("photos")
    for name in ("a.png", "c.TIF"):
        phg.imwrite(f"photos/{name}", PHOTO)
    Path("photos/b.png").write_bytes(Path("in.png").read_bytes()[:999])
    assert main(["apply", "gaussian_blur", "photos", "new/soft", "sigma=2"]) == 1
    (message,) = capfd.readouterr().err.splitlines()
    assert "b.png" in message
    assert sorted(os.listdir("new/soft")) == ["a.png", "c.TIF"]
    np.testing.assert_allclose(phg.imread("new/soft/c.TIF"), blurred(UNIT, 2), atol=0.002)


@pytest.mark.parametrize(
    "line", ["apply vignette photos out", "fit vignette photos photos --out out"]
)
def test_everything_in_a_folder_that_is_skipped_is_named(capfd, line):
    os.makedirs("photos/older")
    os.mkfifo("photos/pipe.png")
    phg.imwrite("photos/a.png", PHOTO)
    for name in ("b.gif", "c.heic", "README", ".d.png"):
        Path("photos", name).write_text("")
    assert main(line.split()) == 0
    named = {text.split()[3] for text in capfd.readouterr().err.splitlines()}
    assert named == {f"photos/{name}:" for name in os.listdir("photos") if name != "a.png"}


def test_sigterm_ends_a_fit_with_its_best_result(monkeypatch, capfd):
    def fit_until_terminated(*args, **options):
        def terminate(step, params, loss):
            if step == 1:
                signal.raise_signal(signal.SIGTERM)

        return phg.fit(*args, **options, callback=terminate)

    monkeypatch.setattr("pyhalgrad.fitting.fit", fit_until_terminated)
    phg.imwrite("target.png", blurred(UNIT, 1.7))
    assert main(["fit", "gaussian_blur", "in.png", "target.png", "--out", "fit"]) == 143
    assert sorted(os.listdir("fit")) == ["figure.png", "params.json", "result.png"]
    assert "interrupted at step 1" in capfd.readouterr().out
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_no_input_is_overwritten_under_any_name(refuse):
    os.symlink("in.png", "link.png")
    os.link("in.png", "result.png")
    phg.imwrite("guide.png", PHOTO)
    for line in (
        "apply gaussian_blur in.png ./in.png",
        "apply gaussian_blur in.png link.png",
        "apply gaussian_blur . .",
        "apply guided_filter in.png guide.png guide=guide.png",
        "grad gaussian_blur in.png result.png --wrt sigma",
        "fit gaussian_blur guide.png in.png --out .",
    ):
        assert "would overwrite the input" in refuse(line)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_grad_shows_the_photographs_detail(run, dtype):
    phg.imwrite("in.png", PHOTO, dtype=dtype)
    run("grad local_laplacian in.png out.png --wrt alpha")
    picture = phg.imread("out.png")
    slope = filters.local_laplacian(UNIT, 1.0, 1.0) - filters.local_laplacian(UNIT, 0.0, 1.0)
    assert np.corrcoef(picture.ravel(), slope.ravel())[0, 1] > 0.98
    assert picture.std() > 0.1
    assert np.abs(picture - 0.5)[np.abs(slope) < 1e-4].max() < 0.01


def test_grad_gives_raw_values_or_a_chosen_scale(run):
    run("grad gaussian_blur in.png out.npy --wrt sigma sigma=2 radius=8")
    up, down = (blurred(PHOTO / 255, 2 + step, radius=8) for step in (1e-4, -1e-4))
    slope = (up - down) / 2e-4
    np.testing.assert_allclose(np.load("out.npy"), slope, atol=1e-5)
    run("grad gaussian_blur in.png out.png sigma=2 --wrt sigma radius=8 --scale 0.25")
    np.testing.assert_allclose(phg.imread("out.png"), 0.5 + 2 * slope, atol=0.0021)


def test_grad_of_one_element_and_of_a_loss(run):
    run("grad white_balance in.png out.npy --wrt gains[1]")
    np.testing.assert_allclose(np.load("out.npy"), UNIT * [0, 1, 0])
    phg.imwrite("flipped.png", PHOTO[::-1])
    run("grad mse in.png out.npy --wrt a b=flipped.png")
    np.testing.assert_allclose(np.load("out.npy") * UNIT.size, 2 * (UNIT - UNIT[::-1]), atol=1e-6)


def test_grad_is_not_flattened_by_a_hot_pixel(run):
    phg.imwrite("hot.tif", np.where(np.arange(UNIT.size).reshape(UNIT.shape) == 0, 1e4, UNIT))
    run("grad", "my filters.py:tint", "hot.tif", "out.png", "gain=1", "--wrt", "gain")
    assert phg.imread("out.png")[..., 0].std() > 0.05


def test_fit_writes_its_three_files_and_apply_repeats_it(run):
    phg.imwrite("target.png", blurred(UNIT, 1.7), dtype="u2")
    assert "sigma = 1." in run("fit gaussian_blur in.png target.png --out fit sigma=1 radius=7")
    saved = json.loads(Path("fit/params.json").read_text())
    assert saved["params"] == {"sigma": pytest.approx(1.7, abs=1e-3)}
    assert saved["fixed"] == {"radius": 7}
    fixture = json.loads(PARAMS_V1.read_text())
    assert (saved["version"], saved.keys()) == (fixture["version"], fixture.keys())
    assert phg.imread("fit/figure.png").std() > 0.1
    run("apply gaussian_blur in.png again.png --params fit/params.json")
    np.testing.assert_array_equal(phg.imread("again.png"), phg.imread("fit/result.png"))


def test_fit_holds_what_is_fixed(run):
    phg.imwrite("target.tif", UNIT + 0.5 * (UNIT - blurred(UNIT, 2)))
    run("fit unsharp_mask in.png target.tif --out fit --fix sigma sigma=2")
    saved = json.loads(Path("fit/params.json").read_text())
    assert saved["params"] == {"amount": pytest.approx(0.5, abs=1e-3)}
    assert saved["fixed"] == {"sigma": 2}


def test_fit_is_not_misled_by_a_target_that_was_clipped(run):
    run("apply local_laplacian in.png target.png alpha=2 beta=1.2")
    assert np.isin(phg.imread("target.png"), (0, 1)).mean() > 0.02
    run("fit local_laplacian in.png target.png --out fit")
    saved = json.loads(Path("fit/params.json").read_text())
    assert saved["params"] == pytest.approx({"alpha": 2, "beta": 1.2}, abs=1e-2)


def test_fit_finds_an_array_from_two_folders(run):
    for folder, gains in (("before", 1), ("after", [1.4, 0.5, 0.7])):
        os.mkdir(folder)
        for name, image in (("a", UNIT), ("b", UNIT[:40, :31])):
            phg.imwrite(f"{folder}/{name}.png", image * gains, dtype="u2")
    run("fit white_balance before after --out fit")
    run("apply white_balance in.png out.npy --params fit")
    np.testing.assert_allclose(np.load("out.npy"), UNIT * [1.4, 0.5, 0.7], atol=2e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_stays_readable_as_editors_save_it(run, encoding):
    Path("p.json").write_text(PARAMS_V1.read_text(), encoding, newline="\r\n")
    run("apply gaussian_blur in.png out.npy --params p.json")
    np.testing.assert_allclose(np.load("out.npy"), blurred(UNIT, 1.75, radius=3), atol=1e-6)
    run("apply gaussian_blur in.png out.npy --params p.json sigma=3")
    np.testing.assert_allclose(np.load("out.npy"), blurred(UNIT, 3, radius=3), atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version is 2"),
        ('"version": 1,', "", "no 'version'"),
        ('"gaussian_blur"', '"vignette"', "of vignette, not of gaussian_blur"),
        ('"fixed"', '"fixd"', "did you mean 'fixed'"),
        ('"sigma"', '"sgima"', "no parameter 'sgima'"),
        ('"radius"', '"sigma"', "'sigma' is given twice"),
        ("1.75", '1.75, "sigma": 2', "'sigma' is given twice"),
        ("1.75", "1,75", "not valid JSON"),
        ("1.75", "NaN", "'sigma' must be a finite number"),
        ("1.75", "9" * 400, "'sigma' must be a finite number"),
        ("1.75", '"1.75"', "'sigma' must be a finite number"),
        ('"radius": 3', '"radius": 3.5', "'radius' must be a whole number"),
    ],
)
def test_a_damaged_params_file_is_refused(refuse, old, new, message):
    Path("p.json").write_text(PARAMS_V1.read_text().replace(old, new))
    line = refuse("apply gaussian_blur in.png out.png --params p.json")
    assert message in line
    assert "p.json" in line


def test_a_users_generator_sees_channels_last_files_as_x_y_c(run):
    run("apply", "my filters.py:tint", "in.png", "target.tif", "gain=0.5")
    np.testing.assert_allclose(phg.imread("target.tif"), UNIT * [0.5, 1, 1], atol=0.002)
    run("fit", "my filters.py:Tint", "in.png", "target.tif", "gain=1", "--out", "fit")
    saved = json.loads(Path("fit/params.json").read_text())
    assert (saved["filter"], saved["params"]) == ("tint", {"gain": pytest.approx(0.5, abs=1e-3)})


def test_a_further_input_is_an_image_only_if_it_has_the_size_of_one(run):
    rng = np.random.default_rng(0)
    table, picture = rng.random((3, 2, 2)), rng.random(UNIT.shape)
    for gains, tile in ((table, table.transpose(1, 2, 0)), (picture, picture[:2, :2])):
        np.save("gains.npy", gains)
        run("apply", "my filters.py:tiled", "in.png", "out.npy", "gains=gains.npy")
        np.testing.assert_allclose(np.load("out.npy"), UNIT * np.tile(tile, (48, 64, 1)), 1e-6)


def test_a_generator_param_is_set_like_any_other(run):
    run("apply", "my filters.py:shift", "in.png", "out.png", "by=7")
    np.testing.assert_array_equal(Image.open("out.png"), np.roll(PHOTO, -7, axis=1))


def test_a_grey_uint16_generator_filters_each_channel_and_relaxes(run, refuse):
    dim = ("my filters.py:dim", "in.png")
    run("apply", *dim, "target.png", "gain=0.6")
    np.testing.assert_allclose(phg.imread("target.png"), UNIT * 0.6, atol=0.002)
    assert "--relax" in refuse("grad", *dim, "out.npy", "gain=0.6", "--wrt", "gain")
    run("grad", *dim, "out.npy", "gain=0.6", "--wrt", "gain", "--relax")
    np.testing.assert_allclose(np.load("out.npy"), UNIT, atol=1e-5)
    run("fit", *dim, "target.png", "gain=0.9", "--relax", "--out", "fit")
    run("apply", *dim, "out.npy", "--params", "fit")
    np.testing.assert_allclose(np.load("out.npy"), UNIT * 0.6, atol=1e-3)


def test_check_reports_each_input_and_fails_on_a_wrong_rule(run, refuse):
    report = run("check", "my filters.py:tint")
    assert "image" in report
    assert "gain" in report
    rule = "import pyhalgrad as phg\nwrong = lambda v: 1.01 * v - phg.stop_gradient(0.01 * v)\n"
    Path("wrong.py").write_text(rule + GENERATORS.replace("self.gain,", "wrong(self.gain),"))
    assert "gain" in refuse("check wrong.py:tint")


@pytest.mark.slow
@pytest.mark.parametrize("name", filters.__all__)
def test_check_passes_for_every_filter_with_no_settings(run, name):
    assert next(iter(getattr(filters, name).parameters)) in run("check", name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "a command is required"),
        ("apply gaussian_blur in.png", "OUT"),
        ("apply gaussian_blur in.png out.png --sigma 2", "--sigma"),
        ("apply gausian_blur in.png out.png", "did you mean 'gaussian_blur'"),
        ("apply gaussian_blur in.png out.png sgima=2", "no parameter 'sgima'"),
        ("apply gaussian_blur in.png out.png sigma", "expected name=value"),
        ("apply gaussian_blur in.png out.png sigma=1,5", "'sigma' must be a finite number"),
        ("apply gaussian_blur in.png out.png sigma=nan", "'sigma' must be a finite number"),
        ("apply gaussian_blur in.png out.png sigma=-1", "sigma"),
        ("apply gaussian_blur in.png out.png sigma=1 sigma=2", "twice"),
        ("apply gaussian_blur in.png out.png image=in.png", "'image' is IN"),
        ("apply gaussian_blur none.png out.png", "none.png: No such file"),
        ("apply gaussian_blur in.png out.gif", "suffix"),
        ("apply gaussian_blur in.png none/out.png", "no folder none"),
        ("apply gaussian_blur . in.png", "OUT must be a folder"),
        ("apply convolve in.png out.png kernel=[[1,2],[3]]", "rectangular"),
        ("apply convolve in.png out.png mode=bounce", "mode"),
        ("apply warp in.png out.png", "add flow=FILE"),
        ("apply mse in.png out.png b=in.png", "is a number"),
        ("apply mse in.png - b=small.png", "'b'"),
        ("apply none.py:tint in.png out.png", "none.py: No such file"),
        ("apply broken.py:tint in.png out.png", "broken.py, line 2: NameError"),
        ("grad gaussian_blur in.png out.png --wrt radius", "fixed setting"),
        ("grad white_balance in.png out.png --wrt gains[3]", "no element"),
        ("fit gaussian_blur in.png small.png --out fit", "small.png is 8x5 with 3 channels"),
        ("fit gaussian_blur in.png in.png --out fit --fix sigma", "no parameter left"),
        ("fit gaussian_blur in.png in.png --out fit --method newton", "method"),
    ],
)
def test_bad_input_gets_one_line_that_names_it(refuse, line, message):
    phg.imwrite("small.png", PHOTO[:5, :8])
    Path("broken.py").write_text("import halide\noops\n")
    assert message in refuse(line)
