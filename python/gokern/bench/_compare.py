"""Comparisons: check, time in interleaved rounds, report."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._runtime._operand import CPU, is_simulated
from .._runtime._progress import Progress
from .._runtime._streams import handle_of
from . import _check, _machine, _nvml, _timing
from ._audit import Audit
from ._clock import clock_for, watch_simulator
from ._contender import Arguments, Contender
from ._copies import Copier, restoring
from ._differences import Tolerance
from ._report import Report
from ._rows import ASK_FOR_WORK, Row, Workload, make_row, untimed_row
from ._settings import keeping_random_state
from ._tables import size_label

_BRIEF_ROUNDS, _BRIEF_PACE = 3, 1 / 8


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `compare`."""

    bytes: float | None = None
    flops: float | None = None
    cache: str = "cold"
    check: bool = True
    rtol: float | None = None
    atol: float | None = None
    stream: Any = None
    tf32: bool = False  #: no keyword: float32 operands are known to be allowed TF32
    audit: bool = False  #: no keyword: look for cheats too, as the suite need not
    brief: bool = False  #: no keyword: few and short rounds, to sift many contenders

    def __post_init__(self) -> None:
        if self.cache not in ("cold", "warm"):
            raise ValueError(f'bench: cache is {self.cache!r}, but must be "cold" or "warm"')
        for name in ("bytes", "flops", "rtol", "atol"):
            if (value := getattr(self, name)) is None:
                continue
            if not isinstance(value, numbers.Real):
                raise TypeError(f"bench: {name} is {value!r}, but must be a number")
            if not 0 <= float(value) < math.inf:
                raise ValueError(f"bench: {name} is {value}, but must be finite and not negative")
            object.__setattr__(self, name, int(value) if isinstance(value, numbers.Integral) else float(value))


def compare(
    fns: Mapping[str, Callable[..., Any]],
    /,
    *args: Any,
    out: Any = None,
    bytes: float | None = None,
    flops: float | None = None,
    cache: str = "cold",
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    stream: Any = None,
) -> Report:
    """Check each function's result against the first's, then time them in interleaved rounds.

    Each is called as `fn(*args)`, or `fn(*args, out=out)`, on copies: the caller's arrays are never changed. One that
    returns None is judged by `out`, or else by what it did to its arguments.

    `bytes` and `flops` are what one call moves and computes; they give the rates and the verdict. `cache="cold"`
    rotates enough copies to keep the data out of L2, and "warm" reuses one. An element passes within
    `atol + rtol * abs(first's)`. The default `rtol` depends on the type, and the default `atol` is that times the
    typical magnitude of the element's row and column. A write outside any argument is wrong too, and so is
    a function that changes an input, replays an earlier result, is right only at first or leaves work to a thread.
    `stream` is as for `run_benchmark`.
    """
    options = Options(bytes, flops, cache, check, rtol, atol, stream, audit=True)
    return race(_contenders(fns), Arguments(args, {}, out), options)


def sweep(
    fns: Mapping[str, Callable[..., Any]],
    make_args: Callable[[Any], Any],
    sizes: Iterable[Any],
    *,
    out: Callable[[Any], Any] | None = None,
    bytes: Callable[[Any], float] | float | None = None,
    flops: Callable[[Any], float] | float | None = None,
    cache: str = "cold",
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    stream: Any = None,
) -> Report:
    """Run `compare` at each size, and return one report.

    `make_args(size)` returns a tuple of arguments, or the only one. `out`, `bytes` and `flops` are functions of the
    size too.
    """
    contenders, sizes = _contenders(fns), list(sizes)
    if not sizes:
        raise ValueError("sweep: sizes is empty")
    if not callable(make_args) or not (out is None or callable(out)):
        raise TypeError("sweep: make_args and out must be functions of the size")

    def at(size: Any) -> Report:
        work = [amount(size) if callable(amount) else amount for amount in (bytes, flops)]
        options = Options(work[0], work[1], cache, check, rtol, atol, stream, audit=True)
        args = make_args(size)
        shared = Arguments(args if isinstance(args, tuple) else (args,), {}, out and out(size))
        return race(contenders, shared, options, quiet=True)

    rows = []
    with Progress(len(sizes)) as progress:
        for done, size in enumerate(sizes):
            progress.show(done, size_label(size))
            report = at(size)
            rows += [dataclasses.replace(row, size=size) for row in report.rows]
    return dataclasses.replace(report, rows=rows)


def gpu_time(fn: Callable[[], Any], /, name: str | None = None) -> Report:
    """Time one callable that takes no arguments, as `compare` would. This is what `%gpu_time` does."""
    report = compare({name or str(getattr(fn, "__name__", "call")): fn}, cache="warm", check=False)
    # Neither keyword can be given here.
    rows = [dataclasses.replace(row, verdict="") if row.verdict == ASK_FOR_WORK else row for row in report.rows]
    return dataclasses.replace(report, rows=rows)


