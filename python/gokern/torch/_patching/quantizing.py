"""Turns a model's linear layers and experts into quantised ones."""

from typing import Any

from torch import nn

from ..._decoder import _rounding
from ..._ops import quantized as _quantized
from .._pretrained import GUARDED
from .._pretrained import refuse_to_save as refuse_to_save
from .._quantized_experts import QuantizedExperts, check_weights
from .._quantized_linear import QuantizedLinear, QuantizedModule
from . import classes, experts
from .formulas import Experts, Product
from .queries import formula_of
from .records import is_unobserved

Packed = dict[nn.Module, tuple[_quantized.QuantizedWeight, ...]]  # a linear layer's weight, or the experts' two


def prepare(model: nn.Module, formulas: dict[nn.Module, Any], quantize: str | None) -> Packed:
    """Return the quantised weights of those among a model's recognised modules that get some. It changes nothing."""
    if not quantize:
        return {}
    packed: Packed = {}
    heads, spared = _output_layers(model), _spared(model) | _routers(model)
    for module, formula in formulas.items():
        if names := () if module in spared else _weights(module, formula):
            options = _rounding.options(quantize, module in heads)
            weights = (module.get_parameter(name).detach() for name in names)
            packed[module] = tuple(_quantized.quantize(w.mT if formula.transposed else w, **options) for w in weights)
    return packed


def _weights(module: Any, formula: Any) -> tuple[str, ...]:
    """Return the names of the weights that a module would lose."""
    if isinstance(formula, Experts):
        known = module.config._experts_implementation in formula.implementations
        return experts.WEIGHTS if known and all(map(is_unobserved, module.children())) else ()
    named = isinstance(formula, Product) and (formula.weight, formula.bias or "bias") == ("weight", "bias")
    return ("weight",) if named and hasattr(module, "bias") else ()


def describe(packed: Packed) -> dict[nn.Module, str]:
    """Return what each module will run."""
    return {module: f"{first._format.name} {'moe' if rest else 'linear'}" for module, (first, *rest) in packed.items()}


def carry_out(model: nn.Module, packed: Packed) -> None:
    for module, weights in packed.items():
        if len(weights) == 1:
            _become_quantized(module, weights[0], _rounding.activations(weights[0]._format))
        else:
            become_quantized_experts(module, *weights)
    for module in model.modules() if packed else ():  # other libraries' models have this method too
        saves = hasattr(type(module), "save_pretrained") and not _is_pefts(module)  # which saves only its adapters
        if saves and not hasattr(type(module), GUARDED) and any(part in packed for part in module.modules()):
            vars(module)["save_pretrained"] = refuse_to_save


def set_fp8_activations(model: nn.Module, when: str) -> None:
    for module in model.modules():
        if isinstance(module, QuantizedModule):
            module.fp8_activations = when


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


def _routers(model: nn.Module) -> set[nn.Module]:
    """Return the layers beside some experts that have an output for each. Rounding those would change the choice."""
    routers = set[nn.Module]()
    for block in model.modules():
        for count in filter(None, map(experts.count_in, block.children())):
            routers.update(part for part in block.modules() if getattr(part, "out_features", None) == count)
    return routers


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


def _become_quantized(module: Any, weight: _quantized.QuantizedWeight, activations: tuple[Any, ...] | None) -> None:
    del module.weight
    module.__class__, module.activations = QuantizedLinear, activations
    module.out_features, module.in_features = weight.shape
    module._hold(weight._packed, weight._order, weight._format)


def become_quantized_experts(
    module: Any, gate_up: _quantized.QuantizedWeight, down: _quantized.QuantizedWeight
) -> None:
    """Make a module of transformers' experts a `QuantizedExperts`. The rows are in its own order, outputs first."""
    check_weights(gate_up, down)
    if not isinstance(formula := formula_of(module), Experts):
        raise ValueError(f"{type(module).__name__} computes something else than gokern.moe, and cannot be quantised")
    dense = module.down_proj.mT if formula.transposed else module.down_proj
    if dense.shape != down.shape:
        raise ValueError(f"{type(module).__name__} needs a down of shape {tuple(dense.shape)}, not {down.shape}")
    classes.undo(module)
    for name in *experts.WEIGHTS, *list(module._modules):
        delattr(module, name)
    module.__class__ = QuantizedExperts
    for name in () if formula.biased else experts.BIASES:
        vars(module).pop(name, None)
        module.register_parameter(name, None)
    module._hold(gate_up, down, formula.activation, formula.interleaved, formula.alpha, formula.limit)
