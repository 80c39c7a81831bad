"""Small helpers for tensors. Those that ask about sizes take symbolic ones."""

from typing import Any

import torch

from .._arrays._frameworks import describe
from .._arrays._frameworks.torch import TRACING_TENSORS
from .._ops.quantized.parts import Host, placed
from .._runtime._dynamo import constant

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter}) | TRACING_TENSORS


def listed_axes(dim: int | str | None) -> list[int] | None:
    """Return Go's one axis, or its text for several, as a list."""
    if isinstance(dim, str):
        return [int(word) for word in dim.split(",") if word]
    return None if dim is None else [dim]


def named_axes(rank: int, dim: int | str | None) -> list[int]:
    """Return the axes that `dim` names, counted from the first. Naming none means all."""
    return [axis % max(rank, 1) for axis in listed_axes(dim) or range(rank)]


def surely(condition: Any) -> bool:
    """Decide a condition on sizes. One that depends on a tensor's values counts as false."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


@constant
def is_exporting() -> bool:
    """Dynamo takes torch's own function to be true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def from_host(array: Host) -> torch.Tensor:
    """Return a copy of a NumPy array, which may be of bfloat16 or FP8, as a contiguous tensor on the CPU."""
    tensor: torch.Tensor = placed(array, describe(torch.empty(0, device="cpu"), "from_host", "array"))
    return tensor


_hoppers: dict[int, bool] = {}


@constant
def is_hopper(device: int) -> bool:
    if device not in _hoppers:
        _hoppers[device] = torch.cuda.get_device_capability(device) == (9, 0)
    return _hoppers[device]
