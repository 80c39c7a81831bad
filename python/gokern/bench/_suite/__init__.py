"""The suite behind `python -m gokern bench`. A family is a function that lists its jobs."""

import contextlib
import functools
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from ..._runtime import _ahead
from ..._runtime._operand import device_name
from ..._runtime._progress import Progress
from .. import _info
from .._records import RECORDS
from .._settings import compiling
from .._tables import align, ceilings_line
from . import (
    add_table,
    backward,
    decoder,
    drawn,
    forward,
    host,
    model,
    overhead,
    precompile,
    sampled,
    simulator,
    stalls,
    startup,
    training,
    workbench,
)
from .harness import Bench, Job, Section

_OF_OPERATIONS = [
    "streaming",
    "rows",
    "backward",
    "matmul",
    "quantized",
    "projections",
    "attention",
    "conv",
    "loss",
    "fft",
    "algorithms",
]
_OF_THE_REST = ["add", "overhead", "host", "startup", "workbench", "simulator", "model", "decoder", "sampled"]
_OF_THE_REST += ["forward", "forward-eager", "training", "stalls", "drawn"]
_NEW = [family for record in RECORDS.values() for family in record.cases if family not in _OF_THE_REST]

#: Each family, with the function that lists its jobs. Most are just the cases that the records list under its name.
FAMILIES: dict[str, Callable[[Bench], list[Job]]] = {
    family: functools.partial(Bench.jobs, family=family) for family in _OF_OPERATIONS + _NEW + _OF_THE_REST
}
FAMILIES |= {
    "backward": backward.jobs,
    "add": add_table.jobs,
    "overhead": overhead.jobs,
    "host": host.jobs,
    "startup": startup.jobs,
    "workbench": workbench.jobs,
    "simulator": simulator.jobs,
    "model": model.jobs,
    "decoder": decoder.jobs,
    "sampled": sampled.jobs,
    "forward": forward.jobs,
    "forward-eager": functools.partial(forward.jobs, compiled=False),
    "training": training.jobs,
    "stalls": stalls.jobs,
    "drawn": drawn.jobs,
}
_SLOW = "simulator", "model", "decoder", "sampled", "forward", "forward-eager", "training", "stalls", "drawn"
_USUAL = [family for family in FAMILIES if family not in _SLOW]
_CLIFF, _WORST_SHOWN = 0.8, 20

_GPU_METHOD = """\
Device time is between two events around calls that wait behind a delay kernel, so the host's time is left out.
Call time is a plain loop's. Both are medians of 9 interleaved rounds; cold runs rotate the data out of L2.
From Hopper on, dependent launch lets a gokern kernel start while the one before it drains. Back-to-back calls gain
a microsecond or two from that, which the peers do not; a lone call gains nothing."""
_CPU_METHOD = """\
No GPU is in use, so this times the CPU back end on the wall clock, at small sizes.
Times are medians of 9 interleaved rounds; cold runs rotate the data out of the CPU's cache."""


def run(
    families: Sequence[str],
    *,
    only: Sequence[str] = (),
    quick: bool = False,
    json_file: TextIO | None = None,
    seed: int | None = None,
) -> bool:
    """Print the families' tables and a summary, and return whether every job ran and gave right results.

    `only` keeps the jobs whose title contains any of its texts.
    """
    # Kernels for other lengths would compile during the timings, and take longer than they.
    with compiling(), _ahead.suspended(), contextlib.closing(Bench(quick, seed)) as bench:
        return _run(bench, families, only, json_file)


def _run(bench: Bench, families: Sequence[str], only: Sequence[str], json_file: TextIO | None) -> bool:
    facts = _info.gather()
    quick_families = ["streaming", "overhead"] if bench.frameworks else ["streaming"]
    families = list(dict.fromkeys(families or (quick_families if bench.quick else _USUAL)))
    jobs = [(family, job) for family in families for job in FAMILIES[family](bench)]
    for text in only:
        if not any(text in job.title for _, job in jobs):
            print(f"no title contains {text!r} among:", *(job.title for _, job in jobs), sep="\n  ", file=sys.stderr)
            return False
    jobs = [(family, job) for family, job in jobs if not only or any(text in job.title for text in only)]
    print(bench.describe(), _GPU_METHOD if bench.on_gpu else _CPU_METHOD, sep="\n", flush=True)
    if "drawn" in families:
        print(f"The calls are drawn with --seed {bench.seed}.", flush=True)
    done: list[tuple[str, str, Section]] = []
    try:
        with Progress(len(jobs)) as progress:
            precompile.fill_cache([job.compiled for _, job in jobs if job.compiled], device_name(bench.device))
            if len(warmings := [job.warming for _, job in jobs if job.warming]) > 1:
                precompile.run_apart(warmings)
            precompile.in_threads([job.explaining for _, job in jobs if job.explaining])
            for family, job in jobs:
                progress.show(len(done), job.title)
                began = time.perf_counter()
                section = _attempt(job)
                section.data["seconds"] = time.perf_counter() - began
                progress.clear()
                print(f"\n{section.text}", flush=True)
                done.append((family, job.title, section))
    finally:  # what was measured before a Ctrl-C is worth keeping
        if json_file is not None:
            if json_file.seekable() and json_file.tell():
                json_file.truncate(0)
            json.dump({"machine": facts, "results": [_record(*entry) for entry in done]}, json_file, indent=2)
    _summarise([section for _, _, section in done], bench)
    failed = [title for _, title, section in done if not section.correct]
    if failed:
        print(f"\nWRONG or failed: {'; '.join(failed)}", file=sys.stderr)
    return not failed


def _attempt(job: Job) -> Section:
    try:
        return job.run()
    except Exception as error:  # one case that runs out of memory should not cost the rest
        return Section(f"{job.title}\n{traceback.format_exc()}", {"error": repr(error)}, False, [])


def _record(family: str, title: str, section: Section) -> dict[str, Any]:
    ratios = [ratio._asdict() | {"ratio": ratio.value} for ratio in section.ratios]
    return {"family": family, "title": title, "correct": section.correct, "ratios": ratios} | section.data


def _summarise(sections: list[Section], bench: Bench) -> None:
    ratios = [ratio for section in sections for ratio in section.ratios]
    if ratios:
        heading = ["case", "gokern us", "best peer", "peer us", "gokern's speed"]
        print("", *align([heading, *(ratio.cells() for ratio in ratios)], left=(0, 2)), sep="\n")
    if len(values := [ratio.value for ratio in ratios]) > 1:
        mean, losses = statistics.geometric_mean(values), sum(value < 1 for value in values)
        print(f"geometric mean {mean:.3f}x; {losses} of {len(values)} are under 1x; the worst is {min(values):.3f}x")
        worst = sorted((ratio for ratio in ratios if ratio.value < _CLIFF), key=lambda ratio: ratio.value)
        if worst:
            lines = align([ratio.cells() for ratio in worst[:_WORST_SHOWN]], left=(0, 2))
            print(f"{len(worst)} are under {_CLIFF}x, the worst first:", *lines, sep="\n")
    if bench.measured:
        print(ceilings_line(bench.measured))
