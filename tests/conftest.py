"""What every test shares: the GPU switch, the markers, and one kernel cache for the run."""

import fcntl
import functools
import gc
import importlib.util
import os
import pathlib
import shutil
import signal
import sys
import tempfile

import pytest

# JAX would otherwise take three quarters of the GPU in each worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("GOKERN_COMPILE_AHEAD", "0")  # each tiny model would bring dozens of kernels
# With a worker on every core, the threads of torch and BLAS would only spin while they wait for one another.
if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) >= len(os.sched_getaffinity(0)):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("GOMAXPROCS", str(len(os.sched_getaffinity(0))))  # gokern's do not spin, and need testing
# Some gradients run on torch's CPU kernels, whose rounding depends on the width of the vectors. One width serves all.
if "avx512f" in pathlib.Path("/proc/cpuinfo").read_text():
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # or torch would choose AMX, and then lack its AVX-512 half
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore the tests' Ctrl-C
importlib.import_module("ml_dtypes")  # teaches NumPy the name bfloat16
pytest.register_assert_rewrite("support")


def pytest_addoption(parser, pluginmanager):
    pluginmanager.import_plugin("support.families")
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail, instead of skipping, where a test lacks a GPU or a framework's GPU build",
    )
    parser.addoption("--draws", type=int, default=12, help="how many random calls to make of each operation")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu(*frameworks): needs a GPU, which torch, cupy or jax must see too if named")
    config.addinivalue_line("markers", "sanitize: the quick subset for compute-sanitizer")
    if not os.environ.get("GOKERN_CACHE_DIR"):
        # xdist starts its workers after this, so they inherit the folder.
        cache = os.environ["GOKERN_CACHE_DIR"] = tempfile.mkdtemp(prefix="gokern-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_sessionstart():
    if os.environ.get("GOKERN_TEST_SANITIZER"):
        importlib.import_module("support.sanitizer").allocate_singly()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks and the tests stay for the whole run, so the garbage collector need not visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
def _sees_gpu(name):
    if importlib.util.find_spec(name) is None:
        return False
    module = importlib.import_module(name)
    if name == "jax":
        return module.default_backend() == "gpu"
    return module.is_available() if name == "gokern" else module.cuda.is_available()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        for name in ("gokern", *marker.args):
            if _sees_gpu(name):
                continue
            if item.config.getoption("--require-gpu"):
                pytest.fail(f"a GPU is required, but {name} is missing or sees none", pytrace=False)
            pytest.skip(f"needs {name} with a GPU")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    """The workers share one GPU, so none may sit on the memory that a large test left in torch's pool."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture
def room(tmp_path_factory):
    """Let one worker at a time fill the GPU's memory."""
    if importlib.import_module("gokern").devices()[0].memory_bytes < 38 * 10**9:
        pytest.skip("needs a GPU with 40 GB")
    folder = tmp_path_factory.getbasetemp()
    with open((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "large.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        importlib.import_module("torch").cuda.empty_cache()


@pytest.fixture
def side():
    """A stream of torch's other than the default one."""
    return importlib.import_module("torch").cuda.Stream()


@pytest.fixture
def no_automatic_collection():
    """Collecting an earlier test's graph or stream in the middle of a capture would break it."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def forget_compiled_code():
    """Dynamo keeps what it has compiled by code object, and many calls share one."""
    yield
    importlib.import_module("torch._dynamo").reset_code_caches()
