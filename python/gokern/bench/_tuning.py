"""What `tune` found, and its forms."""

import dataclasses
import html
from typing import Any

from . import _plots, _tables
from ._report import Report

_MOST_SHOWN, _MOST_FAULTS_SHOWN = 10, 5


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning(Report):
    """A report whose rows are the reference, the correct settings from the fastest down, and then the wrong ones.

    Wrong settings are not timed. It shows the first few of each.
    """

    best: dict[str, Any] | None  #: the fastest correct setting, if any. On the simulator, the first correct one.
    settings: dict[str, dict[str, Any]]  #: by the name of each row, or of each failure
    failed: dict[str, str]  #: the error of each setting that did not compile or launch

    def _shown(self) -> Report:
        rows = [row for place, row in enumerate(self.rows) if row.correct is not False or not place]
        return Report(rows[: 1 + _MOST_SHOWN], self.title, self.device, self.cache, *self._ceilings())

    def _ceilings(self) -> tuple[float | None, float | None]:
        return self.ceiling_gb_per_s, self.ceiling_tflop_per_s

    def _notes(self) -> list[str]:
        wrong = {row.name: row.flags["wrong"] for row in self.rows if row.correct is False}
        notes = [f"{len(self.settings)} settings: {len(wrong)} wrong, {len(self.failed)} failed"]
        for word, reasons in ("wrong", wrong), ("failed", self.failed):
            notes += [f"[{word}] {name}: {_gist(why)}" for name, why in list(reasons.items())[:_MOST_FAULTS_SHOWN]]
            notes += [f"[{word}] and {len(reasons) - _MOST_FAULTS_SHOWN} more"] * (len(reasons) > _MOST_FAULTS_SHOWN)
        return [*notes, f"best: {self.best}"]

    def __repr__(self) -> str:
        return "\n".join([_tables.as_text(self._shown()), *self._notes()])

    def _repr_html_(self) -> str:
        notes = "".join(f'<div style="font-size:90%">{html.escape(note)}</div>' for note in self._notes())
        return _tables.as_html(self._shown()) + notes

    def plot(self, ax: Any = None) -> Any:
        """Draw each correct setting's time above each of its values, and return the matplotlib Axes."""
        correct = [row for row in self.rows if row.correct is not False]
        timed = [(self.settings[row.name], row) for row in correct if row.name in self.settings]
        timed.sort(key=lambda pair: (pair[0] != self.best, pair[1].device_us))
        return _plots.settings(self._shown(), timed, None if self.rows[0].name in self.settings else self.rows[0], ax)

    def roofline(self, ax: Any = None) -> Any:
        """Draw the rows that are shown under the device's measured ceilings, and return the matplotlib Axes."""
        return self._shown().roofline(ax)


def _gist(error: str) -> str:
    """Return a message's first line, with the next if that only announces it."""
    lines = error.splitlines()
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])
