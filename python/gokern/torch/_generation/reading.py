"""Describes a patched model to the decoder, as it is at this moment.

This runs at each call of `generate`, over hundreds of modules, so it reads their dicts directly.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._decoder._config import FULL, SLIDING
from ..._decoder._description import Block, Description, Linear, Mixture, Norm, Rotary
from ..._decoder._rope import Rope
from ..._decoder._rounding import Fp8Input
from .. import _fp8_inputs
from .._patching import experts, formulas
from .._patching.classes import original_class
from .._patching.records import RECORD, bypassable, hold, is_unobserved
from .._quantized_experts import QuantizedExperts, QuantizedStack
from .._quantized_linear import QuantizedLinear
from .families import Family, UnservedError

_TYPES = torch.float32, torch.bfloat16, torch.float16
_PLAIN = nn.Parameter, Tensor
_STATIC_ROPES = "default", "linear", "llama3", "yarn"


def roles(family: Family, model: Any) -> dict[str, nn.Module]:
    """Return one module for each role whose arithmetic `patch` does not recognise by itself."""
    body = family.body(model)
    layer = body.layers[0]
    found = {"model": model, "body": body, "embedding": body.embed_tokens, "rotary": body.rotary_emb, "layer": layer}
    found["attention"] = layer.self_attn
    for mlp in (each.mlp for each in body.layers):
        has_experts = family.router in mlp._modules
        found |= {"mixture": mlp, "router": mlp._modules[family.router]} if has_experts else {"mlp": mlp}
    return found | ({"outer": model.model} if family.with_images else {})


def has_hooks(module: nn.Module) -> bool:
    """transformers leaves hooks behind once it has returned hidden states. They do nothing in other calls."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)


