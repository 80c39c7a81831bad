"""Puts gokern's operations into a model that someone else wrote.

A module keeps its identity, parameters and hooks, and only its class is exchanged.
"""

import dataclasses
import fnmatch
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..._decoder import _rounding
from ..._runtime import _ahead
from .. import _generation
from . import attention, blocks, classes, migration, quantizing, reasons
from .classes import Plan
from .classes import blank as blank
from .formulas import Experts
from .quantizing import refuse_to_save as refuse_to_save
from .summary import PatchSummary, shares, slower, unquantized

__all__ = ["PatchSummary", "patch", "unpatch"]


def patch(
    model: nn.Module,
    *,
    quantize: str | None = None,
    fp8_activations: str | None = None,
    skip: str | Iterable[str] = (),
    force: bool = False,
) -> PatchSummary:
    """Make a model's norms, activations, linear layers, experts and attention run on gokern, and return what was done.

    It changes this instance alone, and only modules whose arithmetic it recognises. Each call at which torch is faster,
    for its device and type, stays with torch unless `force` is set. `skip` has patterns of the names of modules that
    are to be left, with all that is in them.

    `quantize`, "int8", "int4" or "fp8", also turns each linear layer into a `QuantizedLinear` and experts into
    `QuantizedExperts`, for good. Routers stay dense, and a language model's output layer always gets int8.
    Without it, the state dict's keys are unchanged.

    A linear layer from `quantize="fp8"`, or from a checkpoint that declares so, also rounds its input to FP8 in
    inference. `fp8_activations` says when: "auto" in 16-bit calls of over 128 rows on Hopper, "always" or "never".
    None keeps each layer's setting, which starts as "auto".
    """
    _check_model("patch", model)
    _rounding.check("patch", quantize)
    if fp8_activations is not None:
        _rounding.check_fp8_activations("patch", fp8_activations)
    if not isinstance(force, bool):
        raise TypeError(f"patch: force is {force!r}, but must be True or False")

    # Whatever can fail comes before the first change.
    skipped = _skipped(model, skip)
    left = {
        module: why
        for module in model.modules()
        if (why := "skipped" if module in skipped else classes.objection(module))
    }
    free = [module for module in _parts_first(model) if module not in left]
    plans = {module: plan for module in free if (plan := classes.plan_layer(module, force))}
    formulas = {module: plan.record.formula for module, plan in plans.items() if not reasons.unusable(module)}
    packed = quantizing.prepare(model, formulas, quantize)
    plans = {module: plan for module, plan in plans.items() if module not in packed}
    roles = {
        module: classes.role(module, plans[module].record if module in plans else None) for module in model.modules()
    }
    roles |= {module: "linear" for module, weights in packed.items() if len(weights) == 1}
    for module in free:
        if module not in plans and module not in packed and (plan := classes.plan_block(module, force, roles, skipped)):
            plans[module], roles[module] = plan, classes.role(module, plan.record)
    summary = _summary(model, plans, left, quantizing.describe(packed))
    summary = dataclasses.replace(summary, slower=slower(model, packed))
    if quantize:
        summary = dataclasses.replace(summary, unquantized=unquantized(model, packed))

    _ahead.switch(wanted=True)
    attention.register()
    unpatch(model)
    migration.prepare(model, packed)
    quantizing.carry_out(model, packed)
    if fp8_activations is not None:
        quantizing.set_fp8_activations(model, fp8_activations)
    for module, plan in plans.items():
        classes.carry_out(module, plan)
    return dataclasses.replace(summary, generate=_generation.switch_on(model, force, skipped))


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. Quantised layers stay as they are, since their weights are gone."""
    _check_model("unpatch", model)
    for module in model.modules():
        attention.switch_off(module)
        _generation.switch_off(module)
        classes.undo(module)


def _check_model(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model is of type {type(model).__name__}, but must be a torch.nn.Module")


def _skipped(model: nn.Module, skip: Any) -> set[nn.Module]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    named, skipped = dict(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"patch: skip has {pattern!r}, but must have patterns of module names, such as '*.mlp'")
        names = [name for name in named if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"patch: skip has {pattern!r}, which matches no name in model.named_modules()")
        skipped.update(*(named[name].modules() for name in names))
    return skipped


def _parts_first(model: nn.Module, seen: set[nn.Module] | None = None) -> Iterator[nn.Module]:
    seen = set() if seen is None else seen
    seen.add(model)
    for part in model.children():
        if part not in seen:
            yield from _parts_first(part, seen)
    yield model


def _summary(
    model: nn.Module, plans: dict[nn.Module, Plan], left: dict[nn.Module, str], quantized: dict[nn.Module, str]
) -> PatchSummary:
    summary, any_weight = PatchSummary({}, {}, {}), next(model.parameters(), torch.empty(0, device="cpu"))
    fused = {
        module._modules.get(name) for module, plan in plans.items() if plan.block for name in plan.block.activations
    }
    mixtures = [module for module, plan in plans.items() if isinstance(plan.record.formula, Experts)]
    fused.update(part for module in mixtures for part in module.children())
    running, gone = set[nn.Module](), {part for module in quantized for part in module.children()}
    for name, module in model.named_modules():
        if module in gone:
            continue
        kind, does, why = classes.original_class(module), quantized.get(module, ""), left.get(module, "")
        if module in plans:
            does, why = reasons.describe(module, plans[module], next(module.parameters(), any_weight), module in fused)
        elif not (does or why or module._modules):
            why = "not recognised"
        elif not (does or why) and kind.forward is not nn.Module.forward and not blocks.has_source(kind.forward):
            why = "its forward has no source that matches it"
        if does or why:
            summary.classes[name] = kind.__name__
            (summary.replaced if does else summary.left)[name] = does or why
        if kind.__module__ == "gokern.torch" or (does and (module in quantized or plans[module].block is None)):
            running.add(module)
    parameter_share, flop_share = shares(model, running)
    return dataclasses.replace(summary, parameter_share=parameter_share, flop_share=flop_share)
