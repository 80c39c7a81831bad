"""Tuning: compile every setting side by side, check each, time all briefly and the fastest in full."""

import collections
import concurrent.futures
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gokern as gk

from .._runtime._errors import CudaError
from .._runtime._operand import CPU, is_simulated
from .._runtime._progress import Progress
from .._runtime._streams import handle_of
from .._user import _compiling
from . import _machine, _store
from ._arrays import labelled
from ._audit import Audit
from ._check import Finding
from ._clock import clock_for, watch_simulator
from ._compare import Options, timed, with_finding
from ._contender import Arguments, Contender
from ._copies import Copier, restoring
from ._differences import Tolerance
from ._fingerprint import digest
from ._report import Report
from ._rows import Row, untimed_row
from ._settings import keeping_random_state
from ._tuning import Tuning

Setting = dict[str, Any]
Space = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

_HEAT = 8  # settings that are timed together, each of which holds on to its results
_FINALISTS = 5
_REFERENCE = "reference"
_FORMAT = 1  # of what is stored


def tune(
    fn: Callable[..., Any],
    /,
    *args: Any,
    space: Space,
    reference: Callable[..., Any] | None = None,
    where: Callable[..., Any] | None = None,
    out: Any = None,
    bytes: float | None = None,
    flops: float | None = None,
    cache: str = "cold",
    rtol: float | None = None,
    atol: float | None = None,
    stream: Any = None,
    reuse: bool = True,
) -> Tuning:
    """Run `compare` over `fn(*args, **setting)`. The report's `best` is the fastest correct setting.

    `space` gives the values of each name, whose combinations are the settings, or is a list of settings.
    `where(**setting)` says which to try. Each is checked against `reference(*args)`, or else against the first that
    runs. One that fails to compile or launch is reported and skipped. The kernels that `fn` makes or defines are
    compiled in parallel. Timings are kept on disk for each setting; `reuse=False` takes them again.
    """
    options = Options(bytes, flops, cache, True, rtol, atol, stream)
    return search(fn, Arguments(args, {}, out), settings_of(space, where), reference, options, reuse=reuse)


def settings_of(space: Space, where: Callable[..., Any] | None) -> list[Setting]:
    if isinstance(space, Mapping):
        for name, values in space.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise TypeError(f"tune: space[{name!r}] is {values!r}, but must be a list of values")
        space = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
    listed = list(space) if isinstance(space, Iterable) else [space]
    if not all(isinstance(each, Mapping) and all(isinstance(name, str) for name in each) for each in listed):
        raise TypeError('tune: space must be like {"BLOCK": [128, 256]}, or a list such as [{"BLOCK": 128}]')
    if not (settings := [dict(each) for each in listed if each and (where is None or where(**each))]):
        raise ValueError("tune: there is no setting to try" + " that `where` allows" * (where is not None))
    return settings


def _named(settings: Sequence[Setting]) -> dict[str, Setting]:
    """Return the distinct settings by their names in a report."""
    named: dict[str, Setting] = {}
    for setting in {digest(*setting.items()): setting for setting in settings}.values():
        name = ", ".join(f"{key}={getattr(value, '__name__', value)}" for key, value in setting.items())
        named[f"{name} ({len(named) + 1})" if name in named else name] = setting
    return named


@keeping_random_state()
@_compiling.alone()
def search(
    fn: Callable[..., Any],
    shared: Arguments,
    settings: Sequence[Setting],
    reference: Callable[..., Any] | None,
    options: Options,
    *,
    reuse: bool = True,
    timing: bool = True,
) -> Tuning:
    """Without `timing`, the settings are only checked."""
    for name, function in ("fn", fn), ("reference", fn if reference is None else reference):
        if not callable(function):
            raise TypeError(f"tune: {name} is of type {type(function).__name__}, but must be callable")
    job = _Search(fn, shared, _named(settings), reference, options)
    job.check(lenient=timing)
    return job.report(job.time(reuse) if timing else None)


