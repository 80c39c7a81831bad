"""Checks that each contender stays inside its arrays, and that its results are the first's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import OTHER, arrays_in, is_array, is_number, kind_of, labelled, map_leaves, pure_outputs, type_of
from ._clock import clock_for
from ._contender import Arguments, Contender
from ._copies import Copier, Placed, restoring
from ._differences import EXACT, UNWRITTEN, Difference, Tolerance, count_nans
from ._guards import Guards
from ._nudges import NUDGE, nudged

# What `out` holds before a call. The first contender's differs from the others', so that an element which
# both leave unwritten cannot agree.
FIRST_POISON = {"float": math.nan, "integer": 90, "bool": True}
POISON = {"float": UNWRITTEN, "integer": 37, "bool": False}
_MOST_NUDGES = 8

_Results = dict[str, Any]  # leaves by their paths


class Finding(NamedTuple):
    correct: bool | None  # None if there was nothing to compare
    flags: dict[str, str]


class Outcome(NamedTuple):
    results: _Results  # what a call returned, or else its `out`
    arguments: _Results  # if it has no results: the arrays that it may have changed


class Trial(NamedTuple):
    """A call on guarded copies."""

    arguments: Arguments
    places: list[Placed]
    outcome: Outcome
    strays: list[str]


class Judge:
    """Holds what the first contender gives for some arguments."""

    def __init__(self, first: Contender, shared: Arguments, stream: int | None, tolerance: Tolerance) -> None:
        self.contender, self.shared, self._stream, self._tolerance = first, shared, stream, tolerance
        self.copier, self._originals = Copier(shared), arrays_in((shared.args, shared.keywords))
        self.own = self.trial(first, FIRST_POISON)
        self._first: Outcome = Copier(self.own.outcome).copy()  # closures may all write to one array
        clock_for(self._first, None, stream).settle()
        self.wanted = self._first.results or _changed(self._first.arguments, self._originals)

    def free(self) -> "Judge":
        """Let go of the copies that the first ran on."""
        self.own = self.own._replace(arguments=self.shared, places=[])
        return self

    def trial(self, contender: Contender, poison: dict[str, Any] = POISON) -> Trial:
        fresh, places = self.copier.placed()
        guards = Guards(places, fresh.named())
        return Trial(fresh, places, run(contender, fresh, poison, self._stream), guards.strays())

    def of_the_first(self, *, compared: bool) -> Finding:
        nans = sum(count_nans(array) for array in self.wanted.values() if is_array(array))
        flags = {"nan": f"{nans:,} of its elements are NaN, and the others must have NaN there too"} if nans else {}
        return _finding(self.own.strays, flags, compared=bool(self.wanted) and compared)

    def finding(self, outcome: Outcome, strays: Sequence[str] = ()) -> Finding:
        first, wanted = self._first, self.wanted
        found = outcome.results or _changed(outcome.arguments, self._originals)
        if not outcome.results and not first.results:
            pair = (outcome.arguments, first.arguments) if found or wanted else ({}, {})
        elif not (outcome.results and first.results) and len(found) == len(wanted):
            pair = dict(zip(wanted, found.values(), strict=True)), wanted  # arguments have no nesting to compare
        else:
            pair = found, wanted
        flags = _compare(*pair, self._tolerance, self._again if self._originals else None)
        return _finding(strays, flags, compared=bool(found or wanted))

    def _again(self, seed: int) -> _Results:
        outcome = run(self.contender, nudged(self.copier, seed), FIRST_POISON, self._stream)
        return outcome.results or outcome.arguments


def check(
    contenders: Sequence[Contender], shared: Arguments, stream: int | None, tolerance: Tolerance
) -> list[Finding]:
    judge = Judge(contenders[0], shared, stream, tolerance).free()
    # Every outcome stays alive, or the allocator would hand the next contender memory that holds the answer.
    findings, outcomes = [judge.of_the_first(compared=len(contenders) > 1)], []
    for contender in contenders[1:]:
        outcome, strays = judge.trial(contender)[2:]
        outcomes.append(outcome)
        findings.append(judge.finding(outcome, strays))
    return findings


def _finding(strays: Sequence[str], flags: dict[str, str], *, compared: bool) -> Finding:
    if strays:
        flags = flags | {"wrong": "; ".join(filter(None, [*strays, flags.get("wrong")]))}
    return Finding(False if "wrong" in flags else compared or None, flags)


def run(
    contender: Contender,
    fresh: Arguments,
    poison: dict[str, Any],
    stream: int | None,
    behind: Callable[[], None] | None = None,
) -> Outcome:
    """Make one call, and wait for it. One that is queued `behind` other work is not waited for."""
    with restoring(fresh):
        for array in pure_outputs(fresh.out, (fresh.args, fresh.keywords)):
            kind_of(array).fill(array, poison[_sort_of(array)])
        args, keywords = call = contender.bind(fresh)
        clock_for(fresh, None, stream).settle()
        if behind:
            behind()
        result = contender.fn(*args, **keywords)
        returned, out = labelled(result), keywords.get("out")
        if not behind:
            clock_for(call, returned, stream).settle(returned)
        if arrays_in(returned):
            outcome = Outcome(returned, {})
        elif any(map(is_number, returned.values())):  # which may be only a status
            written = not all(_is_poison(array, poison) for array in arrays_in(out))
            outcome = Outcome(returned | (labelled(out, "out") if written else {}), {})
        elif arrays_in(out):
            outcome = Outcome(labelled(out), {})
        else:
            outcome = Outcome({}, {str(index): array for index, array in enumerate(arrays_in(call))})
        return Outcome(*map_leaves(_kept, outcome))


def _sort_of(array: Any) -> str:
    name = type_of(array)
    return "bool" if name == "bool" else "integer" if "int" in name else "float"


def _is_poison(array: Any, poison: dict[str, Any]) -> bool:
    values = kind_of(array).to_numpy(array)
    return not Difference(values, np.full_like(values, poison[_sort_of(array)]), EXACT).count


def _kept(leaf: Any) -> Any:
    """Return a number as an array, and the values of an array that `restoring` is about to change."""
    if is_number(leaf):
        return np.asarray(leaf)
    return OTHER.to_numpy(leaf) if is_array(leaf) and kind_of(leaf) is OTHER else leaf


def _changed(arguments: _Results, originals: list[Any]) -> _Results:
    return {
        path: after
        for (path, after), before in zip(arguments.items(), map(_kept, originals), strict=False)
        if after.shape != before.shape or Difference(after, before, EXACT).count
    }


def _compare(
    found: _Results, wanted: _Results, tolerance: Tolerance, again: Callable[[int], _Results] | None
) -> dict[str, str]:
    if found.keys() != wanted.keys():
        return {"wrong": f"it gives {_outline(found)}, but the first gives {_outline(wanted)}"}
    flags, differences = dict[str, str](), {}
    for path, want in wanted.items():
        got, which = found[path], _which(path)
        if not (is_array(got) and is_array(want)):
            if _described(got) != _described(want):
                return flags | {"wrong": f"{which}it gives {_described(got)}, but the first gives {_described(want)}"}
            continue
        if type_of(got) != type_of(want):
            flags["type"] = f"{which}it gives {type_of(got)}, but the first gives {type_of(want)}"
        if tuple(got.shape) != tuple(want.shape):
            return flags | {"wrong": f"{which}its shape is {tuple(got.shape)}, but the first's is {tuple(want.shape)}"}
        differences[path] = Difference(got, want, tolerance)
    if again:
        _excuse({path: each for path, each in differences.items() if each.excusable}, again)
    return flags | next(({"wrong": f"{_which(path)}{each}"} for path, each in differences.items() if each.count), {})


def _excuse(differences: dict[str, Difference], again: Callable[[int], _Results]) -> None:
    """Run the first on nudged inputs, for as long as that explains wrong elements as sums that cancelled."""
    left = start = sum(each.count for each in differences.values())
    for each in differences.values():
        each.hold()
    for done in range(_MOST_NUDGES):
        # A nudge can leave an element as it was by chance, but hardly four times. There are two kinds to try.
        if not left or (left > 0.9 * start and done >= 2 and left * done >= 4):
            return
        try:
            moved = again(done)
        except Exception:  # the first may refuse such inputs
            return
        for path, each in differences.items():
            if getattr(moved.get(path), "shape", None) == each.shape:
                each.excuse(moved[path], NUDGE)
        left = sum(each.count for each in differences.values())


def _which(path: str) -> str:
    """Name a result by its index or key, or by its whole path if it lies deeper."""
    return path and f"in result {path[1:-1] if path.rfind('[') == 0 else path}, "


def _outline(results: _Results) -> str:
    paths = [path for path in results if path]
    return f"{len(results)} result(s)" + f" at {', '.join(paths[:8] + ['...'] * (len(paths) > 8))}" * bool(paths)


def _described(leaf: Any) -> str:
    """Return as much of a leaf that is no array as can be compared."""
    if leaf is None or isinstance(leaf, str | bytes):
        return repr(leaf)
    if isinstance(leaf, Mapping | tuple | list):
        return "an empty " + ("dict" if isinstance(leaf, Mapping) else "sequence")
    return "an array" if is_array(leaf) else "another object"
