"""An operation as torch must know it: Go's declaration, with its family's derivative and shape rule."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._call._declarations import Declaration
from . import _shapes
from ._declared import DECLARATIONS
from ._gradients import Gradient

NUMBERS = (float, int, torch.SymFloat, torch.SymInt)
_INTEGERS = (int, torch.SymInt)

# For each role, its type in a schema and the types of argument that an operator takes for it.
ROLES: dict[str, tuple[str, tuple[type, ...]]] = {
    "tensor": ("Tensor", (torch.Tensor,)),
    "operand": ("Tensor?", (torch.Tensor, *NUMBERS)),
    "scalar": ("Scalar", NUMBERS),
    "integer": ("int", _INTEGERS),
    "size": ("SymInt", _INTEGERS),
    "axis": ("int", _INTEGERS),
    "axes": ("int[]", (*_INTEGERS, str)),
    "flag": ("int", _INTEGERS),
    "word": ("str", (str,)),
    "dtype": ("str", (str,)),
}


class Operation:
    def __init__(self, declared: Declaration) -> None:
        self.declared, self.name, params = declared, declared.name, declared.params
        self.names = tuple(param.name for param in params)
        self.accepted = tuple(ROLES[param.role][1] + (type(None),) * param.optional for param in params)
        self.mutated, self.autocast = declared.mutated, declared.autocast
        module = f"{__package__}._ops.{declared.family}"
        family = importlib.util.find_spec(module) and importlib.import_module(module)
        self.gradient: Gradient | None = getattr(family, "GRADIENTS", {}).get(self.name)  # or differentiating it raises
        self._rule: Callable[..., Any] | None = None if declared.shapes else vars(family)["RULES"][self.name]

    def on_shapes(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """Return empty results, laid out as Go's plan has them.

        Arrays of the wrong types still give results if they can, so that a compiled call raises a TypeError as an eager
        one does. torch would wrap one that was raised here.
        """
        named, refusal = dict(zip(self.names, args, strict=True)), None
        try:
            try:
                _shapes.check(self.declared, args)
            except TypeError as error:
                refusal = error
            results = _shapes.evaluate(self.declared, named) if self._rule is None else self._rule(**named)
        except Exception as error:
            if isinstance(refusal or error, TypeError | ValueError):
                raise type(refusal or error)(f"{self.name}: {refusal or error}") from None
            raise
        return [results] if isinstance(results, torch.Tensor) else list(results)


def operations() -> list[Operation]:
    """Return those that get an operator. The rest prepare data on the host."""
    return [Operation(Declaration.of(fields)) for fields in DECLARATIONS if not fields.get("one_device")]
