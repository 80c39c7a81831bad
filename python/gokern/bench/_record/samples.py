"""Sample calls, whose arrays are NumPy's. The tests lay those out in memory, and put them on a device."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .values import Shape, Values, random


@dataclasses.dataclass(frozen=True)
class Sample:
    """The arguments of one call."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]
    exact: bool = False  #: its values make every partial sum exact, so no error is allowed
    names: tuple[str, ...] = ()  #: of the operation's parameters, which its record fills in

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.names[: len(self.args)], self.args, strict=True)) | self.keywords

    @property
    def named(self) -> dict[str, Any]:
        """The arguments, with a tuple of arrays or weights as its items, which have names such as `weights[0]`."""
        found: dict[str, Any] = {}
        for name, value in self.arguments.items():
            several = isinstance(value, tuple) and any(hasattr(x, "shape") or hasattr(x, "on") for x in value)
            found |= {f"{name}[{i}]": item for i, item in enumerate(value)} if several else {name: value}
        return found

    @property
    def arrays(self) -> dict[str, Any]:
        return {name: value for name, value in self.named.items() if isinstance(value, np.ndarray)}

    def but(self, **changes: Any) -> "Sample":
        """Return it with those arguments, or their items, replaced or added."""
        for name in {key.partition("[")[0] for key in changes if "[" in key}:
            changes[name] = tuple(changes.pop(f"{name}[{i}]", item) for i, item in enumerate(self.arguments[name]))
        args = [changes.pop(name, arg) for name, arg in zip(self.names, self.args, strict=False)]
        return dataclasses.replace(self, args=tuple(args), keywords=self.keywords | changes)

    def mapped(self, function: Callable[[Any], Any]) -> "Sample":
        """Return it with a function applied to every argument, or to its items."""
        return self.but(**{name: function(value) for name, value in self.named.items()})


def call(*args: Any, **keywords: Any) -> Sample:
    return Sample(args, keywords)


def floats(*shape: int) -> Any:
    """Stands for an array in a call that is differentiated. The tests choose its values."""
    return np.broadcast_to(0.0, shape)


def shaped(*shapes: Shape, **keywords: Any) -> Sample:
    """Return a call on `floats` of those shapes."""
    return call(*[floats(*shape) for shape in shapes], **keywords)


class New:
    """Makes the arrays of a sample, each from a seed of its own. `dtype` is the type that is being tested."""

    def __init__(self, dtype: str, values: Values = random, seed: int | None = None) -> None:
        self.dtype, self._values = dtype, values
        self._seeds = (number if seed is None else (seed, number) for number in itertools.count())

    def __call__(self, shape: Shape, values: Values | None = None, dtype: str | None = None) -> Any:
        return np.asarray((values or self._values)(tuple(shape), dtype or self.dtype, next(self._seeds)))

    def indices(self, shape: Shape, below: int, dtype: str = "int64", *, distinct: bool = False) -> Any:
        def choose(shape: Shape, dtype: str, seed: Any) -> Any:
            return np.array(np.random.default_rng(seed).choice(below, shape, replace=not distinct), dtype)

        return self(shape, choose, dtype)


#: Makes a call for a shape of any rank, which may be empty. An operation that works by element or by row gives a result
#: of that shape. Any other maps it to its own sizes, so that the call is about as large.
Maker = Callable[[New, tuple[int, ...]], Sample]


class Refusal(NamedTuple):
    """An error whose message holds the words. The call must have written nothing."""

    error: type[Exception]
    words: tuple[str, ...] = ()


class Example(NamedTuple):
    """One hard call of an operation. With nothing else said, it must give what the reference does."""

    name: str
    sample: Callable[[New], Sample]
    gives: Callable[..., Any] | None = None  #: from the call's arguments, to the bits of its outputs
    refused: Refusal | None = None
    refused_on_cpu: Refusal | None = None  #: for a value that a GPU cannot check without a wait

    def __str__(self) -> str:
        return self.name.replace(" ", "_")
