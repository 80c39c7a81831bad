"""Users' own elementwise formulas."""

import re
from collections.abc import Sequence
from typing import Any

from .._arrays._array import Array
from .._call import _entry
from .._runtime import _devices
from .._runtime._dynamo import hidden, opaque
from .._runtime._operand import device_name
from . import _tracing

# Numbers come first, so that the letters in 1e5f are not taken for a name.
_TOKENS = re.compile(r"\.?\d(?:[eEpP][+-]|[\w.])*|(?:\w*::)+\w+|(?P<name>[A-Za-z_]\w*)\b(?!\s*(?:\(|::))|\w+", re.ASCII)
_NOT_OPERANDS = re.compile(
    r"bool|char|short|int|long|signed|unsigned|float|double|size_t|true|false|sizeof|static_cast|and|or|not|xor"
    r"|INFINITY|NAN|M_[A-Z0-9_]+"
)
_KEYWORDS = ("out", "device", "variant")
_MOST_OPERANDS = 32


def _is_simulated(array: Any) -> bool:
    return isinstance(array, Array) and array.device.startswith("sim")


def device_for(device: Any, arrays: Sequence[Any]) -> Any:
    """Return a call's `device`, which is the simulator if there is no GPU and nothing else says where."""
    if device is None and not _devices.has_gpu() and not any(map(_is_simulated, arrays)):
        return device_name(_devices.for_kernels(None, "elementwise"))
    return device


def operation_of(expression: str, operands: Sequence[str]) -> str:
    """Return the name by which Go knows a formula whose operands come in this order."""
    return f"elementwise({', '.join(operands)} -> {expression})"


class Elementwise:
    """A formula that `elementwise` has made. Call it with each of its `operands` by name."""

    def __init__(self, expression: str) -> None:
        if not isinstance(expression, str):
            raise TypeError(f"elementwise: expression is {expression!r}, but must be a string of C")
        if not expression.isascii() or re.search(r'[;{}#"\0]|//|/\*', expression):
            raise ValueError(f"elementwise: {expression!r} must be one C expression, with no statement or comment")
        self.expression = " ".join(expression.split())
        names = (match["name"] for match in _TOKENS.finditer(expression))
        self.operands = tuple(dict.fromkeys(name for name in names if name and not _NOT_OPERANDS.fullmatch(name)))
        if not 1 <= len(self.operands) <= _MOST_OPERANDS or set(self.operands) & set(_KEYWORDS):
            raise ValueError(
                f"elementwise: {expression!r} has the operands {list(self.operands)}, but must have 1 to "
                f"{_MOST_OPERANDS}, none of them named {', '.join(_KEYWORDS)}"
            )
        self._operations: dict[tuple[str, ...], str] = {}  # by the order in which the operands come

    @_tracing.traced_as(_tracing.formula)
    @hidden
    def __call__(self, /, *, out: Any = None, device: Any = None, variant: str | None = None, **operands: Any) -> Any:
        names = tuple(operands)
        operation = self._operations.get(names)
        if operation is None:
            if sorted(names) != sorted(self.operands):
                raise TypeError(
                    f"elementwise: {list(names)} were given, but {self.expression!r} has {list(self.operands)}"
                )
            operation = self._operations[names] = operation_of(self.expression, names)
        if device is None and not _devices.has_gpu():
            device = device_for(device, (out, *operands.values()))
        return _entry.call(operation, out, device, variant, *operands.values())

    def __repr__(self) -> str:
        return f"gokern.elementwise({self.expression!r})"


@opaque
def elementwise(expression: str) -> Elementwise:
    """Turn a C expression into one fused GPU kernel: `elementwise("a * x + tanhf(y)")(a=2.0, x=x, y=y)`.

    The result behaves as `add` does: operands broadcast and promote, any may be a number, 16-bit floats are computed
    in float32, and it takes `out` and `device`. CUDA's math functions and math.h's constants can be used. It is
    compiled when it is first called, and runs on the simulator if there is no GPU. On tensors it differentiates,
    with one fused backward kernel, and torch.compile takes it into its graph.
    """
    return Elementwise(expression)
