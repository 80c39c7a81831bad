"""What `patch` reports."""

import collections
import dataclasses
import math
import re
from collections.abc import Container, Mapping
from typing import Any

from torch import nn

from ..._ops.quantized.speed import why_slower
from .._quantized_experts import QuantizedStack
from .._quantized_linear import QuantizedLinear
from . import experts

_UNITS = ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)


@dataclasses.dataclass(frozen=True, repr=False)
class PatchSummary:
    """What `patch` did, by the names of `model.named_modules()`. Printing it gives counts by class."""

    __module__ = "gokern.torch"

    replaced: dict[str, str]  # what each now runs
    left: dict[str, str]  # why each was left. Containers and the like are in neither.
    classes: dict[str, str]  # the class that each had
    parameter_share: float = 0.0  # of the model's parameters, those in layers that run on gokern
    flop_share: float = 0.0  # likewise of the FLOPs of one token's products with the weights
    unquantized: dict[str, int] = dataclasses.field(default_factory=dict)  # after quantising, each parameter's bytes
    generate: str = ""  # what a language model's `generate` runs as the model is now, and why if it is not the decoder
    slower: dict[str, str] = dataclasses.field(default_factory=dict)  # why a quantised layer is, than a dense one

    def __repr__(self) -> str:
        lines = []
        for title, entries in ("Replaced", self.replaced), ("Left", self.left):
            counts = collections.Counter((self.classes[name], text) for name, text in entries.items())
            width = max((len(kind) for kind in self.classes.values()), default=0)
            lines.append(f"{title}: {len(entries)}")
            lines += [f"{count:6}  {kind:{width}}  {text}" for (kind, text), count in counts.most_common()]
        lines += _sizes(self.unquantized) if self.unquantized else []
        slower = collections.Counter(self.slower.values())
        lines += [f"Slower than dense: {count} quantised layers, since {why}" for why, count in slower.items()]
        lines += [f"generate runs {self.generate}"] if self.generate else []
        shares = (
            f"{self.parameter_share:.1%} of the parameters, {self.flop_share:.1%} of the weights' FLOPs for a token"
        )
        return "\n".join([*lines, f"On gokern: {shares}"])


def _sizes(parameters: dict[str, int]) -> list[str]:
    """Return a line for the parameters whose names differ only in their numbers, the largest first."""
    groups = collections.defaultdict(list)
    for name, size in parameters.items():
        groups[re.sub(r"\b\d+\b", "*", name)].append(size)
    largest = sorted(groups.items(), key=lambda group: -sum(group[1]))
    lines = [f"{len(sizes):6}  {_spelled(sum(sizes)):>9}  {name}" for name, sizes in largest]
    return [f"Not quantised: {_spelled(sum(parameters.values()))}", *lines]


def _spelled(size: int) -> str:
    return next((f"{size / unit:.2f} {name}" for name, unit in _UNITS if size >= unit), f"{size} B")


def _count(weight: Any) -> int:
    return 0 if nn.parameter.is_lazy(weight) else int(weight.numel())


def shares(model: nn.Module, running: Container[nn.Module]) -> tuple[float, float]:
    """Return the shares of a model's parameters and FLOPs that some layers have. A tied parameter counts once."""
    sizes, ours, flops = dict[int, int](), set[int](), {False: 0.0, True: 0.0}
    chosen = _experts_for_a_token(model)
    for module in model.modules():
        own = {id(weight): (_count(weight), _uses(module, weight, chosen)) for weight in module.parameters(False)}
        if isinstance(module, QuantizedStack):
            shape = module.weight.shape
            own[id(module)] = math.prod(shape), (chosen or shape[0]) / shape[0]
        elif isinstance(module, QuantizedLinear):
            own[id(module)] = module.in_features * module.out_features, 1.0
        for key, (size, uses) in own.items():
            sizes[key] = size
            flops[module in running] += size * uses
        ours.update(own if module in running else ())
    return sum(sizes[key] for key in ours) / (sum(sizes.values()) or 1), flops[True] / (sum(flops.values()) or 1)


def _uses(module: nn.Module, weight: Any, chosen: int | None) -> float:
    """Return how often a token is multiplied by each of a parameter's values, on average."""
    if not _count(weight) or weight.ndim < 2 or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return 0.0
    if weight.ndim > 2 and weight.size(0) == 1:  # a class token, or a table of positions
        return 0.0
    if chosen and getattr(module, "num_experts", None) == weight.size(0) and "Experts" in type(module).__name__:
        return float(chosen / weight.size(0)) if weight.ndim == 3 else 0.0
    return 1.0


def _experts_for_a_token(model: nn.Module) -> int | None:
    found = (getattr(vars(module).get("config"), "num_experts_per_tok", None) for module in model.modules())
    return next((count for count in found if isinstance(count, int)), None)


def slower(model: nn.Module, packed: Mapping[nn.Module, tuple[Any, ...]]) -> dict[str, str]:
    """Return why the linear layers that are quantised, or are about to be, are slower than dense ones, if they are."""
    found, known = dict[str, str](), dict[Any, str | None]()
    for name, module in model.named_modules():
        weights = (module.weight,) if isinstance(module, QuantizedLinear) else packed.get(module, ())
        if len(weights) == 1:
            if (key := (weights[0]._text, weights[0].device, weights[0]._order is None)) not in known:
                known[key] = why_slower(weights[0])
            if why := known[key]:
                found[name] = why
    return found


def unquantized(model: nn.Module, quantized: Container[nn.Module]) -> dict[str, int]:
    """Return the bytes of each parameter that remains once some layers have lost their weights."""
    remaining: dict[int, tuple[str, int]] = {}
    for prefix, module in model.named_modules():
        lost = ("weight", *experts.WEIGHTS) if module in quantized else ()
        for name, weight in module.named_parameters(prefix, recurse=False):
            if name.rpartition(".")[2] not in lost:
                remaining.setdefault(id(weight), (name, _count(weight) * weight.itemsize))
    return dict(remaining.values())
