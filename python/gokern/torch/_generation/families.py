"""The models of transformers that the decoder serves, and where each keeps its parts."""

from typing import Any, NamedTuple

from ..._decoder._loading import norms_of


class UnservedError(Exception):
    """The decoder cannot give exactly what transformers' loop would. The text says why."""


class Family(NamedTuple):
    name: str  # the text model's `model_type`
    with_images: bool
    norms: dict[str, str]

    @property
    def is_gemma(self) -> bool:
        return self.name.startswith("gemma")

    @property
    def has_layer_types(self) -> bool:
        return self.name in ("qwen2", "qwen3", "gpt_oss") or self.is_gemma

    @property
    def router(self) -> str | None:
        """Return the name of the router in an MLP that has experts, if the family has such."""
        return {"mixtral": "gate", "qwen3_moe": "gate", "gpt_oss": "router"}.get(self.name)

    def body(self, model: Any) -> Any:
        """Return the module that holds the embedding and the layers."""
        return model.model.language_model if self.with_images else model.model


_FAMILIES = {
    (f"transformers.models.{package}.modeling_{package}", kind): Family(name, "Conditional" in kind, norms_of(name))
    for package, kind, name in [
        ("llama", "LlamaForCausalLM", "llama"),
        ("mistral", "MistralForCausalLM", "mistral"),
        ("qwen2", "Qwen2ForCausalLM", "qwen2"),
        ("qwen3", "Qwen3ForCausalLM", "qwen3"),
        ("gemma2", "Gemma2ForCausalLM", "gemma2"),
        ("gemma3", "Gemma3ForCausalLM", "gemma3_text"),
        ("gemma3", "Gemma3ForConditionalGeneration", "gemma3_text"),
        ("phi3", "Phi3ForCausalLM", "phi3"),
        ("mixtral", "MixtralForCausalLM", "mixtral"),
        ("qwen3_moe", "Qwen3MoeForCausalLM", "qwen3_moe"),
        ("gpt_oss", "GptOssForCausalLM", "gpt_oss"),
    ]
}


def family_of(kind: type) -> Family | None:
    """Return the family that a class is named for. `verification` finds out whether it computes that."""
    return _FAMILIES.get((kind.__module__, kind.__qualname__))
