"""The suite can fail: each of these faults is planted in a copy of the package, and a test there must catch it."""

import os
import pathlib
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

import gokern as gk

PACKAGE = pathlib.Path(gk.__file__).parent
LIBRARY = "_core.abi3.so"  # holds the kernels' sources
EDGES = b"{\n      p.span.for_each_edge([&](i64 i) {\n        store<aligned>(p.out + i, evaluate"


class Fault(NamedTuple):
    file: str
    right: bytes
    wrong: bytes  # no longer than `right`, so that the library's layout stays
    test: str


FAULTS = {
    "dropped_tail": Fault(
        LIBRARY,
        b"if constexpr (VectorWidth > 1) " + EDGES,
        b"if constexpr (false) " + EDGES,
        "ops/test_sanitize.py::test_flat[dense-dense-torch_cuda-add-default-float32]",
    ),
    "missing_barrier": Fault(
        LIBRARY,
        b"load_tile(b, all.b, n0, p.job.n, k, p.job.k);\n      __syncthreads();",
        b"load_tile(b, all.b, n0, p.job.n, k, p.job.k);",
        "ops/matmul/test_values.py::test_ragged_and_whole_tiles[torch_cuda-matmul-tiled-float32]",
    ),
    "wrong_stream": Fault(
        "_arrays/_frameworks/cupy.py",
        b"cupy.cuda.get_current_stream(device).ptr",
        b"0",
        "runtime/test_framework_streams.py::test_a_late_producer_on_cupys_current_stream",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_has_one_place(name):
    assert (PACKAGE / FAULTS[name].file).read_bytes().count(FAULTS[name].right) == 1


def failure(fault, test, folder):
    """Return what the test says of a copy of the package that has the fault."""
    file = shutil.copytree(PACKAGE, folder / "gokern") / fault.file
    file.write_bytes(file.read_bytes().replace(fault.right, fault.wrong.ljust(len(fault.right))))
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "--require-gpu", "-p", "no:cacheprovider", test]
    run = subprocess.run(
        command,
        cwd=pathlib.Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert "1 failed" in run.stdout, run.stdout + run.stderr
    return run.stdout


@pytest.mark.gpu("torch", "cupy")
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(name, tmp_path):
    assert " differ: " in failure(FAULTS[name], FAULTS[name].test, tmp_path)


@pytest.mark.parametrize(
    "name, op, words", [("dropped_tail", "add", " differ: "), ("missing_barrier", "matmul", "race: at tiled.cuh")]
)
def test_a_fault_is_caught_with_no_gpu(name, op, words, tmp_path):
    test = f"sim/test_operations.py::test_each_variant_at_ragged_sizes[{op}-sm_75]"
    assert words in failure(FAULTS[name], test, tmp_path)
