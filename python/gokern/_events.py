"""Driver events, and keeping objects alive until the GPU has finished with them."""

import contextlib
import os
import queue
import threading
from typing import Any

from . import _library
from ._errors import CudaError

_WAIT_NS = 50_000_000  # between chances for Ctrl-C


class Resource:
    """Something of the driver's that is released when it is collected, unless a fork has left it behind."""

    _release: tuple[Any, ...] = ()

    def release_by(self, service: str, *args: int) -> None:
        self._release = (_library.core(), service, *args)

    def release(self) -> None:
        release, self._release = self._release, ()
        if release:
            release[0].ask(*release[1:])

    def __del__(self) -> None:
        try:  # noqa: SIM105 - contextlib may be gone at exit
            self.release()
        except RuntimeError:  # a forked child, or a faulted context: either way nothing is left to free
            pass

    def __reduce__(self) -> Any:
        raise TypeError("a GPU resource cannot be copied or pickled")


class DriverEvent(Resource):
    """A point in a stream of an opened GPU."""

    def __init__(self, device: int, *, timing: bool = True) -> None:
        self.device = device
        self.handle: int = _library.ask("event_create", device, int(timing))
        self.release_by("event_destroy", device, self.handle)

    def record(self, stream: int) -> "DriverEvent":
        _library.ask("event_record", self.device, self.handle, stream)
        return self

    def done(self, wait_ns: int = 0) -> bool:
        return bool(_library.ask("event_wait", self.device, self.handle, wait_ns))

    def wait(self) -> None:
        while not self.done(_WAIT_NS):
            pass

    def ms_until(self, end: "DriverEvent") -> float:
        return float(_library.ask("event_elapsed", self.device, self.handle, end.handle))


def wait_for(device: int, stream: int) -> None:
    """Wait for a stream's work so far, in a way that Ctrl-C can interrupt."""
    if capturing(device, stream):
        raise ValueError("the host cannot wait for a stream while a graph capture records or bars it")
    DriverEvent(device, timing=False).record(stream).wait()


def capturing(device: int, stream: int) -> bool:
    return bool(_library.ask("capturing", device, stream))


class _Keeper:
    """Drops references once the work that was queued before them has ended."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pending: queue.SimpleQueue[tuple[DriverEvent, Any]] = queue.SimpleQueue()
        self._started = threading.Lock()

    def keep(self, device: int, stream: int, objects: Any) -> None:
        """Hold objects for a stream's work so far. In a capture, that is the duty of whoever replays it."""
        if capturing(device, stream):
            return
        self._pending.put((DriverEvent(device, timing=False).record(stream), objects))
        self.start()

    def start(self) -> None:
        """Start the thread. Whoever will call `keep` from a finaliser, where that is unsafe, calls this first."""
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._drop, name="gokern-keeper", daemon=True).start()

    def _drop(self) -> None:
        while True:
            event, objects = self._pending.get()
            with contextlib.suppress(CudaError):  # the caller's next call reports it
                event.wait()
            del event, objects


_keeper = _Keeper()
keep, start_keeper = _keeper.keep, _keeper.start
os.register_at_fork(after_in_child=_keeper.reset)
