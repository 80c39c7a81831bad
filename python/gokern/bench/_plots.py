"""A report's pictures."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

from ._clock import NO_TIMINGS
from ._rows import Results, Row
from ._tables import figure, roofs, size_label

_BLUE, _RED, _GRAY = "#2f6fb3", "#d1242f", "#57606a"
_MARKERS = "osD^vP*"
_DASHES = "--", ":", "-."
_WIDE_RANGE = 30  # beyond this ratio, a linear axis hides the small values
_MARKER_POINTS = 8


def _axes(report: Results, ax: Any, height: float) -> Any:
    if any(row.clock == "none" for row in report.rows):
        raise ValueError(f"plot: {NO_TIMINGS}")
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plots need matplotlib: pip install matplotlib") from error
        ax = pyplot.subplots(figsize=(8, height), layout="constrained")[1]
    ax.set_title(_literal(f"{report.title}\n{report.device}, {report.cache} cache".strip()), loc="left", fontsize=10)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads what is between dollars as a formula


def _series(report: Results) -> list[tuple[str, list[Row], dict[str, Any]]]:
    """Return each contender's label, rows and style. Markers are hollow, because close rivals coincide."""
    grouped: dict[str, list[Row]] = {}
    for row in report.rows:
        grouped.setdefault(row.name, []).append(row)
    return [
        (
            _literal(name) + " (wrong)" * any(row.correct is False for row in rows),
            rows,
            {"marker": _MARKERS[index % len(_MARKERS)], "markerfacecolor": "none", "markeredgewidth": 1.5},
        )
        for index, (name, rows) in enumerate(grouped.items())
    ]


def _legend(ax: Any, lines: list[Any]) -> None:
    # Labels are passed by hand, since matplotlib would drop any that start with an underscore.
    ax.legend(lines, [line.get_label() for line in lines], frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _counts_flops(rows: Sequence[Row]) -> bool:
    """Return whether TFLOP/s says more of these rows than GB/s does."""
    return all(row.tflop_per_s for row in rows) and any(row.limited_by == "arithmetic" or not row.bytes for row in rows)


def _held_to(report: Results) -> dict[str, float]:
    return {units: rate for units, rate in roofs([report]).items() if any(row.units == units for row in report.rows)}


def bars(report: Results, ax: Any) -> Any:
    rows = report.rows
    ax = _axes(report, ax, 1.5 + 0.4 * len(rows))
    places, times = range(len(rows)), [row.device_us for row in rows]
    ax.barh(places, times, 0.6, color=[_RED if row.correct is False else _BLUE for row in rows])
    timed = [(row.call_us, place) for place, row in enumerate(rows) if row.clock == "events"]
    if timed:
        ax.plot(*zip(*timed, strict=True), "|", color="black", markersize=16, label="per call")
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9, borderaxespad=0, handletextpad=0)
    ends = [max(row.device_us, row.call_us) for row in rows]
    field, unit = ("tflop_per_s", "TFLOP/s") if _counts_flops(rows) else ("gb_per_s", "GB/s")
    for place, row in enumerate(rows):
        rate = getattr(row, field)
        words = [f"{figure(row.device_us)} µs"] + [f"{figure(rate)} {unit}"] * bool(rate)
        words += [f"{figure(row.call_us)} µs a call"] * (row.call_us > 1.05 * row.device_us)
        words += ["wall clock"] * (bool(timed) and row.clock == "wall") + ["WRONG"] * (row.correct is False)
        ax.annotate(", ".join(words), (ends[place], place), (6, 0), textcoords="offset points", va="center", fontsize=9)
    if max(ends) > _WIDE_RANGE * min(times):
        ax.set_xscale("log")
        ax.set_xlim(min(times) / 2, max(ends) * (2 * max(ends) / min(times)) ** 0.6)
    else:
        ax.set_xlim(0, 1.8 * max(ends))
    ax.set_yticks(places, [_literal(row.name) for row in rows])
    ax.invert_yaxis()
    ax.set_xlabel(f"{'device' if timed else 'wall-clock'} time, µs (less is better)")
    return ax


def lines(report: Results, ax: Any) -> Any:
    """Draw a sweep as the rate that comes nearer to its ceiling, or as time if there are no rates."""
    ax, rows = _axes(report, ax, 4.2), report.rows
    field, label, ceilings = "device_us", "time, µs (less is better)", {}
    if _counts_flops(rows):
        field, label, ceilings = "tflop_per_s", "TFLOP/s", _held_to(report)
    elif all(row.gb_per_s for row in rows):
        field, label = "gb_per_s", "GB/s"
        ceilings = {"bandwidth": report.ceiling_gb_per_s} if report.ceiling_gb_per_s else {}
    labels = list(dict.fromkeys(size_label(row.size) for row in rows))
    numeric = all(isinstance(row.size, numbers.Real) and float(row.size) > 0 for row in rows)
    drawn = []
    for name, own, style in _series(report):
        places = [row.size if numeric else labels.index(size_label(row.size)) for row in own]
        drawn += ax.plot(places, [getattr(row, field) for row in own], label=name, **style)
    for (name, ceiling), dashes in zip(reversed(ceilings.items()), itertools.cycle(_DASHES)):
        drawn.append(ax.axhline(ceiling, color=_GRAY, linestyle=dashes, linewidth=1, label=f"{name}, measured"))
    if not numeric:
        ax.set_xticks(range(len(labels)), map(_literal, labels), rotation=30, ha="right")
    elif max(row.size for row in rows) >= 8 * min(row.size for row in rows):
        ax.set_xscale("log", base=2)
    if field == "device_us":
        ax.set_yscale("log")
    else:
        ax.set_ylim(bottom=0)
    ax.set(xlabel="size", ylabel=label)
    ax.grid(alpha=0.3)
    _legend(ax, drawn)
    return ax


