"""The benchmark's cases. Their arrays are only described, since they are large and made when a case runs."""

import importlib
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Random(NamedTuple):
    """Stands for an array: normal if it is float or complex, and uniform if it is an integer. torch makes bools too."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    offset: int = 0  # of a vector into its buffer, in elements
    transposed: bool = False
    scale: float = 1.0  # the standard deviation of floats
    swapped: tuple[int, int] | None = None  # two axes that change places; `shape` is the buffer's
    channels_last: bool = False  # the second axis is innermost
    below: int = 256  # integers are from 0 up to this
    fractions: bool = False  # floats are uniform, from 0 up to 1

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        if self.channels_last:
            return (self.shape[0], *self.shape[2:], self.shape[1])
        return (self.shape[0] + self.offset, *self.shape[1:])

    def empty_tensor(self, device: str) -> Any:
        """Return its buffer in torch, unfilled."""
        torch = importlib.import_module("torch")
        return torch.empty(self.buffer_shape, dtype=getattr(torch, self.dtype), device=device)

    def view(self, buffer: Any) -> Any:
        if self.channels_last:
            return (buffer.permute if hasattr(buffer, "permute") else buffer.transpose)(
                0, -1, *range(1, buffer.ndim - 1)
            )
        if self.swapped:
            return buffer.swapaxes(*self.swapped)
        return buffer.T if self.transposed else buffer[self.offset :]


class ResultOf(NamedTuple):
    """Stands for what one of gokern's operations makes of an array, such as a spectrum or a quantised weight."""

    operation: str
    of: Random
    keywords: Mapping[str, Any] = {}


class Given(NamedTuple):
    """Stands for a copy of a NumPy array whose values matter, such as offsets or a page table."""

    values: Any


class Case(NamedTuple):
    """An operation to time beside its peers."""

    title: str
    operation: str
    args: tuple[Any, ...]
    ladder: bool = False  # all its variants take part
    out: bool = True
    per_call: bool = False  # it is judged by its time a call, on warm data
    keywords: Mapping[str, Any] = {}
    rtol: float | None = None
    atol: float | None = None
    backward: int = 0  # if its backward pass is what is timed, the fewest bytes that that can move
    forward_too: bool = False  # its forward pass is timed together with that
    cupy: bool = True  # CuPy takes part, if it has the operation
    work: tuple[int, int] | None = None  # its bytes and FLOPs, if they depend on values that `explain` cannot see


def backward_of(case: Case, least_bytes: int, *, atol: float | None = None) -> Case:
    return case._replace(title=f"backward of {case.title}", backward=least_bytes, rtol=None, atol=atol)


def both_passes_of(case: Case, least_bytes: int, flops: int, *, atol: float | None = None) -> Case:
    title, work = f"both passes of {case.title}", (least_bytes, flops)
    return backward_of(case, least_bytes, atol=atol)._replace(title=title, forward_too=True, work=work)


class Setup(NamedTuple):
    """What a run of the suite has, which decides its cases."""

    on_gpu: bool
    frameworks: Sequence[str]  # of "torch" and "cupy", those that can use the GPU
    quick: bool
    memory_bytes: int  # the GPU's

    @property
    def with_torch(self) -> bool:
        return "torch" in self.frameworks

    @property
    def full_size(self) -> bool:
        """The sizes are those that a GPU needs to reach its limits, and that NumPy would be too slow for."""
        return bool(self.frameworks) and not self.quick

    @property
    def usual_type(self) -> str:
        """bfloat16 beside torch. Neither CuPy nor NumPy has it, and NumPy's float16 is slow."""
        return "bfloat16" if self.with_torch else "float16" if self.full_size else "float32"


Cases = Callable[[Setup], Iterable[Case]]

#: The hidden sizes of real models, and those of their feed-forward layers.
WIDTHS = 384, 576, 768, 896, 1024, 1280, 1536, 2048, 2304, 2560, 3072, 3584, 4096, 5120, 7168, 8192
INNER_WIDTHS = 4864, 5632, 8960, 9216, 11008, 13824, 18944


def any_size(rng: random.Random, least: int, most: int) -> int:
    """Return a size whose logarithm is uniform. Half of them are rounded up to a multiple of 8."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    return -(-size // 8) * 8 if size > 8 and rng.random() < 0.5 else size


def any_width(rng: random.Random, choices: tuple[int, ...] = WIDTHS + INNER_WIDTHS) -> int:
    return rng.choice(choices) if rng.random() < 0.7 else any_size(rng, 256, 12000)


def streaming(make: Callable[[int, str, tuple[int, ...]], Iterable[Case]]) -> Cases:
    """List an operation in the family `streaming`, at a power of two with its variants and at an odd length.

    `make` takes a number of elements, that number as a title has it, and a shape of about as many pixels.
    """

    def cases(setup: Setup) -> Iterable[Case]:
        power = streaming_power(setup)
        frames = max(1 << power >> 22, 1)
        yield from (case._replace(ladder=setup.on_gpu) for case in make(1 << power, f"2^{power}", (frames, 1080, 1920)))
        if not setup.quick:
            yield from make((1 << power) - 3, f"2^{power}-3", (frames - 1 | 1, 1079, 1919))

    return cases


def streaming_power(setup: Setup) -> int:
    return 27 if setup.full_size else 24 if setup.on_gpu else 22
