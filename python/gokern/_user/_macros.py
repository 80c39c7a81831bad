"""Giving a source's macros other values."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._runtime import _dtypes


def spelled(name: str, value: Any, c_types: Mapping[str, str]) -> str:
    """Return a macro's value as C++."""
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"define: {name!r} is not the name of a macro")
    if isinstance(value, bool | np.bool_):
        return str(int(value))  # which `#if` understands too
    if isinstance(value, str | numbers.Integral):
        if "\n" in str(value):
            raise ValueError(f"define: {name} is {value!r}, but must be one line")
        return c_types.get(str(value), str(value))
    if isinstance(value, numbers.Real):
        if not np.isfinite(float(value)):
            raise ValueError(f"define: {name} is {value}, but must be finite, or C++ in a string")
        return repr(float(value))
    if (dtype := _dtypes.name_of(value)) in c_types:
        return c_types[dtype]
    raise TypeError(f"define: {name} is {value!r}, but must be a number, an element type or C++ in a string")


def redefined(source: str, options: Sequence[str], macros: Mapping[str, str]) -> tuple[str, list[str]]:
    """Return a source and options with these macros. The source's own definitions would win, so they are blanked."""
    names = "|".join(macros)
    definition = re.compile(
        rf"^[ \t]*#[ \t]*define[ \t]+(?:{names})(?![\w(])(?:\\\r?\n|[^\n/]|/(?![/*]))*", re.MULTILINE
    )
    kept = [option for option in options if not re.match(rf"(?:-D|--define-macro=)\s*(?:{names})(?:=|$)", option)]
    given = [f"-D{name}={value}" for name, value in sorted(macros.items())]
    return definition.sub(lambda found: "\n" * found[0].count("\n"), source), kept + given