class Reader:
    """Reads one model once. `kinds` has the class of each of `roles`, and `tables` gives a rotary embedding's.

    Two readings with equal `signature`s have the same settings, and the same arrays at the same addresses.
    """

    def __init__(
        self, model: Any, family: Family, kinds: Mapping[str, type], tables: Callable[[Rope, torch.device], Rotary]
    ) -> None:
        self._model, self._family, self._kinds, self._tables = model, family, kinds, tables
        self.signature: list[Any] = []
        self.limit: int | None = None  # the length beyond which the model computes something else
        self._rotaries: dict[str, Rotary] = {}
        self._heads: set[tuple[int, int, int]] = set()

    def read(self) -> Description:
        model, family = self._model, self._family
        self._block(model, "model")
        if family.with_images:
            self._block(model.model, "outer")
        parts = self._block(body := family.body(model), "body")
        self._config = config = body.config
        embedding, scale = self._embedding(parts["embed_tokens"])
        self._block(parts["rotary_emb"], "rotary")
        self._rotary_module = parts["rotary_emb"]
        self._caps = family.name == "gemma2" and config._attn_implementation != "sdpa"  # which leaves the softcap out
        if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
            raise UnservedError("its attention is not causal")
        if family.name == "phi3":  # which drops its cache there, whatever its rotary embedding
            self.limit = config.original_max_position_embeddings

        layers = list(parts["layers"])[: config.num_hidden_layers]
        window = None if family.name == "llama" else config.sliding_window
        kinds = config.layer_types if family.has_layer_types else [SLIDING if window else FULL] * len(layers)
        if not layers or not set(kinds) <= {FULL, SLIDING if window else FULL}:
            raise UnservedError("its layer_types are not known")
        blocks = tuple(self._layer(layer, i, kinds[i], window) for i, layer in enumerate(layers))
        if len(self._heads) > 1:
            raise UnservedError("its layers differ in their heads")
        softcap = model.config.final_logit_softcapping if family.is_gemma and not family.with_images else None
        self.signature += [scale, softcap, *self._heads]
        heads, kv_heads, head_dim = self._heads.pop()
        return Description(
            embedding=embedding,
            embedding_scale=scale,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            blocks=blocks,
            final_norm=self._norm(parts["norm"]),
            head=self._linear(model.lm_head),
            softcap=softcap,
        )

    def _refusal(self, module: Any, why: str) -> UnservedError:
        name = next((name for name, each in self._model.named_modules() if each is module), "a part")
        return UnservedError(f"{name or 'the model'} {why}")

    def _not_itself(self, module: Any) -> UnservedError:
        if has_hooks(module):
            return self._refusal(module, "has a hook")
        if "forward" in vars(module):
            return self._refusal(module, "has had its forward wrapped")
        kind = original_class(module)
        return self._refusal(module, f"is a {kind.__module__}.{kind.__name__} that is not as `patch` found or knows it")

    def _block(self, module: Any, role: str) -> dict[str, Any]:
        """Return the parts of a module, if calling it only runs the `forward` that has been verified."""
        own, kind = module.__dict__, self._kinds[role]
        if type(module) is not kind:
            forward = own[RECORD].forward if RECORD in own else kind.forward  # type: ignore[attr-defined]
            if original_class(module) is not kind or type(module).forward is not forward:
                raise self._not_itself(module)
        if "forward" in own or ((own["_forward_hooks"] or own["_forward_pre_hooks"]) and has_hooks(module)):
            raise self._not_itself(module)
        parts: dict[str, Any] = own["_modules"]
        return parts

    def _formula(self, module: Any, kind: type) -> Any:
        record = bypassable(module)
        if record is None or type(record.formula) is not kind or type(module).__call__ is not nn.Module.__call__:
            raise self._not_itself(module)
        return record.formula

    def _tensor(self, module: Any, tensor: Any, dtype: torch.dtype | None) -> Any:
        """`dtype` is the type that it must have, if any."""
        if tensor is None:
            self.signature.append(None)
            return None
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
            raise self._refusal(module, "has weights that are not plain tensors")
        if tensor.device != self._device:
            raise self._refusal(module, f"is on {tensor.device}, and the embedding is on {self._device}")
        if dtype is not None and tensor.dtype is not dtype:
            raise self._refusal(module, f"has {tensor.dtype}, and the embedding has {dtype}")
        self.signature += (tensor.data_ptr(), tensor.shape, tensor.stride())
        return tensor

    def _embedding(self, module: Any) -> tuple[Tensor, float]:
        self._block(module, "embedding")
        self._like, self._device, self._dtype = module.weight, module.weight.device, module.weight.dtype
        if self._device.type not in ("cuda", "cpu") or self._dtype not in _TYPES:
            raise UnservedError(f"its weights have {self._dtype} and are on {self._device}")
        if module.max_norm is not None:
            raise self._refusal(module, "has a max_norm")
        self.signature += [self._device, self._dtype]
        return self._tensor(module, module.weight, self._dtype), float(getattr(module, "embed_scale", 1))

    def _linear(self, module: Any) -> Linear:
        parameters = module._parameters
        if type(module) is QuantizedLinear and is_unobserved(module):
            return self._quantized(module, parameters["bias"], _fp8_inputs.of_layer(module, self._like))
        formula = self._formula(module, formulas.Product)
        if formula.transposed or (formula.weight, formula.bias or "bias") != ("weight", "bias"):
            raise self._not_itself(module)
        weight, bias = parameters["weight"], parameters["bias"] if formula.bias else None
        return Linear(self._tensor(module, weight, self._dtype), self._tensor(module, bias, self._dtype))

    def _quantized(self, module: Any, bias: Any, fp8_input: Fp8Input | None = None) -> Linear:
        for buffer in module._buffers.values():
            self._tensor(module, buffer, None)
        linear = Linear(module.weight, self._tensor(module, bias, self._dtype), fp8_input)
        self.signature += (linear.format, fp8_input)
        return linear

    def _norm(self, module: Any) -> Norm:
        formula = self._formula(module, formulas.Norm)
        if formula.kind != "rms_norm" or formula.eps is None or formula.weight is None or formula.bias is not None:
            raise self._refusal(module, "is not an RMS norm with a weight and an eps")
        self.signature += (formula.eps, formula.offset)
        return Norm(self._tensor(module, module._parameters[formula.weight], self._dtype), formula.eps, formula.offset)

    def _layer(self, layer: Any, index: int, kind: str, window: int | None) -> Block:
        parts = self._block(layer, "layer")
        attention, fused = parts["self_attn"], self._family.name == "phi3"
        inner, mlp, own = self._block(attention, "attention"), parts["mlp"], attention.__dict__
        window = window if kind == SLIDING else None
        if not own["is_causal"] or own["layer_idx"] != index or own.get("sliding_window", window) != window:
            raise self._refusal(attention, "has settings that differ from the configuration's")
        if own["config"] is not self._config:
            raise self._refusal(attention, "has a configuration of its own")
        if own["training"] and own["attention_dropout"]:
            raise self._refusal(attention, "is in training mode, with dropout")
        for name in ("resid_attn_dropout", "resid_mlp_dropout") if fused else ():
            if original_class(dropout := parts[name]) is not nn.Dropout or not is_unobserved(dropout):
                raise self._not_itself(dropout)
            if dropout.training and dropout.p:
                raise self._refusal(dropout, "is in training mode")

        qkv = tuple(
            [self._linear(inner[name]) for name in (("qkv_proj",) if fused else ("q_proj", "k_proj", "v_proj"))]
        )
        head_dim, softcap = own["head_dim"], own["attn_logit_softcapping"] if self._caps else None
        if fused:
            heads, kv_heads = self._config.num_attention_heads, own["num_key_value_heads"]
        else:
            heads, kv_heads = qkv[0].weight.shape[0] // head_dim, qkv[1].weight.shape[0] // head_dim
        self._heads.add((heads, kv_heads, head_dim))
        self.signature += (own["scaling"], window, softcap)
        fields = self._mixture(mlp) if self._family.router in mlp._modules else self._mlp(mlp, fused)
        for field, name in self._family.norms.items():
            fields[field] = self._norm(inner[field] if field in ("q_norm", "k_norm") else parts[name])
        return Block(
            qkv=qkv,
            rotary=self._rotary(kind if self._family.name == "gemma3_text" else ""),
            scale=own["scaling"],
            window=window,
            softcap=softcap,
            sinks=self._tensor(attention, attention.sinks, self._dtype) if self._family.name == "gpt_oss" else None,
            output=self._linear(inner["o_proj"]),
            **fields,
        )

    def _mlp(self, module: Any, fused: bool) -> dict[str, Any]:
        """Return its fields of a `Block`, as `_mixture` does."""
        parts = self._block(module, "mlp")
        names = ("gate_up_proj",) if fused else ("gate_proj", "up_proj")
        activation = self._formula(parts["activation_fn" if fused else "act_fn"], formulas.Activation).kind
        self.signature.append(activation)
        gate_up = tuple([self._linear(parts[name]) for name in names])
        return {"gate_up": gate_up, "activation": activation, "down": self._linear(parts["down_proj"])}

    def _mixture(self, module: Any) -> dict[str, Any]:
        parts, name = self._block(module, "mixture"), self._family.name
        self._block(router := parts[str(self._family.router)], "router")
        if name == "mixtral" and module.training and module.jitter_noise > 0:
            raise self._refusal(module, "is in training mode, with jitter")
        weights = router.weight, router.bias if name == "gpt_oss" else None
        gate, gate_up, down = self._experts(parts["experts"])
        settings = {"top_k": router.top_k, "normalized": name != "qwen3_moe" or bool(router.norm_topk_prob)}
        settings |= {"interleaved": gate.interleaved, "alpha": gate.alpha, "limit": gate.limit}
        self.signature += (gate.activation, *settings.values())
        mixture = Mixture(router=Linear(*[self._tensor(router, each, self._dtype) for each in weights]), **settings)
        return {"gate_up": (gate_up,), "activation": gate.activation, "down": down, "mixture": mixture}

    def _experts(self, module: Any) -> tuple[Any, Linear, Linear]:
        """Return what has the settings of the gate, and the two layers."""
        parameters, record = module._parameters, module.__dict__.get(RECORD)
        biases = [parameters.get(name) for name in experts.BIASES]
        if not is_unobserved(module) or type(module).__call__ is not nn.Module.__call__:
            raise self._not_itself(module)
        if type(module) is QuantizedExperts and type(module.gate_up) is type(module.down) is QuantizedStack:
            return module, self._quantized(module.gate_up, biases[0]), self._quantized(module.down, biases[1])
        if record is None or type(module).forward is not record.forward or type(record.formula) is not formulas.Experts:
            raise self._not_itself(module)
        if not (hold(record.premises, module) and experts.is_as_recognised(module, formula := record.formula)):
            raise self._not_itself(module)

        def layer(name: str, bias: Any) -> Linear:
            weight = self._tensor(module, parameters[name], self._dtype)
            bias = self._tensor(module, bias if formula.biased else None, self._dtype)
            return Linear(weight.detach().mT if formula.transposed else weight, bias)

        gate_up, down = map(layer, experts.WEIGHTS, biases)
        return formula, gate_up, down

    def _rotary(self, kind: str) -> Rotary:
        """`kind` is that of the layer, if each kind has a rotary embedding of its own."""
        if kind not in self._rotaries:
            self._rotaries[kind] = self._tables(self._rope(self._rotary_module, kind), self._device)
        rotary = self._rotaries[kind]
        self.signature += (rotary.cos.data_ptr(), rotary.sin.data_ptr(), rotary.cos.shape)
        return rotary

    def _rope(self, module: Any, kind: str) -> Rope:
        prefix, name = f"{kind}_" if kind else "", "inv_freq"
        scaling = module.rope_type[kind] if kind else module.rope_type
        if scaling not in _STATIC_ROPES:
            if kind or scaling not in ("dynamic", "longrope"):
                raise UnservedError(f"its rotary embedding has the scaling {scaling!r}")
            if scaling == "longrope":
                limit, name = module.config.rope_parameters["original_max_position_embeddings"], "original_inv_freq"
            elif (
                module.max_seq_len_cached > module.original_max_seq_len
            ):  # a long call has changed it, until a short one
                limit, name = module.original_max_seq_len - 1, "original_inv_freq"
            else:
                limit = module.max_seq_len_cached
            self.limit = min(limit, self.limit or limit)
        return Rope(tuple(getattr(module, prefix + name).tolist()), getattr(module, f"{prefix}attention_scaling"))
