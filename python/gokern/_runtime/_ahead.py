"""Compiling, in the background, the kernels that a call would need for other numbers of tokens."""

import atexit
import contextlib
import os
import time
from collections.abc import Iterator

from . import _library

_VARIABLE = "GOKERN_COMPILE_AHEAD"
_POLL_SECONDS = 0.005

_suspended = False


def switch(*, wanted: bool) -> None:
    """Start compiling ahead, for the rest of the process, if the caller wants it or the user does."""
    setting = os.environ.get(_VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{_VARIABLE} is {setting!r}, but must be 0, 1 or empty")
    if not _suspended and (setting == "1" or (wanted and not setting)):
        _library.ask("compile_ahead", 1)
        atexit.unregister(_stop)
        atexit.register(_stop)


def wait() -> None:
    """Return once nothing is being compiled ahead."""
    while _library.loaded() and _library.ask("pending_ahead"):
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Stop compiling ahead, and let nothing within the block start it again."""
    global _suspended
    before, _suspended = _suspended, True
    try:
        _stop()
        yield
    finally:
        _suspended = before


def _stop() -> None:
    """NVRTC's destructors run at exit, and a compilation that outlived them would crash. So Ctrl-C waits too."""
    while _library.loaded():
        with contextlib.suppress(KeyboardInterrupt):
            _library.ask("compile_ahead", 0)
            wait()
            return