def roofline(report: Results, ax: Any) -> Any:
    if not all(row.bytes and row.flops for row in report.rows):
        raise ValueError("roofline: it needs both bytes= and flops= of the comparison, above zero")
    if not report.ceiling_gb_per_s:
        raise ValueError("roofline: there was not enough free memory to measure the ceilings")
    ax = _axes(report, ax, 4.6)
    slope, flats = report.ceiling_gb_per_s / 1e3, roofs([report])

    def intensity(row: Row) -> float:
        return (row.flops or 0) / (row.bytes or 1)

    marks = [intensity(row) for row in report.rows] + [roof / slope for roof in flats.values()]
    left, right = min(marks) / 4, max(marks) * 8
    ridge = max(flats.values()) / slope if flats else right
    name = f"bandwidth, measured:\n{figure(report.ceiling_gb_per_s)} GB/s"
    drawn = ax.plot([left, ridge], [left * slope, ridge * slope], color=_GRAY, label=name)
    for (units, roof), dashes in zip(reversed(flats.items()), itertools.cycle(_DASHES)):
        name = f"{units}, measured:\n{figure(roof)} TFLOP/s"
        drawn += ax.plot([roof / slope, right], [roof, roof], color=_GRAY, linestyle=dashes, label=name)
    if not flats:
        drawn += ax.plot([], [], linestyle="none", label="arithmetic is not\nmeasured on a CPU")
    markers = []
    for name, own, style in _series(report):
        if len(own) == 1 and own[0].share is not None:
            name += f", {own[0].share:.0%}"
        points = [intensity(row) for row in own], [row.tflop_per_s for row in own]
        markers += ax.plot(*points, linestyle="none", markersize=_MARKER_POINTS, label=name, clip_on=False, **style)
    ax.set(xscale="log", yscale="log", xlim=(left, right), xlabel="FLOPs per byte", ylabel="TFLOP/s")
    _set_apart(ax, markers)
    from matplotlib import ticker

    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())
    ax.grid(alpha=0.3)
    _legend(ax, drawn + markers)
    return ax


def _set_apart(ax: Any, series: list[Any]) -> None:
    """Move markers that would hide earlier ones to the right, each with a line back to its true place."""
    from matplotlib import transforms

    ax.get_ylim()  # which applies any pending autoscaling
    room, taken = 1.6 * _MARKER_POINTS, list[tuple[float, float]]()
    for line in series:
        # In points. The legend will take up to a third of the width.
        places = ax.transData.transform(line.get_xydata()) * 72 / ax.figure.dpi * (2 / 3, 1)
        shift = 0.0
        while any(math.dist((x + shift, y), other) < 0.99 * room for x, y in places for other in taken):
            shift += room
        taken += [(x + shift, y) for x, y in places]
        if shift:
            line.set_transform(transforms.offset_copy(ax.transData, ax.figure, x=shift, units="points"))
            line.set_in_layout(False)
            leader = {"arrowstyle": "-", "color": line.get_color(), "linewidth": 0.6, "shrinkA": 5, "shrinkB": 0}
            for place in line.get_xydata():
                ax.annotate("", place, (shift, 0), textcoords="offset points", arrowprops=leader)


def settings(report: Results, timed: Sequence[tuple[dict[str, Any], Row]], reference: Row | None, ax: Any) -> Any:
    """Draw each setting's time once above each of its values. `timed` is in order, the best first."""
    ax = _axes(report, ax, 4.2)
    if not timed:
        raise ValueError("plot: no setting is correct")
    columns = [(name, word) for name in timed[0][0] for word in _in_order([each.get(name) for each, _ in timed])]
    names = list(timed[0][0])
    places = {column: place + 0.7 * names.index(column[0]) for place, column in enumerate(columns)}

    def draw(some: Sequence[tuple[dict[str, Any], Row]], spread: float, **style: Any) -> Any:
        xs = [
            places[n, str(each.get(n))] + spread * (i * 0.618 % 1 - 0.5)
            for i, (each, _) in enumerate(some)
            for n in names
        ]
        return ax.plot(xs, [row.device_us for _, row in some for _ in names], linestyle="none", **style)

    drawn = draw(timed, 0.5, marker="o", markersize=4, alpha=0.5, color=_BLUE, label="a setting")
    label = f"best, {figure(timed[0][1].device_us)} µs:\n" + _literal(timed[0][1].name).replace(", ", "\n")
    drawn += draw(timed[:1], 0, marker="*", markersize=12, color="#e08a00", label=label)
    if reference:
        drawn.append(ax.axhline(reference.device_us, color=_GRAY, linestyle="--", linewidth=1, label="reference"))
    ax.set_xticks(list(places.values()), [_literal(word) for _, word in columns])
    for name in names:
        own = [place for column, place in places.items() if column[0] == name]
        where = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points", "ha": "center"}
        ax.annotate(_literal(name), (sum(own) / len(own), 0), (0, -32), **where)
    times = [row.device_us for _, row in timed] + ([reference.device_us] if reference else [])
    if max(times) > 10 * min(times):
        ax.set_yscale("log")
    else:
        ax.set_ylim(0, 1.08 * max(times))
    ax.set_ylabel("time, µs (less is better)")
    ax.grid(axis="y", alpha=0.3)
    _legend(ax, drawn)
    return ax


def _in_order(values: list[Any]) -> list[str]:
    ordered = sorted(values) if all(isinstance(value, numbers.Real) for value in values) else sorted(values, key=str)
    return list(dict.fromkeys(map(str, ordered)))
