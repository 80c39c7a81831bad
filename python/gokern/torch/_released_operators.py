"""Operators that nothing records any more, but that stored programs hold."""

from typing import Any

import torch
from torch import Tensor

from .._call import _entry
from .._ops.quantized.format import parse


def _joined_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor], formats: str) -> Any:
    """Return up to three linear layers' results side by side. It has no gradient."""
    layers: list[Any] = [None] * 12
    for i, weight in enumerate(weights):
        layers[4 * i : 4 * i + 4] = (
            weight,
            None,
            formats.split(",")[i] if formats else None,
            biases[i] if biases else None,
        )
    return _entry.call("multi_linear", None, None, None, x, *layers, None).contiguous()


def _on_shapes(x: Tensor, weights: list[Tensor], biases: list[Tensor], formats: str) -> Tensor:
    widths = [parse(text).n for text in formats.split(",")] if formats else [weight.size(0) for weight in weights]
    return x.new_empty((*x.shape[:-1], sum(widths)))


torch.library.custom_op(
    "gokern::joined_linear",
    _joined_linear,
    mutates_args=(),
    schema="(Tensor x, Tensor[] weights, Tensor[] biases, str formats) -> Tensor",
).register_fake(_on_shapes)
