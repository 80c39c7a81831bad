"""What `Decoder.explain` returns."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class Step:
    """The operations of one decoding step. Printing it gives a line for each kind, summed over the layers.

    Each of `calls` is a dict with a `label` such as "qkv", its `operation`, `bytes`, `flops` and `launches`.
    """

    calls: list[dict[str, Any]]
    peak_bytes_per_second: int | None  # of the GPU's memory

    @property
    def launches(self) -> int:
        return sum(len(call["launches"] or ()) for call in self.calls)

    @property
    def bytes(self) -> int:
        """The least that the step reads and writes."""
        return sum(call["bytes"] for call in self.calls)

    @property
    def seconds(self) -> float | None:
        """The time that those bytes take at the memory's peak rate, or None on the CPU."""
        return self.bytes / self.peak_bytes_per_second if self.peak_bytes_per_second else None

    def __repr__(self) -> str:
        groups: dict[str, list[dict[str, Any]]] = {}
        for call in self.calls:
            groups.setdefault(f"{call['label']} ({call['operation']})", []).append(call)
        groups["total"], width = self.calls, max(map(len, groups))
        lines = [f"{'':{width}}  calls  launches         MB" + "  least us" * bool(self.peak_bytes_per_second)]
        for name, calls in groups.items():
            part = Step(calls, self.peak_bytes_per_second)
            time = "" if part.seconds is None else f"{part.seconds * 1e6:10.1f}"
            lines.append(f"{name:{width}}{len(calls):7}{part.launches:10}{part.bytes / 1e6:11.2f}{time}")
        return "\n".join(lines)
