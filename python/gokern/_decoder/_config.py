"""Reads a checkpoint's config.json, in the spellings of transformers 4 and 5."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from . import _quantization, _rope
from ._settings import Settings

DTYPES = "float32", "bfloat16", "float16"
FULL, SLIDING = "full_attention", "sliding_attention"

# A saved configuration may leave out what equals its family's default.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
_GEMMA |= {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "sliding_window": 4096}
_GEMMA |= {"tie_word_embeddings": True, "eos_token_id": 1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048, "eos_token_id": 2},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096, "eos_token_id": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": _GEMMA
    | {"max_position_embeddings": 8192, "vocab_size": 256000}
    | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    "gemma3_text": _GEMMA | {"max_position_embeddings": 131072, "vocab_size": 262208, "rope_theta": 1e6},
    "phi3": {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    | {"rms_norm_eps": 1e-5, "eos_token_id": 32000},
    "mixtral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"eos_token_id": 2, "num_experts_per_tok": 2},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts_per_tok": 8},
    "gpt_oss": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5}
    | {"rope_theta": 150000, "sliding_window": 128, "attention_bias": True, "num_experts_per_tok": 4},
}
_EXPERTS = {"mixtral": 8, "qwen3_moe": 128, "gpt_oss": 128}  # how many a layer has by default
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
GPT_OSS_LIMIT, GPT_OSS_ALPHA = 7.0, 1.702  # of its gate
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh"}

# These have no bearing on the logits of text. From max_length on, they are transformers 4's settings of `generate`.
_HARMLESS = frozenset(
    """_name_or_path _attn_implementation_autoset auto_map transformers_version transformers.js_config is_llama_config
    unsloth_version unsloth_fixed bos_token_id pad_token_id use_cache cache_implementation initializer_range
    pretraining_tp attention_dropout embd_pdrop resid_pdrop gradient_checkpointing return_dict output_attentions
    output_hidden_states chunk_size_feed_forward id2label label2id torch_dtype dtype architectures max_sequence_length
    attn_implementation _attn_implementation tokenizer_class torchscript use_bfloat16 tf_legacy_loss pruned_heads
    is_decoder add_cross_attention tie_encoder_decoder max_length min_length do_sample early_stopping num_beams
    num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate
    remove_invalid_values output_router_logits router_aux_loss_coef router_jitter_noise name_or_path model_name
    _flash_attn_2_enabled""".split()  # noqa: SIM905
)
_HARMLESS |= set(_quantization.KEYS)  # which `Checkpoint` reads
_OF_IMAGES = "vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index"
# Published checkpoints have these, though their families do not read them.
_MUST_BE_OFF = "attention_bias", "mlp_bias", "lm_head_bias", "rope_interleaved", "use_mrope", "is_encoder_decoder"


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The experts that take the MLP's place in some layers."""

    layers: frozenset[int]
    experts: int
    intermediate: int
    top_k: int
    normalized: bool  # whether a token's weights add up to 1


@dataclasses.dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    width: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    eps: float
    activation: str
    attention_scale: float
    attention_softcap: float | None
    logit_softcap: float | None
    windows: tuple[int | None, ...]  # one for each layer, as are the ropes
    ropes: tuple[_rope.Rope, ...]
    biased: tuple[str, ...]  # the linear layers of a block that have a bias
    mixture: Mixture | None
    tied: bool
    dtype: str | None
    stop: tuple[int, ...]
    with_images: bool  # whether the weights are those of a larger model, which also has an image encoder

    @property
    def is_gemma(self) -> bool:
        return self.family.startswith("gemma")


def end_tokens(settings: Settings, default: tuple[int, ...] = ()) -> tuple[int, ...]:
    value = settings.get("eos_token_id", list(default))
    tokens = tuple(value) if isinstance(value, list) else (value,)
    if not all(type(token) is int and token >= 0 for token in tokens):
        raise settings.wrong("eos_token_id", "be a token's number, or a list of them")
    return tokens


