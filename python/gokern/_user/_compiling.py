"""Compiles the kernels of many calls side by side, though the calls themselves are made one at a time.

In a `Batch`, a call that needs the compiler is abandoned while a thread does that work, and is then made again.
"""

import concurrent.futures
import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator
from typing import Any

from .._runtime import _library


class Pending(BaseException):
    """Abandons a call. It is no Exception, so that the caller's own handlers let it pass."""

    def __init__(self, future: concurrent.futures.Future[Any]) -> None:
        self.future = future


class Batch:
    """Use it in a `with`, and make each call within `collecting`."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)), "gokern-compile")
        self._jobs: dict[tuple[Any, ...], concurrent.futures.Future[Any]] = {}
        self.used: set[str] = set()

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[set[str]]:
        """Give the set that receives the key of each kernel that is made or chosen meanwhile."""
        self.used, token = set(), _batch.set(self)
        try:
            yield self.used
        finally:
            _batch.reset(token)

    def ask(self, *request: Any) -> Any:
        if request not in self._jobs:
            self._jobs[request] = self._pool.submit(_library.ask, *request)
        if not self._jobs[request].done():
            raise Pending(self._jobs[request])
        return self._jobs[request].result()


_batch: contextvars.ContextVar[Batch | None] = contextvars.ContextVar("gokern batch", default=None)
current: Callable[[], Batch | None] = _batch.get


def ask(*request: Any) -> Any:
    """Run one of the compiler's services."""
    return (current() or _library).ask(*request)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Compile on the calling thread, even within a batch."""
    token = _batch.set(None)
    try:
        yield
    finally:
        _batch.reset(token)
