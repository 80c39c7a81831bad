"""Makes transformers' own methods right for a model with quantised layers.

A layer does not know which models hold it, and transformers asks no layer before it writes or resizes. So the methods
are wrapped on the models' base class, and pass other models' calls on.
"""

import functools
import sys
from typing import Any, NoReturn

from torch import nn

from . import _saving

GUARDED = "_gokern_guarded"  # marks the class whose methods are wrapped


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """Stand in for the `save_pretrained` of another library's model. Pickled models hold this function's name."""
    raise _saving.refusal("the model is quantised, and from_pretrained would give its layers random weights")


def guard_against(quantized: type[nn.Module]) -> None:
    """Wrap the methods, if transformers' models are in use and that has not been done."""
    models: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if models is None or GUARDED in vars(models):
        return
    save, resize = models.save_pretrained, models.resize_token_embeddings

    def within(part: Any) -> dict[str, nn.Module]:
        modules = part.named_modules(remove_duplicate=False) if isinstance(part, nn.Module) else ()
        return {name: module for name, module in modules if isinstance(module, quantized)}

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        only_adapters = getattr(self, "_hf_peft_config_loaded", False)  # which is so after `add_adapter`
        if only_adapters or not (layers := within(self)):
            return save(self, *args, **kwargs)
        return _saving.save(save, self, layers, *args, **kwargs)

    @functools.wraps(resize)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        if within(self.get_output_embeddings()):
            raise ValueError(
                "resize_token_embeddings: the output layer is quantised. Resize the model first, or skip that layer."
            )
        return resize(self, *args, **kwargs)

    models.save_pretrained, models.resize_token_embeddings = save_pretrained, resize_token_embeddings
    setattr(models, GUARDED, True)
