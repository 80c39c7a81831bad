"""Turns a model's linear layers into quantised ones."""

from typing import Any

from torch import nn

from ..._ops import quantized as _quantized
from .._pretrained import GUARDED
from .._pretrained import refuse_to_save as refuse_to_save
from .._quantized_linear import QuantizedLinear
from .formulas import Product

BITS = {None: 0, "int8": 8, "int4": 4}


def prepare(
    model: nn.Module, layers: dict[nn.Module, Product], quantize: str | None
) -> dict[nn.Module, _quantized.QuantizedWeight]:
    """Return the quantised weights of those among a model's linear layers that get one. It changes nothing."""
    if not quantize:
        return {}
    packed, heads, spared = {}, _output_layers(model), _spared(model)
    for module, formula in layers.items():
        named = (formula.weight, formula.bias or "bias") == ("weight", "bias") and hasattr(module, "bias")
        if named and module not in spared:
            weight = module.get_parameter("weight").detach()
            bits = 8 if module in heads else BITS[quantize]
            packed[module] = _quantized.quantize(weight.t() if formula.transposed else weight, bits=bits)
    return packed


def carry_out(model: nn.Module, packed: dict[nn.Module, _quantized.QuantizedWeight]) -> None:
    for module, codes in packed.items():
        _become_quantized(module, codes)
    for module in model.modules() if packed else ():  # other libraries' models have this method too
        saves = hasattr(type(module), "save_pretrained") and not _is_pefts(module)  # which saves only its adapters
        if saves and not hasattr(type(module), GUARDED) and any(part in packed for part in module.modules()):
            vars(module)["save_pretrained"] = refuse_to_save


def _is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _spared(model: nn.Module) -> set[nn.Module]:
    """Return the modules that an adapter trains, and those whose weight is read by a parent that does not call them."""
    spared = set[nn.Module]()
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            spared.add(module.out_proj)
        elif _is_pefts(module) and not hasattr(module, "peft_config"):  # that is, no wrapper of a whole model
            spared.update(
                part for part in module.modules() if not (_is_plain_lora(module) and part is module.base_layer)
            )
    return spared


def _is_plain_lora(module: Any) -> bool:
    """Return whether an adapter only calls the layer beneath it. DoRA reads its weight, and unmerging writes it."""
    kind = type(module)
    is_lora = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_lora and not getattr(module, "lora_variant", None) and not module.merged


def _output_layers(model: Any) -> list[nn.Module]:
    """Return the output layer of a language model, or those of the ones within a wrapper."""
    if hasattr(type(model), "get_output_embeddings"):
        head = model.get_output_embeddings()
        return list(head.modules()) if isinstance(head, nn.Module) else []  # an adapter may be around it
    return [layer for child in model.children() for layer in _output_layers(child)]


def _become_quantized(module: Any, weight: _quantized.QuantizedWeight) -> None:
    del module.weight
    module.__class__ = QuantizedLinear
    module.out_features, module.in_features = weight.shape
    module._hold(weight._packed, weight._order, weight._format)
