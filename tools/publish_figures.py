"""Writes the tables of docs/performance.md from one run of the benchmark on an H100.

    python -m gokern bench FAMILY ... --json run.json
    python tools/publish_figures.py run.json

It rewrites the text between `measured: FORM FAMILY ...` and `end` comments, where the run has all those families.
FORM is `cases`, `mean` or `worst`. After the families, `/PATTERN/` keeps the cases whose titles match.
"""

import argparse
import json
import pathlib
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

PAGE = pathlib.Path(__file__).resolve().parents[1] / "docs" / "performance.md"
_REGION = re.compile(r"(<!-- measured: (\w+) ([\w -]+?)(?: /(.*)/)? -->\n)(?s:.*?)(<!-- end -->)")
_CLIFF, _WORST_SHOWN = 0.8, 10

Case = dict[str, Any]  # a ratio of the JSON file, and gokern's row of its report if it has one


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}" if value >= 100 else f"{value:.3g}"


def _rate(case: Case) -> str:
    if case.get("limited_by") == "arithmetic":
        return f"{_figure(case['tflop_per_s'])} TFLOP/s"
    return f"{case['gb_per_s'] / 1e3:.2f} TB/s" if case.get("limited_by") == "bandwidth" else ""


def _cases(cases: Sequence[Case]) -> str:
    rows = [
        f"| {case['case']} | {_figure(case['gokern_us'])} | {_rate(case)} | {case['peer']} | {case['ratio']:.2f} |\n"
        for case in cases
    ]
    return "| Case | gokern µs | Rate | Peer | Ratio |\n|---|---|---|---|---|\n" + "".join(rows)


def _mean(cases: Sequence[Case]) -> str:
    ratios = [case["ratio"] for case in cases]
    mean, low = statistics.geometric_mean(ratios), sum(ratio < _CLIFF for ratio in ratios)
    return (
        f"Over {len(ratios)} cases, the geometric mean is {mean:.2f}× the best peer's speed. "
        f"Under {_CLIFF}× are {low}, and the worst is {min(ratios):.2f}×.\n"
    )


def _worst(cases: Sequence[Case]) -> str:
    return f"{_mean(cases)}\n{_cases(sorted(cases, key=lambda case: case['ratio'])[:_WORST_SHOWN])}"


_FORMS: dict[str, Callable[[Sequence[Case]], str]] = {"cases": _cases, "mean": _mean, "worst": _worst}


def published(page: str, run: dict[str, Any]) -> str:
    """Return the page with a run's figures. Raise ValueError if they are not fit to publish."""
    if not any("H100" in gpu["name"] for gpu in run["machine"]["gpus"]):
        raise ValueError("the run is not from an H100")
    if failed := [result["title"] for result in run["results"] if not result["correct"]]:
        raise ValueError(f"these were wrong or failed: {'; '.join(failed)}")

    def rewrite(region: re.Match[str]) -> str:
        opening, form, families, pattern, closing = region.groups()
        results = [result for result in run["results"] if result["family"] in families.split()]
        if {result["family"] for result in results} != set(families.split()):
            return region[0]
        cases = [
            result.get("report", {"rows": [{}]})["rows"][-1] | ratio
            for result in results
            for ratio in result["ratios"]
            if re.search(pattern or "", ratio["case"])
        ]
        if not cases:
            raise ValueError(f"the run has no case for {opening.strip()}")
        return opening + _FORMS[form](cases) + closing

    return _REGION.sub(rewrite, page)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=pathlib.Path)
    run = parser.parse_args(argv).run
    try:
        PAGE.write_text(published(PAGE.read_text("utf-8"), json.loads(run.read_bytes())), "utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"{run}: {error}")


if __name__ == "__main__":
    main()
