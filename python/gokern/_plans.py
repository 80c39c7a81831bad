"""Looking at how a call would run, and choosing among an operation's variants."""

import dataclasses
import operator
from typing import Any

from . import _arguments, _streaming
from ._dispatch import PlanOnly


class Variant(str):
    """A variant's name with settings for its knobs, as `variant` makes it."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel launch of a plan."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_memory: int  #: dynamic, in bytes
    dependent: bool  #: it may start while the kernel ahead of it drains


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call would run. Which plan is chosen may change between releases."""

    operation: str
    device: str
    variant: str
    knobs: dict[str, int]
    launches: list[Launch]  #: none on the CPU, or for an empty result
    chunks: int  #: in which host arrays go through the GPU; `launches` is then the first chunk's
    scratch: int  #: bytes of temporary memory
    bytes: int  #: the least traffic possible
    flops: int

    def __str__(self) -> str:
        lines = [
            f"{self.operation} on {self.device}, variant {variant(self.variant, **self.knobs)}",
            f"  {self.bytes:,} bytes, {self.flops:,} FLOPs, {self.scratch:,} bytes of scratch",
        ]
        if self.chunks:
            lines.append(f"  host arrays go through the GPU in {self.chunks} chunk(s), the first as")
        lines += [
            f"  {launch.kernel}: grid {launch.grid}, block {launch.block}, {launch.shared_memory} bytes shared"
            for launch in self.launches
        ]
        return "\n".join(lines)


def _operation(name: str) -> _arguments.Operation:
    if not isinstance(name, str):
        raise TypeError(f'an operation is given by its name, such as "add", not as {name!r}')
    known = _arguments.operations()
    if name not in known:
        raise ValueError(f"there is no operation {name!r}; there are {', '.join(known)}")
    return known[name]


def explain(operation: str, /, *args: Any, **kwargs: Any) -> Plan:
    """Return the plan of `gokern.<operation>(*args, **kwargs)` without running it."""
    _operation(operation)
    found = getattr(_streaming, operation)(*args, device=PlanOnly(kwargs.pop("device", None)), **kwargs)
    found["knobs"] = found["knobs"] or {}
    found["launches"] = [
        Launch(**launch | {"grid": tuple(launch["grid"]), "block": tuple(launch["block"])})
        for launch in found["launches"] or ()
    ]
    return Plan(operation, **found)


def variants(operation: str, /, *args: Any, **kwargs: Any) -> list[str]:
    """Return an operation's variants, from the plainest to "default".

    With the arguments of a call, return only those that serve it on the device where it would run.
    """
    names = _operation(operation).variants
    if not args and not kwargs:
        return list(names)
    explain(operation, *args, **kwargs)  # a call that is wrong in itself raises

    def serves(name: str) -> bool:
        try:
            explain(operation, *args, variant=name, **kwargs)
        except ValueError:
            return False
        return True

    return [name for name in names if serves(name)]


def variant(name: str, /, **knobs: int) -> Variant:
    """Return a variant with some of its knobs set, for any operation's `variant=`.

    The operation checks both. `elements_per_block` is stable; other knobs, which `explain` lists, may change.
    """
    if not isinstance(name, str):
        raise TypeError(f"variant: name is {name!r}, but must be a string")
    settings = []
    for knob, value in sorted(knobs.items()):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"variant: {knob} is {value!r}, but must be an integer")
        settings.append(f"{knob}={operator.index(value)}")
    return Variant(f"{name}({', '.join(settings)})" if settings else name)
