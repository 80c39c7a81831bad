"""How the tensors of a checkpoint map to a transformers model's parameters, by transformers' own rules."""

import copy
import importlib
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WHOLE = "gokern_whole_"


class Sources(NamedTuple):
    """The tensors that make one parameter. Of several, each list has one for each expert."""

    lists: list[list[str]]
    operations: list[Any]  # transformers' steps from them to the parameter

    def are_experts(self) -> bool:
        """Return whether each list is stacked, and the stacks' rows are then joined."""
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in self.operations]
        return steps == [("MergeModulelist", 0), ("Concatenate", 1)][: 1 + (len(self.lists) > 1)]


def model_class(name: Any) -> Any:
    """Return transformers' model class of that name, or None."""
    transformers = importlib.import_module("transformers")
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def skeleton(kind: Any, config: Any) -> Any:
    """Return a model that has no memory."""
    with torch.device("meta"):
        return kind(copy.deepcopy(config))


def sources(model: Any, names: Iterable[str]) -> dict[str, Sources]:
    """Group a checkpoint's names by the parameters that they load into. Those that have none are left out."""
    loading = importlib.import_module("transformers.core_model_loading")
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known, found = model.state_dict(), defaultdict[str, dict[str | None, list[str]]](lambda: defaultdict(list))
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if target in known:
            found[target][pattern].append(name)
        elif name in known:
            found[name][None].append(name)

    def ordered(lists: dict[str | None, list[str]]) -> Sources:
        if (rule := by_pattern.get(next(iter(lists)))) is None:
            return Sources(list(lists.values()), [])
        return Sources([lists.get(pattern, []) for pattern in rule.source_patterns], rule.operations)

    return {target: ordered(lists) for target, lists in found.items()}


def of_expert(name: str, expert: int) -> str:
    """Given the name of one expert's tensor, return that of another's."""
    return re.sub(r"\.\d+(?=\.\D[^.]*\.weight$)", f".{expert}", name)


def as_published(model: Any, tensors: dict[str, Tensor], *, split_experts: bool = True) -> dict[str, Tensor]:
    """Rename and split a model's tensors as its checkpoints have them."""
    if not split_experts:  # under another name, a stack meets only the rules that rename its module
        tensors = {re.sub(r"(?<=\.experts\.)(?=(gate_up|down)_proj$)", _WHOLE, name): t for name, t in tensors.items()}
    loading = importlib.import_module("transformers.core_model_loading")
    return {name.replace(_WHOLE, ""): each for name, each in loading.revert_weight_conversion(model, tensors).items()}
