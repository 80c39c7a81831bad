"""Chooses an autotuned function's setting for a call whose shapes are new to it."""

from collections.abc import Callable, Hashable
from typing import Any

import gokern as gk

from .._runtime import _events
from .._runtime._operand import CPU, is_simulated
from . import _machine, _store
from ._arrays import is_array, labelled, region_of, type_of
from ._clock import clock_for, watch_simulator
from ._compare import Options
from ._contender import Arguments
from ._fingerprint import digest
from ._tune import Setting, Space, search, settings_of
from ._tuning import Tuning


class Chooser:
    def __init__(
        self,
        fn: Callable[..., Any],
        space: Space,
        reference: Callable[..., Any] | None,
        where: Callable[..., Any] | None,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self._fn, self._reference, self._options = fn, reference, Options(rtol=rtol, atol=atol)
        self._settings = {digest(*setting.items()): setting for setting in settings_of(space, where)}
        self._code = digest(fn, reference, rtol, atol, frozenset(self._settings))
        self._chosen: dict[str, Any] = {}  # as on disk, which may be read-only
        self.report: Tuning | None = None

    def choose(self, args: tuple[Any, ...], keywords: dict[str, Any], key: tuple[Hashable] | None) -> Setting:
        """`key` holds what the user's gave, which then stands for the class of shape."""
        shared, name = Arguments(args, keywords, None), getattr(self._fn, "__name__", "the function")
        if given := keywords.keys() & {each for setting in self._settings.values() for each in setting}:
            raise TypeError(
                f"autotune: {name} was given {sorted(given)}, which tuning chooses; call {name}.__wrapped__"
            )
        clock, values = clock_for(shared, None, None), labelled((args, keywords))
        machine = gk.__version__, _machine.machine(CPU if is_simulated(clock.device) else clock.device).name
        kinds = tuple((type_of(each), region_of(each).device == CPU) for each in values.values() if is_array(each))
        if key is None:
            group, exact = (tuple((at, _class_of(v, size)) for at, v in values.items()) for size in (_rounded, int))
        else:
            group = exact = (("key", repr(key)),)
        file, entry = digest(self._code, machine, kinds, group), digest(exact)
        known = self._chosen.setdefault(file, {})
        if entry not in known:
            known |= _store.load(file)
        if (setting := self._settings.get(str(known.get(entry)))) is not None:
            return setting
        if clock.device != CPU and not is_simulated(clock.device) and _events.capturing(clock.device, clock.stream):
            raise RuntimeError(f"autotune: {name} cannot be tuned while a graph is captured; call it once before")
        simulated = watch_simulator()
        setting = self._settings.get(str(known.get("class")))
        if setting is None or not self._serves(setting, shared):
            self.report = search(self._fn, shared, list(self._settings.values()), self._reference, self._options)
            if (setting := self.report.best) is None:
                raise RuntimeError(f"autotune: no setting of {name} is correct:\n{self.report!r}")
        choice = digest(*setting.items())
        known |= {entry: choice, "class": known.get("class", choice)}
        if not simulated():  # where nothing is timed
            _store.update(file, known)
        return setting

    def _serves(self, setting: Setting, shared: Arguments) -> bool:
        """Return whether the class's choice is right at these sizes too. A tile may not divide them."""
        settings = [setting] if self._reference else [next(iter(self._settings.values())), setting]
        try:
            found = search(self._fn, shared, settings, self._reference, self._options, timing=False)
        except RuntimeError:
            return False
        return not found.failed and all(row.correct is not False for row in found.rows)


def _rounded(size: int) -> int:
    return (size - 1).bit_length()


def _class_of(value: Any, size: Callable[[int], int]) -> Any:
    if is_array(value):
        return tuple(map(size, value.shape))
    if isinstance(value, float):
        return float
    if type(value) is not int:
        return value
    # An integer may be a size too, but also a step's number. So it counts only by the power of two that divides it.
    return _rounded(value) if size is _rounded else (_rounded(value), value & -value)
