"""Checks each contender's results against the first's, element by element."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _dtypes
from .._operand import CPU
from ._arrays import CUPY, TORCH, arrays_in, as_torch, is_array, is_number, kind_of, leaves, pure_outputs, region_of
from ._clock import clock_for
from ._contender import Arguments, Contender
from ._copies import Copier

_RTOL = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "complex64": 1e-5, "float64": 1e-12, "complex128": 1e-12}
_CHUNK = 1 << 24  # elements at a time, which bounds the temporaries

# What `out` holds before a call. The first contender's differs from the others', so that an element which
# both leave unwritten cannot agree.
_FIRST_POISON = {"float": math.nan, "integer": 90, "bool": True}
_POISON = {"float": -57344.0, "integer": 37, "bool": False}


class Finding(NamedTuple):
    correct: bool | None  # None if there was nothing to compare
    flags: dict[str, str]


class _Outcome(NamedTuple):
    results: list[Any]  # what a call returned, or else its `out`
    arguments: list[Any]  # if it has no results: the arrays that it may have changed


def check(
    contenders: Sequence[Contender], shared: Arguments, stream: int | None, rtol: float | None, atol: float | None
) -> list[Finding]:
    copier, originals = Copier(shared), arrays_in((shared.args, shared.keywords))
    # Every outcome stays alive, or the allocator would hand the next contender memory that holds the answer.
    outcomes = [_run(contenders[0], copier.copy(), _FIRST_POISON, stream)]
    first: _Outcome = Copier(outcomes[0]).copy()  # closures may all write to one array
    clock_for(first, None, stream).settle()
    wanted = first.results or _changed(first.arguments, originals)
    findings = []
    for contender in contenders[1:]:
        outcomes.append(outcome := _run(contender, copier.copy(), _POISON, stream))
        found = outcome.results or _changed(outcome.arguments, originals)
        if not found and not wanted:
            findings.append(Finding(None, {}))
            continue
        in_place = not outcome.results and not first.results
        flags = _compare_all(*((outcome.arguments, first.arguments) if in_place else (found, wanted)), rtol, atol)
        findings.append(Finding("wrong" not in flags, flags))
    nans = sum(int((part != part).sum()) for array in wanted for part, _ in _chunks(*_together(array, array)[1:]))
    flags = {"nan": f"{nans:,} of its elements are NaN, and the others must have NaN there too"} if nans else {}
    return [Finding(True if wanted and findings else None, flags), *findings]


def _run(contender: Contender, fresh: Arguments, poison: dict[str, Any], stream: int | None) -> _Outcome:
    for array in pure_outputs(fresh.out, (fresh.args, fresh.keywords)):
        name = _type_name(array)
        sort = "bool" if name == "bool" else "integer" if "int" in name else "float"
        kind_of(array).fill(array, poison[sort])
    args, keywords = call = contender.bind(fresh)
    clock_for(fresh, None, stream).settle()
    result = contender.fn(*args, **keywords)
    clock_for(call, result, stream).settle(result)
    returned = [leaf for leaf in leaves(result) if is_array(leaf) or is_number(leaf)]
    results = [np.asarray(leaf) if is_number(leaf) else leaf for leaf in returned] or arrays_in(keywords.get("out"))
    return _Outcome(results, [] if results else arrays_in(call))


def _changed(arguments: list[Any], originals: list[Any]) -> list[Any]:
    return [after for after, before in zip(arguments, originals, strict=False) if _difference(after, before, 0, 0)]


def _type_name(array: Any) -> str:
    return _dtypes.name_of((array if hasattr(array, "dtype") else kind_of(array).to_numpy(array)).dtype)


def _compare_all(found: list[Any], wanted: list[Any], rtol: float | None, atol: float | None) -> dict[str, str]:
    if len(found) != len(wanted):
        return {"wrong": f"it gives {len(found)} result(s), but the first gives {len(wanted)}"}
    flags = {}
    for index, (got, want) in enumerate(zip(found, wanted, strict=True)):
        which = f"in result {index}, " if len(wanted) > 1 else ""
        if _type_name(got) != _type_name(want):
            flags["type"] = f"{which}it gives {_type_name(got)}, but the first gives {_type_name(want)}"
        if difference := _difference(got, want, rtol, atol):
            return flags | {"wrong": which + difference}
    return flags


def _together(got: Any, want: Any) -> tuple[Any, Any, Any]:
    """Return a module and two of its arrays. They stay on the GPU if torch or CuPy can compare them there."""
    kinds = {kind_of(got), kind_of(want)}
    if region_of(got).device == region_of(want).device != CPU:
        if TORCH in kinds:
            return sys.modules["torch"], as_torch(got).detach(), as_torch(want).detach()
        if kinds == {CUPY}:
            return sys.modules["cupy"], got, want
    host = kind_of(got).to_numpy(got)
    return np, host, host if want is got else kind_of(want).to_numpy(want)


def _chunks(got: Any, want: Any) -> Iterator[tuple[Any, Any]]:
    got, want = got.reshape(-1), want.reshape(-1)
    for start in range(0, len(want), _CHUNK):
        yield got[start : start + _CHUNK], want[start : start + _CHUNK]


def _widened(xp: Any, array: Any) -> Any:
    dtype = xp.complex128 if "complex" in _type_name(array) else xp.float64
    return array.to(dtype) if kind_of(array) is TORCH else array.astype(dtype)


def _typical(xp: Any, array: Any) -> float:
    """Return the mean magnitude of an array's finite elements."""
    total, count = 0.0, 0
    for part, _ in _chunks(array, array):
        magnitudes = abs(_widened(xp, part))
        finite = xp.isfinite(magnitudes)
        total += float((xp.where(finite, magnitudes, 0.0) / _CHUNK).sum())  # divided, so that it cannot overflow
        count += int(finite.sum())
    return total / max(count, 1) * _CHUNK


def _difference(got: Any, want: Any, rtol: float | None, atol: float | None) -> str:
    """Return how two arrays differ beyond the tolerance, if they do."""
    default = max(_RTOL.get(_type_name(array), 0.0) for array in (got, want))
    xp, got, want = _together(got, want)
    shape = tuple(want.shape)
    if tuple(got.shape) != shape:
        return f"its shape is {tuple(got.shape)}, but the first's is {shape}"
    rtol = default if rtol is None else rtol
    count, example = 0, ""
    for number, (ours, theirs) in enumerate(_chunks(got, want)):
        bad = ours != theirs
        if not bad.any():
            continue
        if atol is None:  # a fixed one would pass anything where results are small, as probabilities are
            atol = default and default * _typical(xp, want)
        bad &= (ours == ours) | (theirs == theirs)
        if rtol or atol:
            with np.errstate(all="ignore"):
                wide = _widened(xp, theirs)
                error = abs(_widened(xp, ours) - wide)
                bad &= ~(xp.isfinite(error) & (error <= atol + rtol * abs(wide)))
        wrong = int(bad.sum())
        if wrong and not count:
            at = int(xp.where(bad)[0][0])
            index = [int(i) for i in np.unravel_index(number * _CHUNK + at, shape)]
            value = ours[at].item()
            value = "was never written" if value == _POISON["float"] else f"is {value}"
            example = f"element {index} {value}, where the first gives {theirs[at].item()}"
        count += wrong
    if not count:
        return ""
    return f"{count:,} of {math.prod(shape):,} elements differ (rtol {rtol:.2g}, atol {atol:.2g}); {example}"
