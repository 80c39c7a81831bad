"""Turns a model's linear layers into quantised ones."""

from typing import Any, NoReturn

from torch import nn

from ..._ops import quantized as _quantized
from .._quantized_linear import QuantizedLinear
from .formulas import Product

BITS = {None: 0, "int8": 8, "int4": 4}


def prepare(
    model: nn.Module, layers: dict[nn.Module, Product], quantize: str | None
) -> dict[nn.Module, _quantized.QuantizedWeight]:
    """Return the quantised weights of those among a model's linear layers that get one. It changes nothing."""
    packed, heads = {}, _output_layers(model) if quantize else []
    for module, formula in layers.items():
        if quantize and (formula.weight, formula.bias or "bias") == ("weight", "bias") and hasattr(module, "bias"):
            weight = module.get_parameter("weight").detach()
            bits = 8 if module in heads else BITS[quantize]
            packed[module] = _quantized.quantize(weight.t() if formula.transposed else weight, bits=bits)
    return packed


def carry_out(model: nn.Module, packed: dict[nn.Module, _quantized.QuantizedWeight]) -> None:
    for module, codes in packed.items():
        _become_quantized(module, codes)
    for module in model.modules() if packed else ():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = refuse_to_save


def _output_layers(model: Any) -> list[nn.Module | None]:
    """Return the output layer of a language model, or those of the ones within a wrapper."""
    if hasattr(type(model), "get_output_embeddings"):
        return [model.get_output_embeddings()]
    return [layer for child in model.children() for layer in _output_layers(child)]


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """Stand in for a quantised model's `save_pretrained`. Pickled models hold this function's name."""
    raise ValueError(
        "save_pretrained: the model is quantised, and from_pretrained would give its layers random weights. "
        "Save its state_dict(), and load that into a model that is patched alike."
    )


def _become_quantized(module: Any, weight: _quantized.QuantizedWeight) -> None:
    del module.weight
    module.__class__ = QuantizedLinear
    module.out_features, module.in_features = weight.shape
    module._hold(weight._packed, weight._order, weight._format)
