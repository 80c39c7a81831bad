"""Several linear layers on one input, as one product.

`join` puts their weights one after another in memory. Each call finds out whether they still lie so, and otherwise runs
the layers one by one. So whatever is done to a weight, the result is right.

Each weight has a storage object of its own over its part of the memory. Tools that save models take tensors with one
storage for tied weights, and refuse them or keep only the first.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arrays._frameworks.torch import is_traced
from .._call import _entry
from .._ops.quantized.format import parse
from ._modules import Linear
from ._quantized_linear import QuantizedLinear

_SLAB_ROWS = 64  # a packed weight is padded to a multiple of these
_WHOLE = "_gokern_whole"  # the attribute in which a part's storage holds the tensor that it was cut from


def joinable(layers: Sequence[Any]) -> bool:
    """Return whether `joined_linear` takes the layers."""
    kind = type(layers[0])
    if kind is not Linear and kind is not QuantizedLinear:
        return False
    biased = layers[0].bias is not None
    for layer in layers:
        if type(layer) is not kind or (layer.bias is not None) != biased:
            return False
        if kind is QuantizedLinear and layer._order is not None:
            return False
    return True


def joined_linear(x: Tensor, layers: Sequence[Any]) -> Any:
    """Return the layers' results side by side. It has no gradient."""
    weights, biases, formats = _parts(layers)
    if torch.compiler.is_compiling() or is_traced([x, *weights]):
        return torch.ops.gokern.joined_linear.default(x, weights, biases, formats)
    return _compute(x, weights, biases, formats)


def join(layers: Sequence[Any]) -> None:
    """Move the weights into one buffer, and the biases into another. The parameters stay the same objects."""
    for parts in _parts(layers)[:2] if joinable(layers) else ():
        kinds = {(part.shape[1:], part.dtype, part.device, part.is_inference()) for part in parts}
        # Memory that other processes see must stay where it is.
        shared = any(part.is_cpu and part.untyped_storage().is_shared() for part in parts)
        if len(kinds) == 1 and not shared and not parts[0].is_meta and _as_one(parts) is None:
            with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
                whole, start = torch.cat(parts).contiguous(), 0
                for part in parts:
                    storage = whole.untyped_storage()[start : start + part.nbytes]
                    setattr(storage, _WHOLE, whole)
                    part.data = whole.new_empty(0).set_(storage).view(part.shape)
                    start += part.nbytes


def separate(layers: Sequence[Any]) -> None:
    """Give each weight and bias memory of its own again."""
    for parts in _parts(layers)[:2] if joinable(layers) else ():
        if parts and not parts[0].is_meta and _as_one(parts) is not None:
            with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
                for part in parts:
                    part.data = part.clone()


def _parts(layers: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], str]:
    """Return the weights, the biases, and the formats of weights that are packed."""
    biases = [] if layers[0].bias is None else [layer.bias for layer in layers]
    if type(layers[0]) is Linear:
        return [layer.weight for layer in layers], biases, ""
    return [layer._packed for layer in layers], biases, ",".join([layer._text for layer in layers])


def _as_one(parts: Sequence[Tensor]) -> Tensor | None:
    """Return a view of all the parts' rows, if they follow one another in one buffer."""
    first, rows = parts[0], 0
    end, row = first.data_ptr(), first.shape[1:]
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous() or part.dtype != first.dtype or part.shape[1:] != row:
            return None
        end, rows = end + part.nbytes, rows + len(part)
    storage = first.untyped_storage()
    whole: Tensor | None = getattr(storage, _WHOLE, None)
    if whole is not None:
        same = whole.data_ptr() == first.data_ptr() and whole.dtype == first.dtype and whole.shape == (rows, *row)
        return whole if same else None
    if end > storage.data_ptr() + storage.nbytes():
        return None
    return first.as_strided((rows, *row), (*row, 1))


@functools.lru_cache(256)
def _one_format(formats: str) -> str | None:
    """Return the format of packed weights that follow one another, if they have one."""
    each = [parse(text) for text in formats.split(",")]
    if any(format.n % _SLAB_ROWS or format[1:] != each[0][1:] for format in each):
        return None
    return each[0]._replace(n=sum(format.n for format in each)).text()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, format: str) -> Any:
    if format:
        return _entry.call("quantized_linear", None, None, None, x, weight, None, format, bias, None, None, None)
    return _entry.call("linear", None, None, None, x, weight, bias, None, None, "exact")


def _compute(x: Tensor, weights: list[Tensor], biases: list[Tensor], formats: str) -> Any:
    weight, bias, format = _as_one(weights), _as_one(biases) if biases else None, formats and _one_format(formats)
    if weight is not None and format is not None and (bias is not None or not biases):
        return _product(x, weight, bias, format).contiguous()
    texts = formats.split(",")
    results = [_product(x, part, biases[i] if biases else None, formats and texts[i]) for i, part in enumerate(weights)]
    return torch.cat(results, -1).contiguous()


def _on_shapes(x: Tensor, weights: list[Tensor], biases: list[Tensor], formats: str) -> Tensor:
    widths = [parse(text).n for text in formats.split(",")] if formats else [weight.size(0) for weight in weights]
    return x.new_empty((*x.shape[:-1], sum(widths)))


torch.library.custom_op(
    "gokern::joined_linear",
    _compute,
    mutates_args=(),
    schema="(Tensor x, Tensor[] weights, Tensor[] biases, str formats) -> Tensor",
).register_fake(_on_shapes)
