"""A module's `__device__` and `__constant__` variables."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._arrays import _copies
from .._arrays._array import ARRAYS, Array, wrap
from .._arrays._blocks import Block
from .._runtime import _devices, _dtypes, _library
from .._runtime._operand import Layout
from ._programs import Program


class Globals(Mapping[str, Array]):
    """Each variable as an Array in its own memory, by its qualified name."""

    def __init__(self, program: Program, facts: Callable[[int], dict[str, Any]], device: int) -> None:
        self._program, self._facts, self._device = program, facts, device
        self._symbols: dict[str, str] = _library.ask("kernel_variables", facts(device)["ptx"])
        self._arrays = program.variables.setdefault((device, facts(device)["ptx"]), {})

    def on(self, device: Any) -> "Globals":
        """Return those of another device, such as "cuda:1" or "sim". Each device has its own."""
        return Globals(self._program, self._facts, _devices.for_kernels(device, "globals"))

    def __getitem__(self, name: str) -> Array:
        if name not in self._symbols:
            raise KeyError(f"{name!r} is not among the __device__ and __constant__ variables, which are {[*self]}")
        if name not in self._arrays:
            found = self._program.variable(self._facts(self._device)["number"], name, self._symbols[name], self._device)
            layout = Layout.row_major(_dtypes.CODES[found["type"]], tuple(found["shape"]))
            block = Block.borrow(self._device, found["address"], None)  # a module is never unloaded
            self._arrays[name] = wrap(block, layout, "is a const variable" if found["const"] else "")
        array: Array = self._arrays[name]
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._symbols

    def __iter__(self) -> Iterator[str]:
        return iter(self._symbols)

    def __len__(self) -> int:
        return len(self._symbols)

    def __repr__(self) -> str:
        return f"<globals {', '.join(self)}>"

    def _mirror(self, device: int) -> None:
        """Give another device's variables the values of those that Python has had in hand here."""
        if self._arrays and device != self._device:
            there = Globals(self._program, self._facts, device)
            for name in self._arrays.keys() & there.keys():
                _copies.copy(ARRAYS.describe(there[name]), ARRAYS.describe(self._arrays[name]), wait=True)
