"""The notebook's `%%cuda` and `%gpu_time`."""

import shlex
import sys
import textwrap
from collections.abc import Callable
from typing import Any

from .._runtime._errors import CompileError
from ._kernel import define
from ._programs import Program


class _CellError(CompileError):
    """A CompileError that IPython shows without Python's frames, none of which is the user's."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


_CellError.__name__ = CompileError.__name__


def register(shell: Any, bench: Callable[[], Any]) -> None:
    """Add the magics. `bench` imports gokern.bench, which is built on this layer."""

    def cuda(line: str, cell: str) -> None:
        """Compile the cell as CUDA C++, and define each of its kernels as a gokern.Kernel of the same name.

        Whatever follows %%cuda on its line is passed to NVRTC.
        """
        program = Program("\n" + cell, shlex.split(line), "cell")  # the magic is the cell's first line
        try:
            names = program.kernels()
            kernels = [define(program, name, names) for name in names + program.templates]
        except CompileError as error:
            raise _CellError(error) from None
        if not kernels:
            raise ValueError("%%cuda: the cell defines no __global__ function")
        if names and (log := kernels[0]._built["log"]):
            print(log, file=sys.stderr)
        if left := dict.fromkeys(skipped.name for skipped in program.skipped()):
            print("Left out:", textwrap.shorten(", ".join(left), 400, placeholder=" and more"))
        for kernel in kernels:
            shell.user_ns[kernel.name.rpartition("::")[2]] = kernel
            print(kernel)

    def gpu_time(line: str, cell: str | None = None) -> Any:
        """Time a line or a cell of Python on the GPU's clock, running it many times, and return the report."""
        source = line if cell is None else f"{line}\n{cell}"
        if not source.strip():
            raise ValueError("%gpu_time: there is nothing to time")
        code = compile(shell.transform_cell(source), "<timed>", "exec")
        label = source.strip() if cell is None else "cell"
        return bench().gpu_time(lambda: exec(code, shell.user_ns), name=label)

    # As for %timeit, the line is Python: IPython must not fill in its {braces}.
    vars(gpu_time)["_ipython_magic_no_var_expand"] = True
    shell.register_magic_function(cuda, "cell")
    shell.register_magic_function(gpu_time, "line_cell")
