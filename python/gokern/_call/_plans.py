"""Plans as users see them, and variants with knobs."""

import dataclasses
import operator


class Variant(str):
    """A variant's name with settings for its knobs, as `variant` makes it."""

    def __init__(self, text: object = "") -> None:
        self._text = str(text)

    def __str__(self) -> str:
        return self._text  # Dynamo can read an attribute of a subclass of str, but not its value


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel launch of a plan."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_memory: int  #: dynamic, in bytes
    cluster: int  #: blocks that share their shared memory; 0 if there are no clusters
    dependent: bool  #: it may start while the kernel ahead of it drains
    registers: int  #: a thread. The simulator has no machine code, and gives 0.
    occupancy: float  #: the share of a multiprocessor's warps that its blocks can fill


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call would run. Which plan is chosen may change between releases."""

    operation: str
    device: str
    variant: str
    knobs: dict[str, int]
    launches: list[Launch]  #: of gokern's kernels; none on the CPU, or for an empty result
    chunks: int  #: in which host arrays go through the GPU; `launches` is then the first chunk's
    scratch: int  #: bytes of temporary memory
    bytes: int  #: the least traffic possible
    flops: int
    library: str | None = None  #: "cuBLAS" or "cuFFT", if that does the work and not a kernel of gokern's

    def __str__(self) -> str:
        lines = [
            f"{self.operation} on {self.device}, variant {variant(self.variant, **self.knobs)}",
            f"  {self.bytes:,} bytes, {self.flops:,} FLOPs, {self.scratch:,} bytes of scratch",
        ]
        if self.library:
            lines.append(f"  the work is done by NVIDIA's {self.library}")
        if self.chunks:
            lines.append(f"  host arrays go through the GPU in {self.chunks} chunk(s), the first as")
        lines += [
            f"  {launch.kernel}: grid {launch.grid}, block {launch.block}, {launch.shared_memory} bytes shared"
            + (f", {launch.registers} registers, {launch.occupancy:.0%} occupancy" if launch.registers else "")
            for launch in self.launches
        ]
        return "\n".join(lines)


def variant(name: str, /, **knobs: int) -> Variant:
    """Return a variant with some of its knobs set, for any operation's `variant=`.

    The operation checks both. `elements_per_block` is stable; other knobs, which `explain` lists, may change.
    """
    return Variant(_spelled(name, **knobs))


def _spelled(name: str, /, **knobs: int) -> str:
    if not isinstance(name, str):
        raise TypeError(f"variant: name is {name!r}, but must be a string")
    settings = []
    for knob, value in sorted(knobs.items()):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"variant: {knob} is {value!r}, but must be an integer")
        settings.append(f"{knob}={operator.index(value)}")
    return f"{name}({', '.join(settings)})" if settings else name


vars(variant)["_torchdynamo_inline"] = _spelled  # Dynamo cannot make a subclass of str
