"""Makes transformers refuse, before it changes anything, what it would get wrong in a model with quantised layers.

A layer does not know which models hold it, so the checks go on their base class. They pass other models' calls on.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

GUARDED = "_gokern_guarded"  # marks the class that has the checks


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """Stand in for a quantised model's `save_pretrained`. Pickled models hold this function's name."""
    raise ValueError(
        "save_pretrained: the model is quantised, and from_pretrained would give its layers random weights. "
        "Save its state_dict(), and load that into a model that is patched alike."
    )


def _refuse_to_resize() -> NoReturn:
    raise ValueError(
        "resize_token_embeddings: the output layer is quantised. Resize the model first, or skip that layer."
    )


def _saved_part(model: Any) -> Any:
    """After `add_adapter`, transformers saves only the adapters."""
    return None if getattr(model, "_hf_peft_config_loaded", False) else model


def guard_against(quantized: type[nn.Module]) -> None:
    """Add the checks, if transformers' models are in use and do not have them yet."""
    models = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if models is not None and GUARDED not in vars(models):
        setattr(models, GUARDED, True)
        _guard(models, "save_pretrained", quantized, _saved_part, refuse_to_save)
        _guard(
            models, "resize_token_embeddings", quantized, lambda model: model.get_output_embeddings(), _refuse_to_resize
        )


def _guard(
    models: type, name: str, quantized: type[nn.Module], part_of: Callable[[Any], Any], refuse: Callable[[], NoReturn]
) -> None:
    method = getattr(models, name)

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        part = part_of(self)
        if isinstance(part, nn.Module) and any(isinstance(module, quantized) for module in part.modules()):
            refuse()
        return method(self, *args, **kwargs)

    setattr(models, name, guarded)
