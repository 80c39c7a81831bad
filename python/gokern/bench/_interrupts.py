"""Keeps Ctrl-C from being lost."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_PAUSE_SECONDS = 0.05  # for the finaliser to end


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Repeat a Ctrl-C that lands in a finaliser, where Python ignores it. A loop that drops Arrays is often in one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous, repeats = sys.unraisablehook, []

    def hook(ignored: Any) -> None:
        if not issubclass(ignored.exc_type, KeyboardInterrupt):
            previous(ignored)
            return
        repeats.append(threading.Timer(_PAUSE_SECONDS, _thread.interrupt_main))
        repeats[-1].start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous
        for repeat in repeats:
            repeat.join()  # so that it arrives here at the latest
