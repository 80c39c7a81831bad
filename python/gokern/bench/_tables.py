"""A report's text and HTML forms."""

import html
import math
from collections.abc import Callable, Sequence

from ._arithmetic import FLOAT32
from ._rows import Results, Row

_ALARMS = ("wrong", "impossible", "hidden")
_RED = "color:#d1242f;font-weight:bold"
_CELL = "padding:2px 8px;white-space:nowrap"
_FAINT = "opacity:0.7"


def figure(value: float | None) -> str:
    """Return a number to at least three significant digits, without an exponent."""
    if value is None:
        return ""
    decimals = max(2 - math.floor(math.log10(value)), 1 if value < 1000 else 0) if value > 0 else 0
    return f"{value:.{decimals}f}"


def size_label(size: object) -> str:
    return "x".join(map(str, size)) if isinstance(size, tuple) else str(size)


def align(lines: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """Return cells as lines of text, in columns that are right-aligned but for those in `left`."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = ["<" if index in left else ">" for index in range(len(widths))]
    return ["  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in lines]


def _columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Return the cells under each heading, leaving out columns that would be empty."""
    firsts = {repr(row.size): row for row in reversed(rows)}

    def speed(row: Row) -> str:
        return f"{firsts[repr(row.size)].device_us / row.device_us:.2f}x" if len(rows) > len(firsts) else ""

    def result(row: Row) -> str:
        if row.correct is None:
            return ""
        return "WRONG" if not row.correct else "reference" if row is firsts[repr(row.size)] else "ok"

    cells: dict[str, Callable[[Row], str]] = {
        "size": lambda row: "" if row.size is None else size_label(row.size),
        "name": lambda row: row.name,
        "check": result,
        "device us": lambda row: figure(row.device_us) if row.clock == "events" else "",
        "call us": lambda row: figure(row.call_us),
        "spread": lambda row: f"{row.spread:.1%}",
        "speed": speed,
        "GB/s": lambda row: figure(row.gb_per_s),
        "TFLOP/s": lambda row: figure(row.tflop_per_s or None),
        "of limit": lambda row: "" if row.share is None else f"{row.share:.0%}",
        "units": lambda row: (row.limited_by == "arithmetic" and row.units) or "",
        "clock": lambda row: row.clock,
        "flags": lambda row: " ".join(row.flags),
    }
    if any(row.clock == "none" for row in rows):
        cells = {heading: cells[heading] for heading in ("size", "name", "check", "flags")}
    columns = {heading: [cell(row) for row in rows] for heading, cell in cells.items()}
    return {heading: column for heading, column in columns.items() if any(column)}


_WORDS = ("size", "name", "check", "units", "clock", "flags")


def _remarks(rows: Sequence[Row]) -> list[tuple[str, bool]]:
    """Return the verdicts and the flags' explanations, each said once, and whether each is alarming."""
    said: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        for flag, text in [("", row.verdict), *row.flags.items()]:
            if text:
                said.setdefault((flag, text), []).append(row)
    remarks = []
    for (flag, text), subjects in sorted(said.items(), key=lambda item: (item[0][0] not in _ALARMS, bool(item[0][0]))):
        parts = (f"[{flag}] " if flag else "", _who(subjects, rows), text)
        remarks.append(("".join(parts), flag in _ALARMS))
    return remarks


def _who(subjects: Sequence[Row], rows: Sequence[Row]) -> str:
    if len(subjects) == len(rows):
        return "all: " if len(rows) > 1 else ""
    sizes: dict[str, list[str]] = {}
    for row in subjects:
        sizes.setdefault(row.name, []).append(size_label(row.size))
    names: dict[str, list[str]] = {}
    for name, labels in sizes.items():
        always = len(labels) == sum(row.name == name for row in rows)
        names.setdefault("" if always else f" at {', '.join(labels)}", []).append(_quoted(name))
    return "; ".join(", ".join(group) + where for where, group in names.items()) + ": "


def _quoted(name: str) -> str:
    """Quote a name that holds any of the marks which separate a remark's parts."""
    return f'"{name}"' if set(name) & set(",;:") else name


def roofs(reports: Sequence[Results]) -> dict[str, float]:
    """Return the ceilings of float32 and of the units that any row is held to, the slowest first."""
    found = {FLOAT32: plain} if (plain := reports[0].ceiling_tflop_per_s) else {}
    rows = [row for report in reports for row in report.rows]
    found |= {row.units: row.ceiling_tflop_per_s for row in rows if row.units and row.ceiling_tflop_per_s}
    return dict(sorted(found.items(), key=lambda item: item[1]))


def ceilings_line(reports: Sequence[Results]) -> str:
    arithmetic = ", ".join(f"{figure(rate)} TFLOP/s ({units})" for units, rate in roofs(reports).items())
    return f"measured ceilings: {figure(reports[0].ceiling_gb_per_s)} GB/s, {arithmetic or 'arithmetic not measured'}"


def _footer(report: Results) -> str:
    parts = [report.device] + [f"{report.cache} cache"] * (report.rows[0].clock != "none")
    return "; ".join([*parts, ceilings_line([report])] if report.ceiling_gb_per_s else parts)


def as_text(report: Results, *, footer: bool = True) -> str:
    columns = _columns(report.rows)
    left = [index for index, heading in enumerate(columns) if heading in _WORDS]
    lines = align([list(columns), *zip(*columns.values(), strict=True)], left)
    lines += [text for text, _ in _remarks(report.rows)] + [_footer(report)] * footer
    return "\n".join([report.title, *(f"  {line}" for line in lines)] if report.title else lines)


def as_html(report: Results) -> str:
    columns = _columns(report.rows)

    def cell(tag: str, heading: str, text: str, style: str = "") -> str:
        side = "left" if heading in _WORDS else "right"
        return f'<{tag} style="text-align:{side};{_CELL};{style}">{html.escape(text)}</{tag}>'

    lines = ["".join(cell("th", heading, heading.replace(" us", " µs")) for heading in columns)]
    for index, row in enumerate(report.rows):
        alarmed = any(flag in _ALARMS for flag in row.flags)
        styles = {heading: _RED if alarmed else "" for heading in ("name", "check", "flags")}
        lines.append("".join(cell("td", key, column[index], styles.get(key, "")) for key, column in columns.items()))
    head, *body = (f"<tr>{line}</tr>" for line in lines)
    notes = [(text, _RED if alarming else "") for text, alarming in _remarks(report.rows)] + [(_footer(report), _FAINT)]
    return (
        f"<div><b>{html.escape(report.title)}</b>"
        '<table style="font-variant-numeric:tabular-nums;margin:4px 0">'
        f"<thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
        + "".join(f'<div style="font-size:90%;{style}">{html.escape(text)}</div>' for text, style in notes)
        + "</div>"
    )
