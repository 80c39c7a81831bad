"""Any mixture of tensors and numbers, as an operator with a fixed schema takes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._calls import _is_foreign

#: The end of such a schema. `layout` has a word for each argument: a list's letter and an index into it, or a constant.
SCHEMA = "str layout, Tensor[] tensors, SymInt[] integers, float[] reals"


def fit(args: Sequence[Any]) -> bool:
    """Return whether `pack` takes the arguments, and there is a tensor among them."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    kinds = (Tensor, int, float, torch.SymInt, torch.SymFloat, bytes, type(None))
    plain = all([isinstance(arg, kinds) for arg in args]) and not any([_is_foreign(type(each)) for each in tensors])
    return plain and len(tensors) > 0


def pack(args: Sequence[Any], written: Sequence[Tensor] = ()) -> tuple[str, list[Tensor], list[Any], list[Any]]:
    """Return what SCHEMA lists. The tensors in `written` are left to a parameter of their own."""
    words: list[str] = []
    tensors: list[Tensor] = []
    integers: list[Any] = []
    reals: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor):
            places = [i for i, other in enumerate(written) if other is arg]
            words.append(f"w{places[0]}" if places else f"t{len(tensors)}")
            tensors += [] if places else [arg]
        elif arg is None or isinstance(arg, bytes):
            words.append("n" if arg is None else "b" + arg.hex())
        elif isinstance(arg, (float, torch.SymFloat)):
            words.append(f"r{len(reals)}")
            reals.append(arg)
        elif _is_unsigned(arg):
            words.append(f"u{arg}")
        else:
            words.append(f"i{len(integers)}")
            integers.append(int(arg) if isinstance(arg, bool) else arg)
    return " ".join(words), tensors, integers, reals


def _is_unsigned(number: Any) -> bool:
    """Return whether an integer is beyond int64, without making a graph depend on one that is symbolic."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(number >= 2**63)


def unpack(
    layout: str, tensors: Sequence[Any], integers: Sequence[Any], reals: Sequence[Any], written: Sequence[Any] = ()
) -> tuple[Any, ...]:
    lists = {"t": tensors, "i": integers, "r": reals, "w": written}

    def value(letter: str, rest: str) -> Any:
        if letter in lists:
            return lists[letter][int(rest)]
        return int(rest) if letter == "u" else bytes.fromhex(rest) if letter == "b" else None

    return tuple(value(word[0], word[1:]) for word in layout.split())


def with_numbers(args: Any) -> Any:
    """Return arguments that have left a graph. Dynamo makes 0-d arrays of NumPy's numbers."""
    if not isinstance(args, tuple | list):
        return args
    return tuple(arg[()] if type(arg) is np.ndarray and not arg.ndim else arg for arg in args)
