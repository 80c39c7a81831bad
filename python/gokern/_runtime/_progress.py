"""A progress bar for terminals and notebooks, which appears only once a job has proved long."""

import html
import shutil
import sys
import time
from typing import Any

_QUIET_SECONDS = 1.0
_WIDTH = 24


class Progress:
    """Use it in a `with`, so that Ctrl-C too leaves nothing behind."""

    def __init__(self, total: int) -> None:
        self._total, self._began = total, time.monotonic()
        self._drawn = False
        self._display: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def show(self, done: int, label: str) -> None:
        if time.monotonic() - self._began < _QUIET_SECONDS:
            return
        text = f"{done}/{self._total} {label}"
        if _in_notebook():
            self._draw_html(f'<progress value="{done}" max="{self._total}"></progress> {html.escape(text)}')
        elif sys.stderr is not None and sys.stderr.isatty():
            bar = "#" * (_WIDTH * done // self._total)
            self._draw_line(f"[{bar:.<{_WIDTH}}] {text}"[: shutil.get_terminal_size().columns - 1])

    def clear(self) -> None:
        if self._display is not None:
            self._draw_html("")
        elif self._drawn:
            self._draw_line("")

    def _draw_line(self, line: str) -> None:
        self._drawn = bool(line)
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

    def _draw_html(self, markup: str) -> None:
        bundle = {"text/html": markup, "text/plain": ""}
        if self._display is None:
            self._display = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._display.update(bundle, raw=True)


def _in_notebook() -> bool:
    return "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
