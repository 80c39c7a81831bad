"""What every test shares: the GPU switch, the markers, and one kernel cache for the run."""

import os
import shutil
import tempfile

import pytest

# JAX would otherwise take three quarters of the GPU in each worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("harness", "backends", "operations")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail, instead of skipping, where a test lacks a GPU or a framework's GPU build",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU; skipped without one unless --require-gpu is given")
    config.addinivalue_line("markers", "sanitize: the quick subset for compute-sanitizer")
    if not os.environ.get("GOKERN_CACHE_DIR"):
        # xdist starts its workers after this, so they inherit the folder.
        cache = os.environ["GOKERN_CACHE_DIR"] = tempfile.mkdtemp(prefix="gokern-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def _unavailable(config, what):
    if config.getoption("--require-gpu"):
        pytest.fail(f"{what} is required but not available", pytrace=False)
    pytest.skip(f"needs {what}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import gokern

        if not gokern.is_available():
            _unavailable(item.config, "a GPU")


@pytest.fixture(scope="session")
def unavailable(pytestconfig):
    """Call with the name of what a GPU test lacks: it skips, or fails under --require-gpu."""
    return lambda what: _unavailable(pytestconfig, what)
