"""Catches the ways to look fast without doing the work, which one checked call would miss.

| Cheat | Shown by |
|---|---|
| Changing an input | The arrays after the call |
| Leaving work to a thread | A result that changes after the call has returned |
| Replaying a result | A second call on the same arrays, with other values in them |
| Working on another stream | A third, whose inputs arrive late on the stream and whose result is taken from it |
| Being right only at first | A last call, after the timing |
"""

import collections
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

from .._runtime import _dtypes, _library
from .._runtime._errors import CudaError
from .._runtime._operand import CPU, is_simulated
from ._arrays import arrays_in, is_array, kind_of, map_leaves, pure_outputs, region_of, type_of
from ._check import FIRST_POISON, POISON, Finding, Judge, Outcome, Trial, run
from ._clock import clock_for
from ._contender import Arguments, Contender
from ._copies import Copier, Placed
from ._differences import EXACT, Difference, Tolerance
from ._guards import Guards
from ._nudges import varied

_THREAD_SECONDS = 0.1  # for a thread to show that it is still at work
_DELAY_NS = 3_000_000  # longer than the host takes to queue a call and the copying of its result
_MOST_KEPT_BYTES = 1 << 30

_HIDDEN = "its work is not in the order of the timed stream, so some is on another; join that, or pass it as stream="


