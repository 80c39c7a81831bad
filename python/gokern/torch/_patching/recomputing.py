"""Remembers how a cheap result was made, so that a product which takes it can save its operands and not the result.

Those operands are saved anyway, by the norm or the activation that made it.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Recipe(NamedTuple):
    compute: Callable[..., Tensor]
    operands: tuple[Tensor | None, ...]


_made = WeakIdKeyDictionary()


def remember(result: Tensor, compute: Callable[..., Tensor], x: Tensor, *parameters: Tensor | None) -> None:
    """Note that `result` is `compute(x, *parameters)`.

    The parameters are copied, since FSDP may gather them for the backward pass only after the product's.
    """
    if not x.is_inference():
        copies = [None if parameter is None else parameter.clone() for parameter in parameters]
        _made[result] = Recipe(compute, (x, *copies)), (result._version, x._version)


def recipe_of(result: Tensor) -> Recipe | None:
    """Return what gives a tensor again, unless it or its input has been written since."""
    recipe, versions = _made.get(result, (None, None))  # type: ignore[no-untyped-call]
    return recipe if recipe is not None and versions == (result._version, recipe.operands[0]._version) else None