class _Search:
    def __init__(
        self,
        fn: Callable[..., Any],
        shared: Arguments,
        settings: dict[str, Setting],
        reference: Callable[..., Any] | None,
        options: Options,
    ) -> None:
        self._shared, self._settings, self._options, self._reference = shared, settings, options, reference
        self._contenders = {name: Contender(name, fn, setting) for name, setting in settings.items()}
        self._stream = None if options.stream is None else handle_of(options.stream, "tune")
        self._clock, self._copier = clock_for(shared, None, self._stream), Copier(shared)
        self._clock.settle()
        self._simulated = watch_simulator()
        self._findings: dict[str, Finding] = {}  # the reference's first
        self._errors: dict[str, Exception] = {}
        self._keys: dict[str, str] = {}  # of each one's code
        self._finalists: list[str] = []
        self._audit: Audit | None = None
        self._code = digest(fn)  # before it runs, and perhaps fills a cache of its own

    def _judge_by(self, first: Contender) -> None:
        tolerance = Tolerance(self._options.rtol, self._options.atol)
        self._audit = Audit(first, self._shared, self._stream, tolerance, many=True)
        self._findings[first.name] = self._audit.judge.of_the_first(compared=True)
        if self._findings[first.name].correct is False and first.name != _REFERENCE:  # it wrote outside an array
            self._audit = None

    def check(self, *, lenient: bool) -> None:
        with _compiling.Batch() as batch, Progress(len(self._settings)) as progress:
            queue = collections.deque((name, self._try(name, batch)) for name in self._settings)
            if self._reference is not None:
                self._keys[_REFERENCE] = digest(self._reference)
                self._contenders[_REFERENCE] = Contender(_REFERENCE, self._reference)
                self._judge_by(self._contenders[_REFERENCE])
            while queue:
                progress.show(len(self._settings) - len(queue), "compiled and checked")
                name, compiling = queue.popleft()
                if compiling:
                    concurrent.futures.wait([compiling])
                    again = name, self._try(name, batch)
                    # Until there is a reference they go in order, so that it is the first that runs.
                    queue.append(again) if again[1] and self._audit else queue.appendleft(again)
                elif name not in self._errors:
                    self._check(name)
        if self._audit is None:
            first, error = next(iter(self._errors.items()), (None, None))
            why = f"{first} gives {error!r}" if error else next(iter(self._findings.values())).flags["wrong"]
            raise RuntimeError(f"tune: no setting works: {why}") from error
        # An output that already held the answer would pass a setting that skips part of it. But if all differ from the
        # reference on other values, those are not values that the function is meant for.
        passed = {name for name, finding in self._findings.items() if finding.correct is not False} - {_REFERENCE}
        if passed - self._audit.doubts.keys() or not lenient:
            self._findings |= {name: Finding(False, {"wrong": why}) for name, why in self._audit.doubts.items()}

    def _try(self, name: str, batch: _compiling.Batch) -> concurrent.futures.Future[Any] | None:
        """Make a call on copies. Return the compilation that it has to wait for, if any."""
        fresh = self._copier.copy()
        args, keywords = self._contenders[name].bind(fresh)
        self._clock.settle()
        try:
            with restoring(fresh), batch.collecting() as kernels:
                try:
                    self._contenders[name].fn(*args, **keywords)
                finally:
                    self._settle(name)
        except _compiling.Pending as pending:
            return pending.future
        except _Fatal as fatal:
            raise CudaError(*fatal.args) from None
        except Exception as error:
            self._errors[name] = error.with_traceback(None)  # whose frames hold the copies
        else:
            self._keys[name] = digest(self._code, *self._settings[name].items(), frozenset(kernels))
        return None

    def _settle(self, name: str) -> None:
        try:
            self._clock.settle()
        except CudaError as error:
            raise _Fatal(
                f"tune: {name} has faulted, which ends CUDA for the process; see Kernel.check: {error}"
            ) from None

    def _check(self, name: str) -> None:
        try:
            if self._audit is None:
                self._judge_by(self._contenders[name])
            else:
                self._findings[name] = self._audit.finding(self._contenders[name])
        except Exception as error:
            self._clock.settle()  # which raises if CUDA has ended
            self._errors[name] = error.with_traceback(None)

    def time(self, reuse: bool) -> Report | None:
        """Return the rows of the reference and the correct settings, or None on the simulator."""
        assert self._audit is not None
        device, first = max(self._copier.devices, default=CPU), self._audit.judge.contender.name
        if self._simulated() or is_simulated(device):
            return None
        names = [name for name, finding in self._findings.items() if finding.correct is not False or name == first]
        machines = _machine.machine(device).name, _machine.machine(self._clock.device).name
        work = self._options.bytes, self._options.flops, self._options.cache
        file = digest(gk.__version__, _FORMAT, machines, work, *labelled(self._shared).items())
        stored = _store.load(file) if reuse else {}

        def measured(some: Sequence[str], *, brief: bool) -> dict[str, Report]:
            keys = {name: f"{self._keys[name]} {'brief' if brief else 'full'}" for name in some}
            missing = [name for name in some if _restored(stored.get(keys[name])) is None]
            with Progress(len(missing)) as progress:
                for start in range(0, len(missing), _HEAT):
                    progress.show(start, "timed")
                    report = self._heat(missing[start : start + _HEAT], brief=brief)
                    new = {keys[row.name]: vars(report) | {"rows": [vars(row)]} for row in report.rows}
                    stored.update(new)
                    _store.update(file, new)
            return {name: found for name in some if (found := _restored(stored[keys[name]]))}

        reports = measured(names, brief=True)
        ranked = sorted(set(names) - {_REFERENCE}, key=lambda name: reports[name].rows[0].device_us)
        for name in ranked:
            if len(self._finalists) < _FINALISTS and self._is_still_right(name):
                self._finalists.append(name)
        reports |= measured(self._finalists, brief=False)
        rows = [dataclasses.replace(report.rows[0], name=name) for name, report in reports.items()]
        return dataclasses.replace(reports[first], rows=rows)

    def _heat(self, names: Sequence[str], *, brief: bool) -> Report:
        contenders, options = (
            [self._contenders[name] for name in names],
            dataclasses.replace(self._options, brief=brief),
        )
        hidden = [{flag: why for flag, why in self._findings[name].flags.items() if flag == "hidden"} for name in names]
        findings = [Finding(None, flags) for flags in hidden]
        return timed(contenders, findings, self._shared, options, "", self._simulated, quiet=True)

    def _is_still_right(self, name: str) -> bool:
        if self._audit and (finding := self._audit.later(self._contenders[name])):
            self._findings[name] = finding
        return self._findings[name].correct is not False

    def report(self, times: Report | None) -> Tuning:
        assert self._audit is not None
        first = self._audit.judge.contender.name
        rows = {name: dataclasses.replace(untimed_row(name, each), verdict="") for name, each in self._findings.items()}
        if times is None:
            correct = [name for name in self._settings if name in rows and rows[name].correct is not False]
            rows[first] = untimed_row(first, self._findings[first])
        else:
            rows |= {row.name: with_finding(row, self._findings[row.name]) for row in times.rows}
            correct = sorted(self._finalists, key=lambda name: rows[name].device_us)

        def place(row: Row) -> tuple[Any, ...]:
            return row.name != first, row.correct is False, row.name not in correct, _time_of(row)

        head = times or Report([], "", "the simulator", self._options.cache, None, None)
        return Tuning(
            **vars(dataclasses.replace(head, rows=sorted(rows.values(), key=place))),
            best=dict(self._settings[correct[0]]) if correct else None,
            settings=self._settings,
            failed={name: f"{type(error).__name__}: {error}" for name, error in self._errors.items()},
        )


class _Fatal(BaseException):
    """A fault that no later setting could survive."""


def _time_of(row: Row) -> float:
    return 0.0 if math.isnan(row.device_us) else row.device_us


def _restored(entry: Any) -> Report | None:
    """Return a stored report of one row, unless it is missing or damaged."""
    try:
        (row,) = entry["rows"]
        return Report(**entry | {"rows": [Row(**row)]}) if row["device_us"] > 0 else None
    except (KeyError, TypeError, ValueError):
        return None