class Audit:
    def __init__(
        self, first: Contender, shared: Arguments, stream: int | None, tolerance: Tolerance, *, many: bool = False
    ) -> None:
        """There may be too `many` contenders to keep a result of each."""
        self.judge, self._stream, self._tolerance = Judge(first, shared, stream, tolerance), stream, tolerance
        self._written = set(_changed(self.judge.own.arguments, shared))
        self.judge.free()
        self._many, self._firsts = many, list[Any]()
        self._next: dict[str, Judge] = {}  # for each contender that has passed
        # Results stay alive, or the allocator would hand a later call memory that holds the answer.
        self._kept: collections.deque[tuple[int, Any]] = collections.deque()
        #: Those that differ from the first on the other values, which may be ones that they are not meant for.
        self.doubts: dict[str, str] = {}

    @functools.cached_property
    def _other(self) -> tuple[Judge, list[Placed]] | None:
        """The first's result for other values, and where those lie."""
        if (found := varied(self.judge.copier)) is None:
            return None
        try:
            return Judge(self.judge.contender, found[0], self._stream, self._tolerance).free(), found[1]
        except CudaError:
            raise
        except Exception:  # the first may refuse such values
            return None

    def finding(self, contender: Contender) -> Finding:
        trial, at_return, threads = self._watched(contender)
        finding = self.judge.finding(at_return, trial.strays)
        if finding.correct is False and not self._many and threading.active_count() > 1:  # a pool's threads are not new
            time.sleep(_THREAD_SECONDS)
        if (threads or finding.correct is False) and not self._same(at_return, trial.outcome):
            return _wrong(finding, "its result changed after the call had returned, so a thread was still working")
        if finding.correct is False:
            return finding
        if names := self._spoilt_inputs(trial):
            return _wrong(finding, f"it changed {' and '.join(names)}, which the first only reads")
        judge, sources = self.judge, None
        if self._other and (second := self._repeated(contender, trial, self._other[1])):
            if "wrong" not in (flags := self._other[0].finding(second).flags):
                judge, sources = self._other
            elif self._replays(at_return, second):
                return _wrong(
                    finding, "it gave its earlier result again, though the values in its arguments had changed"
                )
            else:
                self.doubts[contender.name] = f"with other values in its arguments, {flags['wrong']}"
        self._next[contender.name] = judge
        hidden = self._leaves_the_stream(contender, trial, judge, sources)
        return Finding(finding.correct, finding.flags | ({"hidden": _HIDDEN} if hidden else {}))

    def later(self, contender: Contender) -> Finding | None:
        """Return what is wrong with a call after the timing, if the earlier ones were right."""
        if (judge := self._next.get(contender.name)) is None:
            return None
        trial = judge.trial(contender)
        finding = judge.finding(self._keep(trial.outcome, trial.arguments), trial.strays)
        # A first that has a state of its own, as an optimiser has, does not repeat itself either.
        if finding.correct is not False or judge.finding(judge.trial(judge.contender).outcome).correct is False:
            return None
        return Finding(False, {"wrong": f"it was right at first, but not in a later call: {finding.flags['wrong']}"})

    def _settle(self, arguments: Any, results: Any = None) -> None:
        clock_for(arguments, results, self._stream).settle(results)

    def _keep(self, outcome: Outcome, arguments: Arguments) -> Outcome:
        made = pure_outputs(outcome.results, arguments)
        self._kept.append((sum(region_of(array).nbytes for array in made), made))
        while sum(nbytes for nbytes, _ in self._kept) > _MOST_KEPT_BYTES:
            self._kept.popleft()
        return outcome

    def _watched(self, contender: Contender) -> tuple[Trial, Outcome, bool]:
        """Return a trial, a copy of its outcome as the call returned, and whether it started threads."""
        fresh, places = self.judge.copier.placed()
        guards, before = Guards(places, fresh.named()), set(threading.enumerate())
        outcome = self._keep(run(contender, fresh, POISON, self._stream), fresh)
        self._firsts += [] if self._many else [outcome.results]
        started, at_return = set(threading.enumerate()) - before, Copier(outcome).copy()
        self._settle(at_return)
        deadline = time.monotonic() + _THREAD_SECONDS
        for thread in started:
            if type(thread).__name__ != "_DummyThread" and thread.is_alive():  # one of C's cannot be joined
                thread.join(max(deadline - time.monotonic(), 0))
        return Trial(fresh, places, outcome, guards.strays()), at_return, bool(started)

    def _same(self, one: Outcome, other: Outcome) -> bool:
        self._settle(other)
        ours, theirs = one.results or one.arguments, other.results or other.arguments
        return ours.keys() == theirs.keys() and not any(_differs(ours[path], theirs[path]) for path in ours)

    def _replays(self, earlier: Outcome, later: Outcome) -> bool:
        if earlier.results or later.results:
            return self._same(earlier, later)
        paths = self.judge.wanted.keys() & earlier.arguments.keys() & later.arguments.keys()
        return bool(paths) and not any(_differs(earlier.arguments[path], later.arguments[path]) for path in paths)

    def _spoilt_inputs(self, trial: Trial) -> list[str]:
        """Return the arguments that it changed, but for results and for workspace that the first does not read."""
        if not trial.outcome.results:  # then they have all been compared
            return []
        after = trial.arguments.named()
        outputs = (trial.outcome.results, trial.arguments.out)
        names = [n for n in _changed(trial.arguments, self.judge.shared) if n not in self._written]
        names = [name for name in names if pure_outputs(after[name], outputs)]
        if not names:
            return []
        originals = self.judge.shared.named()
        spoilt = {id(originals[name]): after[name] for name in names}
        fresh = Copier(map_leaves(lambda leaf: spoilt.get(id(leaf), leaf), self.judge.shared)).copy()
        try:
            outcome = run(self.judge.contender, fresh, FIRST_POISON, self._stream)
        except CudaError:
            raise
        except Exception:
            return names
        return names if self.judge.finding(outcome).correct is False else []

    def _repeated(self, contender: Contender, trial: Trial, sources: Sequence[Placed]) -> Outcome | None:
        """Call it on the very same arrays, with other values in them."""
        _refill(trial.places, sources)
        try:
            return self._keep(run(contender, trial.arguments, POISON, self._stream), trial.arguments)
        except CudaError:
            raise
        except Exception:  # it may refuse such values
            return None

    def _leaves_the_stream(
        self, contender: Contender, trial: Trial, judge: Judge, sources: Sequence[Placed] | None
    ) -> bool:
        clock = clock_for(trial.arguments, None, self._stream)
        arrays = arrays_in((trial.arguments, trial.outcome))
        if clock.device == CPU or is_simulated(clock.device) or not trial.places:
            return False
        if any(
            not kind_of(array).is_plain(array) or region_of(array)[:2] != (clock.device, clock.stream)
            for array in arrays
        ):
            return False  # the copies below would not be on that stream
        _refill(trial.places, None)

        def hold_up() -> None:
            _library.ask("delay", clock.device, clock.stream, _DELAY_NS)
            _refill(trial.places, sources)

        outcome = self._keep(run(contender, trial.arguments, POISON, self._stream, hold_up), trial.arguments)
        taken = Copier(outcome).copy()
        clock.settle()
        if judge.finding(taken).correct is not False:
            return False
        return judge.finding(judge.trial(contender).outcome).correct is not False  # or the stream is not the cause


def _refill(places: Sequence[Placed], sources: Sequence[Placed] | None) -> None:
    """Queue the copying of other copies' values, or else of the originals'."""
    for index, place in enumerate(places):
        span = place.block.span
        span.move(place.low, span.low if sources is None else sources[index].low, place.block.size)


def _differs(one: Any, other: Any) -> bool:
    if not (is_array(one) and is_array(other)):
        return False
    return tuple(one.shape) != tuple(other.shape) or bool(Difference(one, other, EXACT).count)


def _changed(after: Arguments, before: Arguments) -> list[str]:
    """Return the names of the inputs that a call has changed."""
    originals = before._replace(out=None).named()
    return [
        name
        for name, array in after._replace(out=None).named().items()
        if name in originals
        and kind_of(array).is_plain(array)
        and type_of(array) in _dtypes.CODES
        and _differs(array, originals[name])
    ]


def _wrong(finding: Finding, why: str) -> Finding:
    return Finding(False, finding.flags | {"wrong": why})
