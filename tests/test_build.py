"""The package's own build, and users' modules, against SciPy and derivatives taken by hand."""

import ctypes
import shutil
import sys

import numpy as np
import pytest
from builds import CMAKE, ROOT, Library, build, configure, python, run

pytestmark = pytest.mark.skipif(not CMAKE, reason="needs cmake")

OK, BAD_ARGUMENT = (0, ""), -1
NO_COMPILER = {"CC": "no-such-compiler"}
EXAMPLE = ROOT / "apps" / "cmake_module"

GENERATORS = '''
import halide as hl
import numpy as np
from settings import WEIGHTS

x, y = hl.vars("x y")


@hl.generator(name="shrink")
class Shrink:
    """Ends a C comment: */ #error"""

    factor = hl.GeneratorParam(3)
    signal = hl.InputBuffer(hl.Float(32), 1)
    default = hl.InputScalar(hl.Int(32))
    output = hl.OutputBuffer(hl.Float(32), 1)
    total = hl.OutputBuffer(hl.Float(32), 0)

    def generate(self):
        weights, r = hl.Buffer(np.float32(WEIGHTS)), hl.RDom([(0, self.factor)])
        self.output[x] = hl.sum(weights[r.x] * self.signal[self.factor * x + r.x]) * self.default
        s = hl.RDom([(0, self.signal.width())])
        self.total[()] = hl.sum(self.signal[s.x] ** 2)


@hl.generator(name="gain")
class Gain:
    image = hl.InputBuffer(hl.UInt(16), 2)
    amount = hl.InputScalar(hl.Float(32))
    output = hl.OutputBuffer(hl.UInt(16), 2)

    def generate(self):
        self.output[x, y] = hl.u16(self.image[x, y] * self.amount)


@hl.generator(name="weigh")
class Weigh:
    bank = hl.InputBuffer(hl.Float(32), 3)
    photo = hl.InputBuffer(hl.Float(32), 3)
    seed = hl.InputScalar(hl.UInt(64))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self):
        c = hl.Var("c")
        self.output[x, y, c] = self.photo[x, y, c] * self.bank[1, 2, c] + hl.f32(self.seed % 256)
'''


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A plain CMake build, with one filter prebuilt."""
    folder = tmp_path_factory.mktemp("package") / "built é"
    configure(ROOT, folder, "-DPYHALGRAD_PREBUILD=gaussian_blur")
    build(folder, PYHALGRAD_CACHE_DIR="", XDG_CACHE_HOME=folder.parent / "users_cache")
    return folder


def located(package):
    return f"-Dpyhalgrad_DIR={package / 'pyhalgrad' / 'cmake'}"


def write_project(folder, arguments, generators=GENERATORS):
    folder.mkdir(exist_ok=True)
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(test NONE)\n"
        f"find_package(pyhalgrad REQUIRED)\npyhalgrad_add_module({arguments})\n"
    )
    (folder / "filters.py").write_text(generators)
    (folder / "settings.py").write_text("WEIGHTS = [0.25, 2.0, 4.0]")


@pytest.fixture(scope="module")
def example(package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    shutil.copytree(EXAMPLE, folder / "source")
    configure(folder / "source", folder, located(package))
    build(folder)
    shutil.rmtree(folder / "source")
    return folder


@pytest.fixture(scope="module")
def awkward(package, tmp_path_factory):
    source = tmp_path_factory.mktemp("awkward") / "my project's é"
    write_project(source, "awkward GENERATORS filters.py PARAMS factor=2 IMAGES photo RELAX")
    configure(source, source / "build", located(package))
    build(source / "build")
    return source / "build"


@pytest.fixture(scope="module")
def vignettes(example):
    return Library(example, "my_filters")


USUAL_CALLS = """
from scipy import ndimage
blur = phg.filters.gaussian_blur
for shape in [(1, 1, 3), (37, 50, 3), (70, 41)]:
    pixels = np.uint8(np.random.default_rng(0).random(shape) * 255)
    real = pixels / np.float32(255)
    target = ndimage.gaussian_filter(real, 1.7, mode="nearest", axes=(0, 1))
    for image in (pixels, real):
        assert np.allclose(blur(image, 1.7), target, atol=1e-5)
        d_image, d_sigma = phg.vjp(blur, image, 1.7)[1](np.ones_like(target))
        assert np.isclose(d_image.mean(), 1)
        alone = phg.vjp(lambda sigma: blur(image, sigma), 1.7)[1](np.ones_like(target))
        assert np.isclose(alone[0], d_sigma, atol=1e-3)
        if shape[0] > 1:
            assert abs(phg.fit(blur, image, target, {"sigma": 1.0}).params["sigma"] - 1.7) < 1e-2
