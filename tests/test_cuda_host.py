"""The host's side of a CUDA call, on a mock driver: launches, streams, memory and failures."""

import subprocess
from pathlib import Path

import pytest
from processes import run

from pyhalgrad.codegen.toolchain import c_compiler

SETUP = """
import ctypes, os, sys, halide as hl, pytest
sys.path.insert(0, "tests")
from test_gpu import REFERENCE, cropped
from pyhalgrad.frameworks.addresses import CudaCall
from pyhalgrad.frameworks.program import program_of
from pyhalgrad.api.explaining import trace_graph

driver = ctypes.CDLL(os.environ["MOCK_DRIVER"])
state = lambda name: ctypes.c_int.in_dll(driver, name)
STREAM = 0x1230

def call(f, *args):
    '''The output and its gradients, with host memory standing for the device's.'''
    graph = trace_graph(lambda *x: phg.vjp(f, *x)[1](f(*x)), args, {})
    on_device = CudaCall(program_of(graph), 0, STREAM, np.zeros, lambda x: x.ctypes.data)
    on_device.run([leaf.data for leaf in graph.leaves])
    assert state("blocks").value == state("depth").value == 0
    assert ctypes.c_void_p.in_dll(driver, "last_stream").value == STREAM
"""


@pytest.fixture(scope="module")
def on_mock(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).parent / "data" / "mock_cuda.c"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([*c_compiler(), *flags, source, "-o", library], check=True)
    return lambda code: run(SETUP + code, MOCK_DRIVER=library)


QUICK = ("bilateral_slice", "warp")
OTHERS = ("gaussian_blur", "bilateral_grid", "local_laplacian", "ssim_map", "bilateral_filter")


@pytest.mark.parametrize("names", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)])
def test_every_launch_is_valid_and_on_the_stream_and_frees_its_memory(on_mock, names):
    launches = on_mock(f"""
for name in {names}:
    for height, width in (1, 1), (3, 5), (19, 37):
        call(getattr(phg.filters, name), *cropped(REFERENCE[name], height, width))
print(state("launches").value)
""")
    assert int(launches) >= 6 * len(names)


def test_a_scatter_over_an_empty_domain_is_no_failure(on_mock):
    launches = on_mock("""
a, x, bins = hl.ImageParam(hl.Float(32), 2, "a"), hl.Var("x"), hl.Func("bins")
r = hl.RDom([(1, a.width() - 1), (0, a.height())])
bins[x] = 0.0
bins[hl.clamp(hl.i32(a[r.x, r.y]), 0, 9)] += a[r.x, r.y]
for width in 2, 1:
    state("launches").value = 0
    call(phg.operator(bins, inputs=[a], shape=(10,)), np.ones((5, width), np.float32))
    print(state("launches").value)
""")
    with_elements, without = map(int, launches.split())
    assert with_elements > without > 0


def test_the_drivers_failures_are_exceptions_that_the_process_survives(on_mock):
    outcome = on_mock("""
for failure, code, error in (
    ("module_error", 2, MemoryError),
    ("launch_error", 2, MemoryError),
    ("launch_error", 701, RuntimeError),
    ("allocation_error", 2, MemoryError),
):
    state(failure).value = code
    with pytest.raises(error, match="CUDA|GPU"):
        call(phg.filters.warp, *REFERENCE["warp"])
    state(failure).value = 0
    call(phg.filters.warp, *REFERENCE["warp"])
print("survived")
""")
    assert outcome == "survived"