def read(values: Mapping[str, Any], where: str = "config.json") -> Config:
    outer = Settings(values, where)
    family = outer.choice("model_type", [*_DEFAULTS, "gemma3"])
    names = outer.get("architectures", [])
    if not isinstance(names, list) or not all(str(name).endswith(("CausalLM", "Generation")) for name in names):
        raise outer.wrong("architectures", "name a causal language model")
    dtype = outer.get("dtype", outer.get("torch_dtype"))
    if family != "gemma3":
        return _text(Settings(values, where, _DEFAULTS[family]), family, dtype)
    text = _text(outer.section("text_config", _DEFAULTS["gemma3_text"]), "gemma3_text", dtype)
    stop, tied = end_tokens(outer, text.stop), outer.flag("tie_word_embeddings", True)
    outer.finish(_HARMLESS.union(_OF_IMAGES))
    if text.logit_softcap is not None:
        raise ValueError(
            f"Decoder.load: {where} sets final_logit_softcapping, which Gemma 3 with images does not apply"
        )
    return dataclasses.replace(text, stop=stop, tied=tied, with_images=True)


def _text(settings: Settings, family: str, dtype: Any) -> Config:
    settings.choice("model_type", [family], family)
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads, head_dim = settings.count("num_key_value_heads", heads), settings.count("head_dim", width // heads)
    if heads % kv_heads:
        raise settings.wrong("num_key_value_heads", f"divide the {heads} attention heads")
    positions, gemma = settings.count("max_position_embeddings"), family.startswith("gemma")
    kinds, window = _layer_kinds(settings, family)
    ropes = _ropes(settings, family, head_dim, positions)

    def softcap(name: str, applied: bool) -> float | None:
        return settings.number(name) if applied and settings.has(name) else None

    if gemma:
        settings.get("hidden_act")  # the first Gemma's name for it, which later ones ignore
    activation = ("hidden_activation", "gelu_pytorch_tanh") if gemma else ("hidden_act", "silu")
    config = Config(
        family=family,
        vocabulary=settings.count("vocab_size"),
        width=width,
        intermediate=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        positions=positions,
        eps=settings.number("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[settings.choice(activation[0], _ACTIVATIONS, activation[1])],
        attention_scale=(settings.number("query_pre_attn_scalar") if gemma else head_dim) ** -0.5,
        attention_softcap=softcap("attn_logit_softcapping", family == "gemma2"),
        logit_softcap=softcap("final_logit_softcapping", gemma),
        windows=tuple(window if kind == SLIDING else None for kind in kinds),
        ropes=tuple(ropes[kind] for kind in kinds),
        biased=_biased(settings, family),
        mixture=_mixture(settings, family, len(kinds)) if family in _EXPERTS else None,
        tied=settings.flag("tie_word_embeddings"),
        dtype=dtype if dtype in DTYPES else None,
        stop=end_tokens(settings),
        with_images=False,
    )
    if settings.flag("use_bidirectional_attention"):
        raise settings.wrong("use_bidirectional_attention", "be false")
    for name in "full_attn_mod", "interpolate_factor":  # which Phi-4-mini has
        if settings.number(name, 1) != 1:
            raise settings.wrong(name, "be 1")
    settings.finish(_HARMLESS)
    return config


def _mixture(settings: Settings, family: str, count: int) -> Mixture:
    experts = settings.count("num_local_experts", settings.count("num_experts", _EXPERTS[family]))
    if settings.count("num_experts", experts) != experts:
        raise settings.wrong("num_experts", f"equal num_local_experts, {experts}")
    if (top_k := settings.count("num_experts_per_tok")) > experts:
        raise settings.wrong("num_experts_per_tok", f"be at most the number of experts, {experts}")
    fixed: dict[str, Any] = {}  # what published files set for another implementation
    if family == "gpt_oss":
        settings.get("initial_context_length")
        fixed = {"experts_per_token": top_k, "swiglu_limit": GPT_OSS_LIMIT, "hidden_act": "silu"}
    elif family == "qwen3_moe":
        fixed = {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}
    for name, value in fixed.items():
        if settings.get(name, value) != value:
            raise settings.wrong(name, f"be {str(value).lower()}")
    if family != "qwen3_moe":
        return Mixture(frozenset(range(count)), experts, settings.count("intermediate_size"), top_k, True)
    step, dense = settings.count("decoder_sparse_step", 1), settings.get("mlp_only_layers", [])
    if not isinstance(dense, list) or not all(type(layer) is int for layer in dense):
        raise settings.wrong("mlp_only_layers", "be a list of layers' numbers")
    layers = frozenset(range(step - 1, count, step)).difference(dense)
    return Mixture(layers, experts, settings.count("moe_intermediate_size"), top_k, settings.flag("norm_topk_prob"))


def _biased(settings: Settings, family: str) -> tuple[str, ...]:
    read = _MUST_BE_OFF[: 2 if family == "llama" else family not in ("mistral", "mixtral", "qwen2", "phi3")]
    for name in _MUST_BE_OFF:
        if settings.flag(name) and name not in read:
            raise settings.wrong(name, f"be false for {family}")
    attention = ("q_proj", "k_proj", "v_proj", "o_proj")[
        : 3 if family == "qwen2" else 4 * settings.flag("attention_bias")
    ]
    return attention + ("gate_proj", "up_proj", "down_proj") * settings.flag("mlp_bias")


def _layer_kinds(settings: Settings, family: str) -> tuple[list[str], int | None]:
    """Return each layer's kind of attention, and the window of those that slide."""
    layers = range(settings.count("num_hidden_layers"))
    window = None
    if family.startswith("qwen") and not settings.flag("use_sliding_window"):
        settings.get("sliding_window")
    elif family != "llama" and settings.has("sliding_window"):
        window = settings.count("sliding_window")
    if family == "qwen3_moe":
        settings.get("max_window_layers")  # which it does not read
    if family in ("llama", "mistral", "phi3", "mixtral", "qwen3_moe"):
        alike = [SLIDING if window else FULL for _ in layers]
        if settings.get("layer_types", alike) != alike:
            raise settings.wrong("layer_types", f"have {alike[0]} for each layer of {family}")
        return alike, window
    if family.startswith("qwen"):
        first = settings.count("max_window_layers", least=0)
        sliding = [window is not None and layer >= first for layer in layers]
    else:
        settings.get("sliding_window_size")  # some of Gemma 2's checkpoints repeat the window
        period = 2
        if family == "gemma3_text":
            period = settings.count("sliding_window_pattern", settings.count("_sliding_window_pattern", 6))
        sliding = [(layer + 1) % period > 0 for layer in layers]
    kinds = settings.get("layer_types", [SLIDING if slides else FULL for slides in sliding])
    if not isinstance(kinds, list) or len(kinds) != len(layers) or any(kind not in (FULL, SLIDING) for kind in kinds):
        raise settings.wrong("layer_types", f"have {FULL} or {SLIDING} for each of the {len(layers)} layers")
    if SLIDING in kinds and window is None:
        raise settings.wrong("sliding_window", f"be set and in use, since some layers have {SLIDING}")
    return kinds, window


def _ropes(settings: Settings, family: str, head_dim: int, positions: int) -> dict[str, _rope.Rope]:
    """Return the rotary embedding of each kind of layer."""
    name = "rope_parameters" if settings.has("rope_parameters") else "rope_scaling"
    if settings.has("rope_scaling") and settings.get("rope_scaling") != settings.get(name):
        raise settings.wrong("rope_scaling", "be left out beside rope_parameters")
    outer: dict[str, Any] = {"rope_theta": settings.number("rope_theta", 1e4)}
    if family == "phi3":
        outer["partial_rotary_factor"] = settings.number("partial_rotary_factor", 1)
    elif settings.number("partial_rotary_factor", 1) != 1:
        raise settings.wrong("partial_rotary_factor", f"be 1 for {family}")

    def rope(section: Settings) -> _rope.Rope:
        if family != "phi3" and section.number("partial_rotary_factor", 1) != 1:
            raise section.wrong("partial_rotary_factor", f"be 1 for {family}")
        aliases = {"su": "longrope", "yarn": "longrope"} if family == "phi3" else {}
        return _rope.read(section, head_dim, positions, aliases)

    if family == "gemma3_text":
        local = {"rope_theta": settings.number("rope_local_base_freq", 1e4)}
        if name == "rope_scaling":
            return {FULL: rope(settings.section(name, outer)), SLIDING: rope(Settings(local, settings.where))}
        both = settings.section(name)
        ropes = {FULL: rope(both.section(FULL, outer)), SLIDING: rope(both.section(SLIDING, local))}
        both.finish()
        return ropes
    if family == "gpt_oss" and not settings.has(name):
        outer |= _GPT_OSS_ROPE
    section = settings.section(name, outer)
    if settings.has(original := "original_max_position_embeddings"):  # which counts for more than the section's own
        section = Settings(settings.get(name, {}) | {original: settings.count(original)}, section.where, outer)
    return dict.fromkeys((FULL, SLIDING), rope(section))
