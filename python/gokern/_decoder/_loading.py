"""Turns a configuration and a checkpoint into a description, with its weights on a device."""

import math
import re
from typing import Any

import numpy as np

from .._arrays._memory import asarray
from .._ops.elementwise import astype
from .._ops.quantized import QuantizedWeight, quantize
from .._runtime import _devices
from .._runtime._operand import CPU, SIMULATOR, device_name, is_simulated
from .._runtime._progress import Progress
from . import _experts, _rounding
from ._checkpoint import Checkpoint
from ._config import GPT_OSS_ALPHA, GPT_OSS_LIMIT, Config
from ._description import Block, Description, Linear, Mixture, Norm, Rotary

_HEAD, _SINKS = "lm_head.weight", "self_attn.sinks"
_IGNORED = re.compile(r".*\.rotary_emb\.inv_freq")  # which old checkpoints hold, though it follows from the settings
_OF_IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")


def _projections(config: Config, has_experts: bool) -> dict[str, dict[str, tuple[int, int]]]:
    """Return the shapes of a block's linear layers but its experts', by their fields in `Block` and their names."""
    width, inner = config.width, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv, gate_up = {"q": queries, "k": keys, "v": keys}, {"gate": inner, "up": inner}
    if config.family == "phi3":
        qkv, gate_up = {"qkv": queries + 2 * keys}, {"gate_up": 2 * inner}
    attention = {
        "qkv": {f"self_attn.{name}_proj": (outputs, width) for name, outputs in qkv.items()},
        "output": {"self_attn.o_proj": (width, queries)},
    }
    mlp = {
        "gate_up": {f"mlp.{name}_proj": (outputs, width) for name, outputs in gate_up.items()},
        "down": {"mlp.down_proj": (width, inner)},
    }
    return attention if has_experts else attention | mlp


