"""A Kernel's launch as the operator `torch.ops.gokern.launch`, which writes the arrays that are not const.

A graph names a kernel by its key, which is a digest of its code. So torch's caches cannot confuse two kernels, and a
graph runs in any process that has made the same one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime._dynamo import constant, hidden, opaque
from .._user._kernel import Kernel, by_key
from . import _packing
from ._compile_cache import name_the_build
from ._operators import TAGS
from ._tensors import type_name

_LIBRARY = torch.library.Library("gokern", "FRAGMENT")  # type: ignore[no-untyped-call]


class Traced:
    """A kernel that traced code has taken from another. It outlives the graph if that breaks, or returns it."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __call__(self, grid: Any, block: Any, args: Sequence[Any], shared_mem: Any = 0, **keywords: Any) -> None:
        launch(self, grid, block, args, shared_mem, keywords)

    def __getitem__(self, arguments: Any) -> "Traced":
        return derive(self, arguments if isinstance(arguments, tuple) else (arguments,), {})

    def define(self, /, **macros: Any) -> "Traced":
        return derive(self, None, macros)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_kernel(self._key), name)


@opaque
def _kernel(key: str) -> Kernel:
    return by_key(key)


def _fixed(value: Any) -> Any:
    """Return a value that the graph may depend on. Dynamo shows a symbolic size as an int."""
    return value.__index__() if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) else value


def derive(kernel: Kernel | Traced, arguments: tuple[Any, ...] | None, macros: Mapping[str, Any]) -> Traced:
    words = None if arguments is None else tuple([_fixed(word) for word in arguments])
    return Traced(_derived(kernel._key, words, tuple([(name, _fixed(value)) for name, value in macros.items()])))


@constant
def _derived(key: str, arguments: tuple[Any, ...] | None, macros: tuple[tuple[str, Any], ...]) -> str:
    return (by_key(key).define(**dict(macros)) if arguments is None else by_key(key)[arguments])._key


@constant
def _signature(key: str, dtype: str) -> tuple[str, tuple[bool, ...]]:
    """Return the key of the kernel that is launched on a first array of this type, and what it writes."""
    kernel = by_key(key)._instance_of(dtype)
    return kernel._key, tuple(kernel._facts()["writes"])


def _sizes(sizes: Any) -> list[Any] | None:
    listed = list(sizes) if isinstance(sizes, (tuple, list)) else [sizes]
    return listed if all([isinstance(size, (int, torch.SymInt)) for size in listed]) else None


@hidden
def launch(
    kernel: Kernel | Traced, grid: Any, block: Any, args: Any, shared_mem: Any, keywords: Mapping[str, Any]
) -> None:
    """What Dynamo traces. A launch that the operator does not take breaks the graph."""
    if not record(kernel._key, grid, block, args, shared_mem, keywords):
        _launch_outside_the_graph(kernel._key, grid, block, args, shared_mem, keywords)


def record(key: str, grid: Any, block: Any, args: Any, shared_mem: Any, keywords: Mapping[str, Any]) -> bool:
    """Launch through the operator, or return False if it does not take these arguments."""
    name_the_build()
    device, cluster = keywords.get("device"), keywords.get("cluster")
    grid, block, clustered = _sizes(grid), _sizes(block), [] if cluster is None else _sizes(cluster)
    if grid is None or block is None or clustered is None or not isinstance(shared_mem, (int, torch.SymInt)):
        return False
    if any([name not in ("device", "cluster") and value is not None for name, value in keywords.items()]):
        return False
    if not isinstance(args, (tuple, list)) or not _packing.fit(args):
        return False
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    key, writes = _signature(key, type_name(tensors[0].dtype))
    if len(writes) != len(args) or (torch.is_grad_enabled() and any([each.requires_grad for each in tensors])):
        return False
    written: list[Tensor] = []
    for arg, writable in zip(args, writes, strict=True):
        if writable and isinstance(arg, Tensor) and not any([arg is other for other in written]):
            written.append(arg)
    where = None if device is None else str(device)
    torch.ops.gokern.launch(key, grid, block, clustered, shared_mem, where, written, *_packing.pack(args, written))
    return True


@opaque
def _launch_outside_the_graph(
    key: str, grid: Any, block: Any, args: Any, shared_mem: Any, keywords: Mapping[str, Any]
) -> None:
    by_key(key)(grid, block, _packing.with_numbers(args), shared_mem, **keywords)


@hidden
def _run(
    key: str,
    grid: list[int],
    block: list[int],
    cluster: list[int],
    shared_mem: int,
    device: str | None,
    written: list[Tensor],
    *packed: Any,
) -> None:
    keywords: dict[str, Any] = {"cluster": tuple(cluster)} if cluster else {}
    if device is not None:
        keywords["device"] = device
    layout, tensors, integers, reals = packed
    args = _packing.unpack(layout, tensors, integers, reals, written)
    by_key(key)(tuple(grid), tuple(block), args, shared_mem, **keywords)


_LIBRARY.define(  # type: ignore[no-untyped-call]
    "launch(str kernel, SymInt[] grid, SymInt[] block, SymInt[] cluster, SymInt shared_mem, str? device, "
    f"Tensor(a!)[] written, {_packing.SCHEMA}) -> ()",
    tags=TAGS,
)
_LIBRARY.impl("launch", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("gokern::launch", lambda *inputs: None, lib=_LIBRARY)
