"""Operations as Go declares them. gokern/internal/ops/op.go says what each field means."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._runtime import _dtypes, _library


class Param(NamedTuple):
    name: str
    role: str
    optional: bool = False
    types: Sequence[str] = ()
    like: str = ""
    choices: Sequence[str] = ()
    mutated: bool = False
    default: str = ""
    shown: str = ""  # its name in errors
    accepts: str = ""  # what a setting must be, in words. No other parameter has any.

    @property
    def own_type(self) -> bool:
        """Whether it is not computed with, as indices and masks are not. It gives no list its type."""
        return bool(self.types) and not set(self.types).issuperset(_dtypes.FLOATS)

    def types_of(self, categories: str) -> list[str]:
        """Return those of its own types that are in the categories, which are NumPy's kinds."""
        return [name for name in self.types if _dtypes.CATEGORIES[_dtypes.CODES[name]] in categories]


class Result(NamedTuple):
    name: str
    when: str = ""
    like: str = ""
    promoted: bool = False
    type: str = ""
    becomes: Mapping[str, str] = {}
    types: Sequence[str] = ()
    order: Sequence[str] = ()


class Declaration(NamedTuple):
    name: str
    family: str
    params: tuple[Param, ...]
    results: tuple[Result, ...]
    mutated: tuple[int, ...]  # the places of those parameters
    autocast: tuple[int, ...]  # likewise
    shapes: str = ""
    internal: bool = False
    variants: Sequence[str] = ()  # without the default
    library: str = ""
    one_device: bool = False

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Declaration":
        """Read what the service "declaration" answers."""
        params = tuple(Param(**{"shown": param["name"]} | param) for param in fields["params"])
        names = [param.name for param in params]
        read = {
            "params": params,
            "results": tuple(Result(**result) for result in fields["results"] or ()),
            "mutated": tuple(i for i, param in enumerate(params) if param.mutated),
            "autocast": tuple(map(names.index, fields.get("autocast", ()))),
        }
        return cls(**{**fields, **read})


@functools.lru_cache(maxsize=1024)
def look_up(operation: str) -> Declaration:
    """Ask Go, which also knows the operations of `gokern.elementwise`."""
    return Declaration.of(_library.ask("declaration", operation))
