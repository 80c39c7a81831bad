"""Turns a configuration and a checkpoint into a description, with its weights on a device."""

import math
import re
from typing import Any

import numpy as np

from .._arrays._memory import asarray
from .._ops.elementwise import astype
from .._ops.quantized import quantize
from .._runtime._progress import Progress
from ._checkpoint import Checkpoint
from ._config import Config
from ._description import Block, Description, Linear, Norm, Rotary

_HEAD = "lm_head.weight"
_IGNORED = re.compile(r".*\.rotary_emb\.inv_freq")  # which old checkpoints hold, though it follows from the settings
_OF_IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")


def _projections(config: Config) -> dict[str, dict[str, tuple[int, int]]]:
    """Return the shapes of a block's linear layers, by their fields in `Block` and their names."""
    width, inner = config.width, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv, gate_up = {"q": queries, "k": keys, "v": keys}, {"gate": inner, "up": inner}
    if config.family == "phi3":
        qkv, gate_up = {"qkv": queries + 2 * keys}, {"gate_up": 2 * inner}
    return {
        "qkv": {f"self_attn.{name}_proj": (outputs, width) for name, outputs in qkv.items()},
        "output": {"self_attn.o_proj": (width, queries)},
        "gate_up": {f"mlp.{name}_proj": (outputs, width) for name, outputs in gate_up.items()},
        "down": {"mlp.down_proj": (width, inner)},
    }


def norms_of(family: str) -> dict[str, str]:
    """Return the names of a block's norms, by their fields in `Block`."""
    norms = {"input_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if family.startswith("gemma"):
        norms |= {"post_attention_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
        norms |= {"post_mlp_norm": "post_feedforward_layernorm"}
    if family in ("qwen3", "gemma3_text"):
        norms |= {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
    return norms


class Loader:
    """Making one checks every tensor's name, shape and type, and reads none. `bits` is 0 for no quantising."""

    def __init__(self, config: Config, checkpoint: Checkpoint, device: str, dtype: str | None, bits: int) -> None:
        self._config, self._checkpoint, self._device, self._bits = config, checkpoint, device, bits
        self._body, self._head = "model", _HEAD
        if config.with_images and any(name.startswith("language_model.") for name in checkpoint.files):
            self._body, self._head = "language_model.model", f"language_model.{_HEAD}"
        elif config.with_images:
            self._body = "model.language_model"
        self._embedding = f"{self._body}.embed_tokens.weight"
        self._shapes = self._wanted()
        for name, shape in self._shapes.items():
            checkpoint.check(name, shape)
        for name, path in checkpoint.files.items():
            if not (
                name in self._shapes or _IGNORED.fullmatch(name) or (config.with_images and _OF_IMAGES.match(name))
            ):
                raise ValueError(f"Decoder.load: {path} has the tensor {name}, for which config.json has no place")
        self.dtype = dtype or config.dtype or checkpoint.dtype(self._embedding)
        self._progress, self._count = Progress(len(self._shapes)), 0

    def _wanted(self) -> dict[str, tuple[int, ...]]:
        config = self._config
        shapes: dict[str, tuple[int, ...]] = {self._embedding: (config.vocabulary, config.width)}
        for layer in range(len(config.windows)):
            block = f"{self._body}.layers.{layer}"
            for name in norms_of(config.family).values():
                shapes[f"{block}.{name}.weight"] = (config.head_dim if "self_attn" in name else config.width,)
            for group in _projections(config).values():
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
            head = self._tensor(self._head) if self._has_own_head() else embedding
            return Description(
                embedding=embedding,
                embedding_scale=math.sqrt(config.width) if config.is_gemma else 1.0,
                heads=config.heads,
                kv_heads=config.kv_heads,
                head_dim=config.head_dim,
                blocks=tuple(self._block(layer, tables[rope]) for layer, rope in enumerate(config.ropes)),
                final_norm=self._norm(f"{self._body}.norm"),
                head=Linear(quantize(head, bits=8, device=self._device) if self._bits else head),
                softcap=config.logit_softcap,
            )

    def _has_own_head(self) -> bool:
        """A tied checkpoint may hold the embedding twice. If the two differ, transformers too keeps them apart."""
        if self._head not in self._shapes or not self._config.tied:
            return self._head in self._shapes
        head, embedding = (self._checkpoint.read(name).view(np.uint8) for name in (self._head, self._embedding))
        return not np.array_equal(head, embedding)

    def _block(self, layer: int, rotary: Rotary) -> Block:
        config, block = self._config, f"{self._body}.layers.{layer}"
        linear = {
            field: tuple(self._linear(f"{block}.{name}") for name in group)
            for field, group in _projections(config).items()
        }
        return Block(
            qkv=linear["qkv"],
            rotary=rotary,
            scale=config.attention_scale,
            window=config.windows[layer],
            softcap=config.attention_softcap,
            output=linear["output"][0],
            gate_up=linear["gate_up"],
            activation=config.activation,
            down=linear["down"][0],
            **{field: self._norm(f"{block}.{name}") for field, name in norms_of(config.family).items()},
        )

    def _norm(self, name: str) -> Norm:
        return Norm(self._tensor(f"{name}.weight"), self._config.eps, float(self._config.is_gemma))

    def _linear(self, name: str) -> Linear:
        weight = self._tensor(f"{name}.weight")
        weight = quantize(weight, bits=self._bits, device=self._device) if self._bits else weight
        has_bias = f"{name}.bias" in self._shapes
        return Linear(weight, self._tensor(f"{name}.bias") if has_bias else None)

    def _tensor(self, name: str) -> Any:
        self._progress.show(self._count, "tensors")
        self._count += 1
        tensor = self._placed(self._checkpoint.read(name))
        return tensor if tensor.dtype.name == self.dtype else astype(tensor, self.dtype, device=self._device)

    def _placed(self, array: np.ndarray[Any, Any]) -> Any:
        return array if self._device == "cpu" else asarray(array, device=self._device)
