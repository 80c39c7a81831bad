"""The notebook's magics."""

import types

import numpy as np
import pytest

import gokern as gk


@pytest.fixture
def shell(tmp_path, monkeypatch):
    shells = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = shells.InteractiveShell.instance()
    shell.run_line_magic("load_ext", "gokern")
    yield shell
    shell.cleanup()
    shells.InteractiveShell.clear_instance()


def test_a_cell_defines_its_kernels(shell, capsys):
    cell = """%%cuda -DTYPE={kind}
    extern "C" __global__ void plain(TYPE *x) { int unused; }
    namespace inner {
    __global__ void nested(int n) {}
    template <class T> __global__ void generic(T *x) {}
    }"""
    shell.user_ns["kind"] = "double"
    shell.run_cell(cell).raise_error()
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [repr(shell.user_ns[name]) for name in ("plain", "nested", "generic")]
    assert "plain(float64*)" in printed.out
    assert "cell.cu(2): warning" in printed.err
    assert "(int32*)" in repr(shell.user_ns["generic"]["int"])


def test_a_cell_may_be_a_whole_program(shell, capsys):
    shell.run_cell("%%cuda\n#include <vector>\n__global__ void k() {}\nint main() { k<<<1, 1>>>(); }").raise_error()
    assert capsys.readouterr().out.splitlines() == ["Left out: vector, main", "<gokern.Kernel k()>"]


def test_an_error_shows_the_cell_s_line_and_no_python(shell, capsys):
    result = shell.run_cell("%%cuda\n__global__ void k() {\n  oops;\n}")
    assert isinstance(result.error_in_exec, gk.CompileError)
    shown = capsys.readouterr().out
    assert "cell.cu(3): error" in shown
    assert ".py" not in shown
    assert "k" not in shell.user_ns


def test_empty_magics_are_refused(shell):
    with pytest.raises(ValueError, match="no __global__"):
        shell.run_cell_magic("cuda", "", "int f();")
    with pytest.raises(ValueError, match="nothing to time"):
        shell.run_line_magic("gpu_time", "")


@pytest.mark.parametrize("cell", ["%gpu_time seen.update({n})", "%%gpu_time\nfor i in {n}:\n    seen.add(i)"])
def test_gpu_time_runs_python_as_typed(shell, cell):
    shell.user_ns.update(seen=set(), n=3)
    result = shell.run_cell(cell)
    result.raise_error()
    assert shell.user_ns["seen"] == {3}
    assert [row.call_us > 0 for row in result.result.rows] == [True]


@pytest.mark.gpu
def test_the_kernels_of_a_cell_share_its_globals():
    magics, names = {}, {}
    shell = types.SimpleNamespace(user_ns=names, register_magic_function=lambda f, kind: magics.update({kind: f}))
    gk.load_ipython_extension(shell)
    cell = "__device__ int kept; __global__ void put(int n) { kept = n; } __global__ void get(int *x) { *x = kept; }"
    magics["cell"]("", cell)
    x = gk.asarray(np.int32([0]))
    names["put"](1, 1, (42,))
    names["get"](1, 1, (x,))
    assert gk.asnumpy(x).tolist() == [42]
