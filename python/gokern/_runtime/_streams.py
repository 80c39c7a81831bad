"""Streams and events, and which stream gokern's own arrays use."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any, Self

from . import _devices, _events, _library
from ._dynamo import opaque
from ._operand import device_name, plain_stream

# The streams entered with `with`, innermost last.
entered: contextvars.ContextVar[tuple[tuple[int, int], ...]] = contextvars.ContextVar("gokern streams", default=())

# The handle of every Stream that has been made. A closed one's is used again, and never destroyed.
lasting: set[int] = set()

PER_THREAD = 2  # the handle of each thread's own default stream


def current(device: int) -> int:
    """Return the handle of the stream that work on Arrays and host arrays uses."""
    for owner, handle in reversed(entered.get()):
        if owner == device:
            return handle
    return 0


def of_frameworks(device: int) -> dict[int, Any]:
    """Return torch's and CuPy's current streams, each with what keeps it valid. One that may not last is left out."""
    streams: dict[int, Any] = {}
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(device)
        if stream.stream_id % 2 or stream.cuda_stream in lasting:  # an odd id is one of torch's pool
            streams[stream.cuda_stream] = None
    if cupy is not None:
        stream = cupy.cuda.get_current_stream(device)
        if isinstance(stream, cupy.cuda.Stream) or stream.ptr in lasting:
            streams[plain_stream(stream.ptr)] = stream if plain_stream(stream.ptr) else None
    return streams


def gpu_of(stream: Any, handle: int, otherwise: int) -> int:
    """Return a stream's GPU, opened. The default stream as a bare number is that of the GPU `otherwise`."""
    if isinstance(stream, Stream):
        return stream._device
    gpu = int(getattr(stream, "device_index", getattr(stream, "device_id", -1)))  # as torch and CuPy name it
    if gpu < 0 and (handle > PER_THREAD or not isinstance(stream, int)):
        gpu = _devices.gpu_of_stream(handle)
    return otherwise if gpu < 0 else _devices.resolve(gpu)


def handle_of(stream: Any, caller: str) -> int:
    """Return the handle of a stream of ours, torch's or CuPy's, or of one given by `__cuda_stream__` or a number."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    # CuPy's events and memory have a `ptr` too, and the driver would crash on it.
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None) if hasattr(stream, "wait_event") else stream)
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 2**63:
        raise TypeError(f"{caller}: stream is {stream!r}, but must be a CUDA stream")
    return plain_stream(handle)


class _Exit:
    """Gives `with` an `__exit__` in C. Ctrl-C could land as one in Python began, and leave the stream current."""

    def __init__(self, method: Callable[..., None]) -> None:
        self.__wrapped__ = method

    def __get__(self, stream: "Stream | None", kind: type) -> Callable[..., None]:
        return self.__wrapped__ if stream is None else stream._exit


class Stream:
    """A queue of GPU work that can overlap with other queues.

    Inside `with stream:`, operations, copies and kernels on Arrays and host arrays use it. Uses of one Array on
    different Streams are ordered where they conflict. `torch.cuda.ExternalStream(stream.handle)` and
    `cupy.cuda.ExternalStream(stream.handle)` put those frameworks' work on it too.
    """

    def __init__(self, *, device: Any = None) -> None:
        self._device = _devices.choose_gpu(device, "Stream")
        self._stream = _events.acquire("stream_create", self._device)
        self._exit: Callable[..., None] = functools.partial(_library.core().pop, entered)
        lasting.add(self._stream.value)

    @property
    def device(self) -> str:
        return device_name(self._device)

    @property
    def handle(self) -> int:
        """The driver's CUstream."""
        if self._stream is None:
            raise ValueError("the Stream has been closed")
        handle: int = self._stream.value
        return handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __enter__(self) -> Self:
        outer = entered.get()
        try:
            entered.set((*outer, (self._device, self.handle)))
        except BaseException:  # Ctrl-C, after which `with` would not call __exit__
            entered.set(outer)
            raise
        return self

    @_Exit
    def __exit__(self, *error: object) -> None:
        self._exit()

    def synchronize(self) -> None:
        """Wait for the work queued so far."""
        _events.wait_for(self._device, self.handle)

    def wait(self, other: Any) -> None:
        """Make later work wait for an Event, or for another stream's work so far. The host does not wait."""
        if isinstance(other, Event):
            _library.ask("stream_wait", self._device, self.handle, other._recorded("wait").handle)
            return
        handle = handle_of(other, "wait")
        gpu = gpu_of(other, handle, self._device)
        if gpu == self._device:
            _library.ask("fork", gpu, self.handle, handle)
        else:  # an event can be recorded only on its own GPU's streams
            event = _events.DriverEvent(gpu, timing=False).record(handle)
            _library.ask("stream_wait", self._device, self.handle, event.handle)

    def close(self) -> None:
        """Give the stream up. Its queued work still runs. Collection does the same."""
        self._stream = None

    def __reduce__(self) -> Any:
        raise TypeError("a Stream cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"<gokern.Stream on {self.device}, {'closed' if self._stream is None else hex(self.handle)}>"


class Event:
    """A point in a stream, to wait for or to time from. One with no `device` may be recorded on any GPU."""

    def __init__(self, *, device: Any = None) -> None:
        self._event = _events.DriverEvent(_devices.choose_gpu(device, "Event"))
        self._bound, self._used = device is not None, False

    def _recorded(self, caller: str) -> _events.DriverEvent:
        if not self._used:
            raise ValueError(f"{caller}: the Event has not been recorded")
        return self._event

    def record(self, stream: Any = None) -> Self:
        """Put the event behind a stream's work so far: by default, gokern's current stream."""
        event, gpu = self._event, self._event.device
        if stream is not None:
            handle = handle_of(stream, "record")
            gpu = gpu_of(stream, handle, gpu)
        elif not (handle := current(gpu)) and not self._bound and entered.get():
            gpu, handle = entered.get()[-1]
        if gpu != event.device:
            if self._bound:
                raise ValueError(
                    f"record: the Event is on {device_name(event.device)} and stream on {device_name(gpu)}"
                )
            event = _events.DriverEvent(gpu)
        self._event, self._used = event.record(handle), True
        return self

    def query(self) -> bool:
        """Return whether the work before the event has ended."""
        return self._event.done()

    def synchronize(self) -> None:
        """Wait for the work before the event."""
        self._event.wait()

    def elapsed_time(self, end: "Event") -> float:
        """Wait for both events, and return the milliseconds from this one to `end`."""
        if not isinstance(end, Event):
            raise TypeError(f"elapsed_time: end is {end!r}, but must be a gokern.Event")
        first, second = self._recorded("elapsed_time"), end._recorded("elapsed_time")
        if first.device != second.device:
            raise ValueError("elapsed_time: the Events are on different GPUs, which share no clock")
        first.wait()
        second.wait()
        return first.ms_until(second)


@opaque
def synchronize(device: Any = None) -> None:
    """Wait for all work on a GPU, whichever framework queued it. With no GPU there is nothing to wait for."""
    if device is not None or _devices.is_available():
        _events.wait("wait_for_all", _devices.choose_gpu(device, "synchronize"))