def norms_of(family: str) -> dict[str, str]:
    """Return the names of a block's norms, by their fields in `Block`."""
    norms = {"input_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if family.startswith("gemma"):
        norms |= {"post_attention_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
        norms |= {"post_mlp_norm": "post_feedforward_layernorm"}
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        norms |= {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
    return norms


def _is_hopper(device: int) -> bool:
    if device == CPU or is_simulated(device):
        return device == SIMULATOR
    return _devices.devices()[device].compute_capability == (9, 0)


class Loader:
    """Making one checks every tensor's name, shape and type, and reads none."""

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        device: int,
        dtype: str | None,
        quantize: str | None,
        fp8_activations: str,
    ) -> None:
        if quantize and checkpoint.quantization is not None:
            found = f"quantize is {quantize!r}, but must be None"
            raise ValueError(
                f"Decoder.load: {found}, since the checkpoint is quantised ({checkpoint.quantization.method})"
            )
        self._config, self._checkpoint, self._device, self._quantize = config, checkpoint, device_name(device), quantize
        self._body, self._head = "model", _HEAD
        if config.with_images and any(name.startswith("language_model.") for name in checkpoint.files):
            self._body, self._head = "language_model.model", f"language_model.{_HEAD}"
        elif config.with_images:
            self._body = "model.language_model"
        self._embedding = f"{self._body}.embed_tokens.weight"
        self._mixtures: dict[int, _experts.Names] = {}
        if mixture := config.mixture:
            for layer in mixture.layers:
                self._mixtures[layer] = _experts.find(config, mixture, checkpoint.files, f"{self._body}.layers.{layer}")
        self._shapes = self._wanted()
        for name, shape in self._shapes.items():
            checkpoint.check(name, shape)
        for name, path in checkpoint.files.items():
            passed_over = _IGNORED.fullmatch(name) or (config.with_images and _OF_IMAGES.match(name))
            if not (name in self._shapes or passed_over or checkpoint.is_spare(name)):
                raise ValueError(f"Decoder.load: {path} has the tensor {name}, for which config.json has no place")
        self.dtype = dtype or config.dtype or checkpoint.dtype(self._embedding)
        self._fp8_activations, self._fp8_is_faster = fp8_activations, self.dtype != "float32" and _is_hopper(device)
        self._progress, self._count = Progress(len(self._shapes)), 0

    def _wanted(self) -> dict[str, tuple[int, ...]]:
        config = self._config
        shapes: dict[str, tuple[int, ...]] = {self._embedding: (config.vocabulary, config.width)}
        for layer in range(len(config.windows)):
            block = f"{self._body}.layers.{layer}"
            for name in norms_of(config.family).values():
                shapes[f"{block}.{name}.weight"] = (config.head_dim if "self_attn" in name else config.width,)
            if config.family == "gpt_oss":
                shapes[f"{block}.{_SINKS}"] = (config.heads,)
            if layer in self._mixtures:
                shapes |= self._mixtures[layer].shapes
            for group in _projections(config, layer in self._mixtures).values():
                for name, shape in group.items():
                    shapes[f"{block}.{name}.weight"] = shape
                    if name.partition(".")[2] in config.biased:
                        shapes[f"{block}.{name}.bias"] = shape[:1]
        shapes[f"{self._body}.norm.weight"] = (config.width,)
        if not config.tied or self._head in self._checkpoint.files:
            shapes[self._head] = shapes[self._embedding]
        return shapes

    def load(self, positions: int) -> Description:
        config = self._config
        tables = {rope: Rotary(*map(self._placed, rope.tables(positions))) for rope in set(config.ropes)}
        with self._progress:
            embedding = self._tensor(self._embedding)
            head = self._weight(self._head) if self._has_own_head() else embedding
            return Description(
                embedding=embedding,
                embedding_scale=math.sqrt(config.width) if config.is_gemma else 1.0,
                heads=config.heads,
                kv_heads=config.kv_heads,
                head_dim=config.head_dim,
                blocks=tuple(self._block(layer, tables[rope]) for layer, rope in enumerate(config.ropes)),
                final_norm=self._norm(f"{self._body}.norm"),
                head=self._layer(self._head, self._quantized(head, is_head=True)),
                softcap=config.logit_softcap,
            )

    def _has_own_head(self) -> bool:
        """A tied checkpoint may hold the embedding twice. If the two differ, transformers too keeps them apart."""
        if self._head not in self._shapes or not self._config.tied:
            return self._head in self._shapes
        if self._checkpoint.is_quantized(self._head):
            return True
        head, embedding = (self._checkpoint.read(name).view(np.uint8) for name in (self._head, self._embedding))
        return not np.array_equal(head, embedding)

    def _block(self, layer: int, rotary: Rotary) -> Block:
        config, block = self._config, f"{self._body}.layers.{layer}"
        linear = {
            field: tuple(self._linear(f"{block}.{name}") for name in group)
            for field, group in _projections(config, layer in self._mixtures).items()
        }
        mixture, is_gpt_oss = None, config.family == "gpt_oss"
        if config.mixture and (names := self._mixtures.get(layer)):
            linear |= {"gate_up": (self._stack(names.gate_up),), "down": (self._stack(names.down),)}
            router = Linear(self._weight(f"{names.router}.weight"), self._optional(f"{names.router}.bias"))
            gate: Any = {"interleaved": True, "alpha": GPT_OSS_ALPHA, "limit": GPT_OSS_LIMIT} if is_gpt_oss else {}
            mixture = Mixture(router=router, top_k=config.mixture.top_k, normalized=config.mixture.normalized, **gate)
        return Block(
            qkv=linear["qkv"],
            rotary=rotary,
            scale=config.attention_scale,
            window=config.windows[layer],
            softcap=config.attention_softcap,
            sinks=self._optional(f"{block}.{_SINKS}"),
            output=linear["output"][0],
            gate_up=linear["gate_up"],
            activation="swiglu_oai" if is_gpt_oss else config.activation,
            down=linear["down"][0],
            mixture=mixture,
            **{field: self._norm(f"{block}.{name}") for field, name in norms_of(config.family).items()},
        )

    def _norm(self, name: str) -> Norm:
        return Norm(self._tensor(f"{name}.weight"), self._config.eps, float(self._config.is_gemma))

    def _linear(self, name: str) -> Linear:
        weight = self._quantized(self._weight(f"{name}.weight"))
        return self._layer(f"{name}.weight", weight, self._optional(f"{name}.bias"))

    def _layer(self, name: str, weight: Any, bias: Any = None) -> Linear:
        if not isinstance(weight, QuantizedWeight) or weight._order is not None:
            return Linear(weight, bias)
        declared = _rounding.activations(weight._format) if self._quantize else self._checkpoint.activations(name)
        fp8_input = _rounding.fp8_input(declared, weight._format, self._fp8_activations, self._fp8_is_faster)
        return Linear(weight, bias, fp8_input)

    def _stack(self, stack: _experts.Stack) -> Linear:
        """Only one of a layer's two stacks of experts is ever held unquantised."""
        if stack.joined:
            weight = self._weight(stack.joined, stack.transposed)
        else:
            self._advance(sum(map(len, stack.apart)))
            weight = self._converted(self._checkpoint.experts(stack.apart, self.dtype))
        return Linear(self._quantized(weight), self._optional(f"{stack.joined}_bias"))

    def _quantized(self, weight: Any, is_head: bool = False) -> Any:
        if not self._quantize:
            return weight
        return quantize(weight, **_rounding.options(self._quantize, is_head), device=self._device)

    def _weight(self, name: str, transposed: bool = False) -> Any:
        self._advance(1)
        return self._converted(self._checkpoint.weight(name, dtype=self.dtype, transposed=transposed))

    def _optional(self, name: str) -> Any:
        return self._tensor(name) if name in self._shapes else None

    def _tensor(self, name: str) -> Any:
        self._advance(1)
        return self._converted(self._checkpoint.read(name))

    def _advance(self, tensors: int) -> None:
        self._progress.show(self._count, "tensors")
        self._count += tensors

    def _converted(self, host: Any) -> Any:
        """Return an array or a quantised weight on the device, and in the model's type."""
        if isinstance(host, QuantizedWeight):
            return host.to(self._device)
        tensor = self._placed(host)
        return tensor if tensor.dtype.name == self.dtype else astype(tensor, self.dtype, device=self._device)

    def _placed(self, array: np.ndarray[Any, Any]) -> Any:
        return array if self._device == "cpu" else asarray(array, device=self._device)