def _contenders(fns: Mapping[str, Callable[..., Any]]) -> list[Contender]:
    if not isinstance(fns, Mapping):
        raise TypeError(f'bench: the functions are a {type(fns).__name__}, but must be like {{"name": function}}')
    if not fns:
        raise ValueError("bench: there are no functions to compare")
    for name, fn in fns.items():
        if not callable(fn):
            raise TypeError(f"bench: {name!r} is of type {type(fn).__name__}, but must be callable")
    return [Contender(str(name), fn) for name, fn in fns.items()]


@keeping_random_state()
def race(
    contenders: Sequence[Contender],
    shared: Arguments,
    options: Options,
    title: str = "",
    *,
    tolerance: Tolerance | None = None,
    quiet: bool = False,
) -> Report:
    """Check and time the contenders. A `tolerance` replaces that of the options."""
    stream = None if options.stream is None else handle_of(options.stream, "bench")
    clock_for(shared, None, stream).settle()  # the arguments are copied as bytes, behind no stream but their own
    findings = [_check.Finding(None, {})] * len(contenders)
    simulated, tolerance = watch_simulator(), tolerance or Tolerance(options.rtol, options.atol)
    audit = Audit(contenders[0], shared, stream, tolerance) if options.check and options.audit else None
    if audit:
        findings = [audit.judge.of_the_first(compared=len(contenders) > 1), *map(audit.finding, contenders[1:])]
    elif options.check:
        checked = [contender for contender in contenders if contender.checked]
        found = iter(_check.check(checked, shared, stream, tolerance))
        findings = [next(found) if each.checked else none for each, none in zip(contenders, findings, strict=True)]
    report = timed(contenders, findings, shared, options, title, simulated, quiet=quiet)
    if audit:
        others = zip(contenders[1:], report.rows[1:], strict=True)
        report.rows[1:] = [with_finding(row, audit.later(contender)) for contender, row in others]
    return report


def with_finding(row: Row, finding: _check.Finding | None) -> Row:
    return dataclasses.replace(row, correct=finding.correct, flags=finding.flags | row.flags) if finding else row


def timed(
    contenders: Sequence[Contender],
    findings: Sequence[_check.Finding],
    shared: Arguments,
    options: Options,
    title: str,
    simulated: Callable[[], bool],
    *,
    quiet: bool,
) -> Report:
    """Time contenders that have been checked."""
    stream = None if options.stream is None else handle_of(options.stream, "bench")
    rounds, pace = (_BRIEF_ROUNDS, _BRIEF_PACE) if options.brief else (_timing.ROUNDS, 1)
    copier = Copier(shared)
    device = max(copier.devices, default=CPU)
    rows = [untimed_row(contender.name, finding) for contender, finding in zip(contenders, findings, strict=True)]
    untimed = Report(rows, title, "the simulator", options.cache, None, None)
    if simulated() or is_simulated(device):
        return untimed
    target = _machine.cold_bytes(device) if options.cache == "cold" and copier.nbytes else 0
    rotation = _timing.Rotation(copier.enough_for(target), target)
    with restoring(shared), Progress(rounds) as progress:
        runners = [
            _timing.Runner(contender, rotation, stream, pace=pace, hidden="hidden" in finding.flags)
            for contender, finding in zip(contenders, findings, strict=True)
        ]
        if simulated():
            return untimed
        gpus, throttled = {runner.clock.device for runner in runners} - {CPU}, set[str]()
        for done, _ in enumerate(_timing.rounds(runners, rounds), 1):
            throttled.update(*map(_nvml.throttled_by, gpus))
            if not quiet:
                progress.show(done, "rounds")
    timings = [runner.timing() for runner in runners]
    rotated_bytes = copier.nbytes * len(rotation.copies)
    del runners, rotation  # measuring the ceilings takes memory too

    if not copier.nbytes:  # closures show where they work only by their timing
        device = max(timing.device_used for timing in timings)
    machine = _machine.machine(device)
    ceilings = _machine.ceilings(device) if options.bytes or options.flops else None
    work = Workload(options.bytes, options.flops, rotated_bytes, device, machine, ceilings, options.tf32)
    rows = [
        make_row(contender.name, finding, timing, work, throttled)
        for contender, finding, timing in zip(contenders, findings, timings, strict=True)
    ]
    name = machine.name if device != CPU or not gpus else f"host memory, beside {_machine.machine(max(gpus)).name}"
    return Report(rows, title, name, options.cache, *(ceilings or (None, None)))
