"""Times contenders in interleaved rounds."""

import collections
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._runtime._operand import CPU
from ._arrays import arrays_in, pure_outputs, region_of, type_of
from ._clock import ON_HOST, Batch, Lap, clock_for, why_wall
from ._contender import Arguments, Contender

ROUNDS = 9
_BATCH_SECONDS = 0.008
_WARM_UP_SECONDS, _LONGEST_WARM_UP_SECONDS = 0.02, 0.15
_MOST_CALLS = 2000
_MOST_HELD_CALLS = 200  # the driver blocks the host once about a thousand launches are waiting
_HOLD_ATTEMPTS = 4
_SHORTEST_KERNEL_SECONDS = 0.3e-6  # less than any launch or copy keeps a stream busy for
_EVENT_JITTER_SECONDS = 0.7e-6
_IDLE = "it queues nothing on the events' stream"


class Timing(NamedTuple):
    """Seconds a call."""

    device: float
    call: float
    spread: float  # of `device`
    why_wall: str  # empty if events were used
    device_used: int  # the CPU, unless it was seen to use a GPU
    result_bytes: int  # that newly allocated results take up as they rotate
    types: set[str]  # of its operands


class Rotation:
    """Copies of the arguments. Contenders share one position, so none starts on what another has just used."""

    def __init__(self, copies: list[Arguments], target_bytes: int) -> None:
        self.copies, self.target_bytes, self._next = copies, target_bytes, 0

    def take(self, count: int) -> list[int]:
        first, self._next = self._next, self._next + count
        return [index % len(self.copies) for index in range(first, self._next)]


class Runner:
    """Takes one contender's samples."""

    def __init__(
        self, contender: Contender, rotation: Rotation, stream: int | None, *, pace: float = 1, hidden: bool = False
    ) -> None:
        """`pace` scales the length of the warm-up and the batches. `hidden` is for one known to use another stream."""
        self._fn, self._rotation, self._pace = contender.fn, rotation, pace
        self._calls = [contender.bind(copy) for copy in rotation.copies]
        args, keywords = self._calls[0]
        clock_for(self._calls[0], None, stream).settle()
        result = self._fn(*args, **keywords)
        self.clock = clock_for(self._calls[0], result, stream)
        self.clock.settle(result)
        self._why_wall = why_wall(self.clock, keywords.get("out") if result is None else result)
        self._hidden = hidden
        inputs = arrays_in((args, [value for name, value in keywords.items() if name != "out"]))
        self._types = set(map(type_of, inputs or arrays_in((result, keywords))))

        # Holding on to results makes the allocator rotate them. It would otherwise hand out one block each time.
        fresh = pure_outputs(result, self._calls[0])
        self._result_bytes = sum(region_of(array).nbytes for array in fresh)
        held = min(len(self._calls), rotation.target_bytes // self._result_bytes) if self._result_bytes else 0
        self._results: collections.deque[Any] = collections.deque(maxlen=held)
        self._laps: list[Lap] = []
        self._held: list[float] = []
        self._count = self._held_count = 1
        self._queueing = self._empty_batch = 0.0

    def _batch(self, count: int) -> Batch:
        calls = [self._calls[index] for index in self._rotation.take(count)]
        fn, keep = self._fn, self._results.append

        def batch() -> Any:
            for args, keywords in calls:
                keep(result := fn(*args, **keywords))
            return result

        return batch

    def warm_up(self) -> None:
        """Run until clocks are up and the allocator has all the blocks it needs, and size the batches."""
        began, queueing = time.perf_counter(), []
        while True:
            lap = self.clock.lap(self._batch(self._count))
            queueing.append(lap.queueing / self._count)
            self._count = max(
                1, min(int(self._pace * _BATCH_SECONDS / lap.wall * self._count), 8 * self._count, _MOST_CALLS)
            )
            full = len(self._results) == self._results.maxlen and len(queueing) > 2
            if time.perf_counter() - began > self._pace * (_WARM_UP_SECONDS if full else _LONGEST_WARM_UP_SECONDS):
                break
        self._results = collections.deque(self._results, maxlen=len(self._results))
        self._queueing, self._held_count = min(queueing), min(self._count, _MOST_HELD_CALLS)
        if not self._why_wall:
            self._probe()

    def _probe(self) -> None:
        """Find out whether events on the clock's stream see this contender's work."""
        # The first delay of a process waits for its kernel to be compiled.
        empty = [self.clock.held(lambda: None, 300e-6) for _ in range(3)]
        self._empty_batch = min((seconds for seconds in empty if seconds is not None), default=0.0)
        if (seconds := self._hold()) is not None:
            self._notice_idleness(seconds)

    def _notice_idleness(self, seconds: float) -> None:
        if seconds - (self._empty_batch + _EVENT_JITTER_SECONDS) / self._held_count < _SHORTEST_KERNEL_SECONDS:
            self._why_wall = _IDLE

    def _hold(self) -> float | None:
        """Return the GPU's seconds a call, or turn to the wall clock if the calls cannot be queued ahead."""
        count = self._held_count
        for attempt in range(_HOLD_ATTEMPTS + 1):
            delay = (1.5 * self._queueing * self._held_count + 300e-6) * (1 + attempt)
            seconds = self.clock.held(self._batch(count), delay)
            if seconds is not None:
                self._held_count = count
                return seconds / count
            # One miss is most likely the host's hiccup. More mean a full launch queue, or a wait.
            if attempt:
                count = 1 if attempt == _HOLD_ATTEMPTS - 1 else max(count // 3, 1)
        self._why_wall = "it waits for the GPU"
        return None

    def sample(self) -> None:
        self._laps.append(self.clock.lap(self._batch(self._count)))
        if not self._why_wall and (seconds := self._hold()) is not None:
            self._held.append(seconds)

    def timing(self) -> Timing:
        if not self._why_wall:  # the probe is one sample, which another process on the GPU can stretch
            self._notice_idleness(statistics.median(self._held))
        why = self._why_wall
        if why in ("", _IDLE) and 2 * sum(lap.escaped for lap in self._laps) > len(self._laps):
            why = "the GPU was still busy after the last event, so some of its work is on another stream"
        if self._hidden and not why:
            why = "some of its work is on another stream"
        calls = [(lap.wall if why else lap.events) / self._count for lap in self._laps]
        samples = calls if why else self._held
        rotated = self._result_bytes * max(len(self._results), 1)
        device = CPU if why in (ON_HOST, _IDLE) else self.clock.device
        times = statistics.median(samples), statistics.median(calls), spread(samples)
        return Timing(*times, why, device, rotated, self._types)


def spread(samples: Sequence[float]) -> float:
    """Return the interquartile range over the median."""
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / median


def rounds(runners: Sequence[Runner], count: int) -> Iterator[None]:
    """Warm up and sample the runners, pausing after each round. The order alternates, so that drift cancels."""
    for runner in runners:
        runner.warm_up()
    for round_ in range(count):
        for runner in reversed(runners) if round_ % 2 else runners:
            runner.sample()
        yield
