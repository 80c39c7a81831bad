"""Streams, and which one gokern's own arrays use."""

import contextvars
from typing import Any

# The streams entered with `with`, innermost last.
_entered: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("gokern streams", default=())


def current(device: int) -> int:
    """Return the handle of the stream that work on Arrays and host arrays uses."""
    return 0