"""


def test_the_usual_calls_need_no_toolchain(package, tmp_path):
    python([package], USUAL_CALLS, tmp_path, **NO_COMPILER)
    assert not list(tmp_path.glob("phg_*"))


def test_the_commands_need_no_toolchain(package, tmp_path):
    code = """
        from pyhalgrad.cli import main
        phg.imwrite("in.png", np.random.default_rng(0).random((20, 30, 3)))
        assert not main("apply gaussian_blur in.png out.png sigma=2".split())
        assert not main("grad gaussian_blur in.png slope.png --wrt sigma".split())
        assert not main("fit gaussian_blur in.png out.png --out fitted".split())
    """
    python([package], code, tmp_path, **NO_COMPILER)


def test_another_variant_compiles_on_demand_or_asks_for_a_toolchain(package, tmp_path):
    code = "assert np.allclose(phg.filters.gaussian_blur(np.full((5, 6), 0.3), 1.0), 0.3)"
    assert "C toolchain" in python([package], code, tmp_path, fails=True, **NO_COMPILER)
    python([package], code, tmp_path)


def test_a_lesser_cpu_does_not_get_the_builders_kernels(package, tmp_path):
    code = """
        from numpy._core._multiarray_umath import __cpu_features__
        if not __cpu_features__["AVX2"]:
            sys.exit()
        __cpu_features__.update(AVX512_SKX=False, AVX2=False)
        assert np.allclose(phg.filters.gaussian_blur(np.full((5, 6), 0.3, "f4"), 1.0), 0.3)
        import glob
        assert glob.glob("phg_program_*")
    """
    python([package], code, tmp_path)


def test_the_build_leaves_the_users_cache_alone(package):
    assert not (package.parent / "users_cache").exists()


def test_a_module_works_without_its_source_or_a_toolchain(package, example, tmp_path):
    code = """
        import pickle
        from my_filters import vignette
        assert vignette.__doc__.startswith("Darken")
        v, u = (np.mgrid[:7, :9] + 0.5) / [[[7]], [[9]]] - 0.5
        for shape, axis in [((3, 7, 9), None), ((1, 7, 9), None), ((7, 9, 3), -1)]:
            image = np.random.default_rng(0).random(shape, np.float32)
            squares = (u * u + v * v)[..., None] if axis else u * u + v * v
            expected = image * np.exp(-0.8 * squares)
            assert np.allclose(vignette(image, strength=0.8, channel_axis=axis), expected)
            _, pullback = phg.vjp(lambda *a: vignette(*a, channel_axis=axis), image, 0.8)
            d_image, d_strength = pullback(image)
            assert np.allclose(d_image, expected)
            assert np.isclose(d_strength, -(image * expected * squares).sum())
        again = pickle.loads(pickle.dumps(vignette))
        assert np.allclose(again(image, 0.8, channel_axis=-1), expected)
    """
    python([package, example], code, tmp_path, **NO_COMPILER)


def test_the_c_program_fits_with_no_python(example):
    assert run(example / "fit_vignette", "0.7") == "strength 0.7000"
    assert "python" not in run("ldd", example / "fit_vignette").lower()


LAYOUTS = {
    "planar": lambda a: a.copy(),
    "interleaved": lambda a: np.moveaxis(np.moveaxis(a, 0, -1).copy(), -1, 0),
    "flipped and padded": lambda a: np.pad(a[:, ::-1], 2)[2:-2, -3:1:-1, 2:-2],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 211, 307), (1, 1, 1), (3, 1, 2), (7, 5, 33)])
def test_c_takes_any_size_and_strides(vignettes, shape, layout):
    rng = np.random.default_rng(0)
    image, cotangent, output, d_image = (layout(rng.random(shape, np.float32)) for _ in range(4))
    v, u = np.ix_(*((np.arange(n) + 0.5) / n - 0.5 for n in shape[1:]))
    shade, d_strength = np.exp(-0.8 * (u * u + v * v)), np.zeros((), np.float32)
    assert vignettes.vignette(image, 0.8, output) == OK
    assert vignettes.vignette_vjp(image, 0.8, cotangent, d_image, d_strength) == OK
    np.testing.assert_allclose(output, image * shade, rtol=1e-5)
    np.testing.assert_allclose(d_image, cotangent * shade, rtol=1e-5)
    assert d_strength == pytest.approx(-np.sum(cotangent * output * (u * u + v * v)), rel=1e-4)
    assert vignettes.vignette_vjp(image, 0.8, cotangent, cotangent, None) == OK
    np.testing.assert_array_equal(cotangent, d_image)


IMAGE = np.ones((3, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "'image' is NULL"),
        (np.float64(IMAGE), "'image' must be float32"),
        (IMAGE[0], "'image' must have 3 dimensions, not 2"),
        (IMAGE[:, :0], "dimension 1 of 'image' must start at 0 and not be empty"),
        (IMAGE[:, :3], "reads 'image' from 0 to 3 in its dimension 1, whose extent is 3"),
    ],
)
def test_c_refuses_a_bad_argument_by_name(vignettes, image, message):
    output = np.zeros_like(IMAGE)
    status, text = vignettes.vignette(image, 0.8, output)
    assert (status, message in text, output.any()) == (BAD_ARGUMENT, True, False), text


def test_c_refuses_a_gradient_of_another_shape(vignettes):
    status, text = vignettes.vignette_vjp(IMAGE, 0.8, IMAGE, IMAGE[:2].copy(), None)
    assert status == BAD_ARGUMENT
    assert text == "vignette_vjp: 'image_gradient' must have extent 3 in its dimension 2, not 2"


def test_c_handles_constants_integers_and_several_outputs(awkward):
    library, signal = Library(awkward, "awkward"), np.arange(11, dtype=np.float32)
    output, total, gradient = np.zeros(5, np.float32), np.zeros((), np.float32), signal.copy()
    assert library.shrink(signal, 3, output, total) == OK
    assert list(output) == list(3 * (0.25 * signal[:10:2] + 2 * signal[1::2]))
    assert total == signal @ signal
    assert library.shrink_vjp(signal, 3, np.ones_like(output), 0.5, gradient) == OK
    assert list(gradient) == list(signal + ([0.75, 6] * 5 + [0]))

    image, d_amount = np.uint16([[1, 20], [300, 4000]]), np.zeros((), np.float32)
    output = np.zeros((2, 2), np.float32)
    assert library.gain(image, 1.5, output) == OK
    np.testing.assert_allclose(output, image * 1.5)
    assert library.gain_vjp(image, 1.5, np.ones_like(output), None, d_amount) == OK
    assert d_amount == image.sum()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_c_keeps_a_parameter_arrays_axes_and_all_64_bits_of_a_seed(awkward, layout):
    library, rng = Library(awkward, "awkward"), np.random.default_rng(0)
    photo, output, d_photo = (layout(rng.random((3, 7, 9), np.float32)) for _ in range(3))
    bank, d_bank = rng.random((2, 8, 5, 6), np.float32)
    seed, weights = ctypes.c_uint64(2**63 + 77), bank[:3, 2, 1, None, None]
    assert library.weigh(bank, photo, seed, output) == OK
    np.testing.assert_allclose(output, photo * weights + 77, rtol=1e-6)
    assert library.weigh_vjp(bank, photo, seed, photo, d_bank, d_photo) == OK
    np.testing.assert_allclose(d_photo, photo * weights, rtol=1e-6)
    np.testing.assert_allclose(d_bank[:3, 2, 1], np.sum(photo**2, (1, 2)), rtol=1e-5)
    assert np.count_nonzero(d_bank) == 3


def test_a_module_knows_which_inputs_are_images(package, awkward, tmp_path):
    code = """
        from awkward import weigh
        bank, photo = (np.random.default_rng(0).random(s, "f4") for s in [(3, 3, 3), (7, 9, 3)])
        assert np.allclose(weigh(bank, photo, 0, channel_axis=-1), photo * bank[:, 2, 1])
    """
    python([package, awkward], code, tmp_path)


def test_a_modules_operator_takes_another_shape(package, awkward, tmp_path):
    code = """
        import awkward
        output, total = awkward.shrink.with_shape([(2,), ()])(np.float32([4, 1, 8, 1]), 1)
        assert (list(output), total) == ([3, 4], 82)
    """
    python([package, awkward], code, tmp_path)


@pytest.mark.parametrize("compiler", [("cc", "-xc", "-std=c99"), ("c++", "-xc++")])
def test_two_modules_link_into_one_program(example, awkward, tmp_path, compiler):
    (tmp_path / "main").write_text(
        '#include "awkward.h"\n#include "my_filters.h"\n'
        "int main(void) { return gain(0, 1, 0) + vignette(0, 1, 0) + 2; }\n"
    )
    folders = (f"-{flag}{folder}" for folder in (example, awkward) for flag in "IL")
    libraries = ("-lawkward", "-lmy_filters", "-lm", "-pthread", "-ldl")
    run(*compiler, "-Wall", "-Werror", "main", *folders, *libraries, cwd=tmp_path)
    assert run(tmp_path / "a.out") == ""


def test_a_module_is_rebuilt_when_a_file_that_it_imports_changes(awkward):
    assert "Differentiating" not in build(awkward)
    (awkward.parent / "settings.py").write_text("raise ValueError('the new settings were read')")
    assert "the new settings were read" in build(awkward, fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m GENERATOR filters.py", "unknown keyword GENERATOR"),
        ("m GENERATORS filters.py TARGETS host", "unknown keyword TARGETS"),
        ("m GENERATORS filters.py DEPENDS settings.py FAST", "unknown keyword FAST"),
        ("m", "GENERATORS must list"),
        ("m GENERATORS absent.py", "absent.py does not exist"),
        ("m GENERATORS filters.py LEVELS avx3", "not 'avx3'"),
        ("my-module GENERATORS filters.py", "must be an identifier"),
    ],
)
def test_a_mistake_in_cmake_is_a_configure_error(package, tmp_path_factory, arguments, message):
    source = tmp_path_factory.getbasetemp() / "mistakes"  # One folder, so CMake probes only once.
    write_project(source, arguments)
    assert message in configure(source, source / "build", located(package), fails=True)


@pytest.mark.parametrize(
    ("arguments", "generators", "message"),
    [
        ("PARAMS fatcor=2", GENERATORS, "no generator has 'fatcor'"),
        ("IMAGES foto", GENERATORS, "no generator has 'foto'"),
        ("SHAPES signal=5x5", GENERATORS, "'signal' of shrink has 1 axes"),
        ("", "", "has no @hl.generator class"),
    ],
    ids=["parameter", "image", "shape", "empty"],
)
def test_a_mistake_about_generators_fails_the_build(
    package, tmp_path_factory, arguments, generators, message
):
    source = tmp_path_factory.getbasetemp() / "mistakes"
    write_project(source, f"m GENERATORS filters.py {arguments}", generators)
    configure(source, source / "build", located(package))
    assert message in build(source / "build", fails=True)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_outside_the_checkout_fits_and_builds_modules(route, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    tools = tmp_path / "venv" / "bin"
    pip, requirement = (tools / "python", "-m", "pip"), f"git+{ROOT.as_uri()}"
    few = "--config-settings=cmake.define.PYHALGRAD_PREBUILD=gaussian_blur"
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", few, "--wheel-dir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("pyhalgrad-*.whl")
    run(*pip, "install", few, requirement)

    np.save(tmp_path / "in.npy", np.random.default_rng(0).random((20, 30, 3), np.float32))
    settings = {"cwd": tmp_path, "PYHALGRAD_CACHE_DIR": tmp_path / "cache", **NO_COMPILER}
    command = tools / "pyhalgrad"
    run(command, "apply", "gaussian_blur", "in.npy", "out.npy", "sigma=1.7", **settings)
    said = run(command, "fit", "gaussian_blur", "in.npy", "out.npy", "--out", "fit", **settings)
    assert float(said.partition("sigma = ")[2].split()[0]) == pytest.approx(1.7, abs=1e-2)

    found = f"-Dpyhalgrad_DIR={run(command, '--cmake-dir')}"
    run(CMAKE, "-S", EXAMPLE, "-B", tmp_path / "example", found)
    build(tmp_path / "example")
    assert run(tmp_path / "example" / "fit_vignette") == "strength 1.3000"
