"""`@autotune`, and the lookup that each of its calls makes. gokern.bench does the choosing."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from .._arrays._frameworks import describe
from .._runtime import _library
from .._runtime._dynamo import constant, hidden, loaded_torch, opaque
from ._tracing import traced_as

_MOST_SHAPES = 4096

Key = Callable[..., Hashable] | Sequence[str] | None
_Lookup = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_tuners: "list[_Tuner]" = []  # which traced code knows by number


def _describe(value: Any) -> Hashable:
    """Return what decides an argument's setting."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return tuple([size.__index__() for size in value.shape]), str(value.dtype), str(getattr(value, "device", ""))
    if isinstance(value, (tuple, list)):
        return tuple([_describe(item) for item in value])
    if isinstance(value, dict):
        return tuple([(name, _describe(item)) for name, item in value.items()])
    if isinstance(value, float):
        return "float"
    if isinstance(value, int) and not isinstance(value, bool):
        number = value.__index__()
        return (number - 1).bit_length(), number & -number
    return value if type(value).__hash__ is not None else id(value)


def _reading(place: str, value: Any, *, first: bool) -> str:
    """Return code that tells apart all that `_describe` does, for values of this type. A loop is too slow."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        device = f", {place}.get_device()" if hasattr(value, "get_device") else f", str({place}.device)"
        return f"{place}.shape, {place}.dtype" + device * (first and hasattr(value, "device"))
    if type(value) is int:
        return f"({place} - 1).bit_length(), {place} & -{place}"
    return f"type({place})" if isinstance(value, float) else f"describe({place})"


def _is_read_in_c(args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    for arg in args:
        if isinstance(arg, getattr(loaded_torch(), "Tensor", ())):
            with contextlib.suppress(TypeError, ValueError):
                describe(arg, "autotune", "a tensor")  # which teaches C to read them
            break
    return _library.core().tuning_key(args, keywords) is not None


def _as_function(key: Key, fn: Callable[..., Any]) -> _Lookup | None:
    """Return the user's key as a function of the arguments and keywords."""
    if key is None:
        return None
    if callable(key):
        return lambda args, keywords: key(*args, **keywords)
    parameters = list(inspect.signature(fn).parameters)
    if unknown := set(key) - set(parameters):
        raise ValueError(f"autotune: key has {sorted(unknown)}, but the function has no such parameter")
    places = tuple((parameters.index(name), name) for name in key)

    def named(args: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
        values = [args[place] if place < len(args) else keywords.get(name) for place, name in places]
        return tuple([value if isinstance(value, (int, float)) else _describe(value) for value in values])

    return named


def _call_of(args: tuple[Any, ...], keywords: dict[str, Any], key: _Lookup | None) -> Hashable:
    return _describe((args, keywords)), None if key is None else key(args, keywords)


class _Tuner:
    def __init__(self, fn: Callable[..., Any], key: _Lookup | None, *choosing: Any) -> None:
        self.fn, self._key, self._choosing = fn, key, choosing
        self.chooser: Any = None
        self.settings: dict[Hashable, dict[str, Any]] = {}  # by `_call_of`
        self.number, self._lock = len(_tuners), threading.RLock()
        self._lookups: dict[str, tuple[_Lookup, dict[Hashable, dict[str, Any]]]] = {}
        _tuners.append(self)

    def _lookup_for(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[_Lookup, dict[Hashable, Any]]:
        """Return a function that gives the key of any call like this one, and the table of such calls."""
        if self._key is None and _is_read_in_c(args, keywords):
            return self._lookups.setdefault("C", (_library.core().tuning_key, {}))
        places = {f"a{i}": arg for i, arg in enumerate(args)} | {f"k[{name!r}]": arg for name, arg in keywords.items()}
        first = next((place for place, value in places.items() if hasattr(value, "device")), None)
        parts = [_reading(place, value, first=place == first) for place, value in places.items()]
        parts += ["key(a, k)"] * (self._key is not None)
        unpacked = "".join(f"a{i}, " for i in range(len(args)))
        source = f"def lookup(a, k):\n [{unpacked}] = a\n return len(k), {', '.join(parts)}"
        if source not in self._lookups:
            names: dict[str, Any] = {"describe": _describe, "key": self._key}
            exec(source, names)
            self._lookups[source] = names["lookup"], {}
        return self._lookups[source]

    @opaque
    def choose(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[_Lookup, dict[Hashable, Any]]:
        """Return a lookup whose table has this call's setting."""
        with self._lock:
            lookup, table = self._lookup_for(args, keywords)
            if (found := lookup(args, keywords)) not in table:
                if self.chooser is None:
                    from ..bench._choices import Chooser

                    self.chooser = Chooser(self.fn, *self._choosing)
                setting = self.chooser.choose(args, keywords, self._key and (self._key(args, keywords),))
                for settings, at in (table, found), (self.settings, _call_of(args, keywords, self._key)):
                    if len(settings) >= _MOST_SHAPES:
                        del settings[next(iter(settings))]
                    settings[at] = setting
            return lookup, table


@constant
def _setting(number: int, described: Hashable) -> tuple[tuple[str, Any], ...] | None:
    setting = _tuners[number].settings.get(described)
    return None if setting is None else tuple(setting.items())


@opaque
def call_it_once_before_compiling(number: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Tuning needs real values, so a call with new shapes breaks the graph. torch's error shows this name."""
    lookup, table = _tuners[number].choose(args, keywords)
    return _tuners[number].fn(*args, **keywords, **table[lookup(args, keywords)])


def autotune(
    *,
    space: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    key: Key = None,
    reference: Callable[..., Any] | None = None,
    where: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Make a function of `fn(*args, **setting)` that is called without the setting, and uses the fastest correct one.

    It runs `bench.tune` on copies of the arguments at the first call for each GPU, source, type and class of shape,
    and keeps the choice on disk. A class has the sizes that round up to the same powers of two. `key`, a list of
    parameters' names or a function of the arguments, replaces it. The other keywords are `tune`'s.
    """
    if isinstance(key, str) or not (key is None or callable(key) or isinstance(key, Sequence)):
        raise TypeError(f"autotune: key is {key!r}, but must be a list of names or a function of the arguments")

    def decorate(fn: Callable[..., Any]) -> Any:
        if not callable(fn):
            raise TypeError(f"autotune: it was applied to a {type(fn).__name__}, but needs a function")
        keyed = _as_function(key, fn)
        tuner = _Tuner(fn, keyed, space, reference, where, rtol, atol)
        number = tuner.number
        # One variable, so that another thread sees both change at once.
        latest: tuple[_Lookup, dict[Hashable, Any]] = lambda args, keywords: None, {}

        def traced(*args: Any, **keywords: Any) -> Any:
            setting = _setting(number, _call_of(args, keywords, keyed))
            if setting is None:
                return call_it_once_before_compiling(number, args, keywords)
            return fn(*args, **keywords, **dict(setting))

        @traced_as(traced)
        @functools.wraps(fn)
        @hidden
        def tuned(*args: Any, **keywords: Any) -> Any:
            nonlocal latest
            lookup, table = latest
            try:
                setting = table[lookup(args, keywords)]
            except (KeyError, AttributeError, TypeError, ValueError):  # new sizes, or other kinds of argument
                setting = None
            if setting is None:
                lookup, table = latest = tuner.choose(args, keywords)
                setting, vars(tuned)["report"] = table[lookup(args, keywords)], tuner.chooser.report
            return fn(*args, **keywords, **setting) if keywords else fn(*args, **setting)

        vars(tuned)["report"] = None
        return tuned

    return decorate
