"""A decoder-only transformer, as the engine takes it. gokern/internal/decoder/model.go has the same fields.

Arrays are of any one framework and on one device, and are read where they lie. All have the embedding's type, which is
float32, float16 or bfloat16, except for the rotary tables.
"""

import dataclasses
import functools
import json
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._arrays._frameworks import describe
from .._ops.quantized import QuantizedWeight
from .._runtime._operand import Operand
from ._rounding import Fp8Input


@dataclass(frozen=True, eq=False)
class Linear:
    """`weight` is `(outputs, inputs)`: an array or a `QuantizedWeight`. `bias` is `(outputs,)`.

    In a mixture's `gate_up` and `down`, both have an axis of experts before those, and there is no `fp8_input`.
    """

    weight: Any
    bias: Any = None
    fp8_input: Fp8Input | None = None

    @property
    def format(self) -> str:
        """Return how a quantised weight is packed, or "" for an array."""
        return self.weight._text if isinstance(self.weight, QuantizedWeight) else ""


@dataclass(frozen=True, eq=False)
class Norm:
    """The arguments of `rms_norm`."""

    weight: Any
    eps: float
    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Rotary:
    """Row-major float32 tables of `(positions, rotated / 2)`, with any scaling in them.

    A head's first `rotated` columns are turned, and column i is paired with i + rotated / 2.
    """

    cos: Any
    sin: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixture:
    """Makes a block's MLP a mixture of experts. A token goes to the `top_k` that have the greatest logits."""

    router: Linear
    top_k: int
    normalized: bool  # whether their weights are the softmax of their own logits, and not their part of that of all
    interleaved: bool = False  # this and the rest are as for `moe`
    alpha: float = 1.0
    limit: float | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """One layer: `x += post_attention_norm(attention(input_norm(x)))`, then `x += post_mlp_norm(mlp(mlp_norm(x)))`."""

    input_norm: Norm
    qkv: tuple[Linear, ...]  # q, k and v, or one that has their outputs in that order
    q_norm: Norm | None = None  # of each head, before the rotation. It is given if and only if k_norm is.
    k_norm: Norm | None = None
    rotary: Rotary
    scale: float  # of the attention scores
    window: int | None = None  # as for `attention`
    softcap: float | None = None
    sinks: Any = None
    output: Linear
    post_attention_norm: Norm | None = None
    mlp_norm: Norm
    gate_up: tuple[Linear, ...]  # gate and up, or one that has their outputs in that order
    activation: str  # "silu", "gelu" or "gelu_tanh", or in a mixture any of `moe`'s
    down: Linear
    mixture: Mixture | None = None
    post_mlp_norm: Norm | None = None


class Encoded(NamedTuple):
    """A description as Go reads it, and its arrays by name."""

    text: str
    arrays: list[tuple[str, Operand]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Description:
    """A whole model.

    Its arrays' addresses are read at first use, which takes some milliseconds, and are then kept. Their values may
    change between jobs, but once an array may have moved, make a new description.
    """

    embedding: Any  # a dense (vocabulary, hidden) array
    embedding_scale: float = 1.0  # is rounded to the embedding's type before it multiplies, as Gemma has it
    heads: int
    kv_heads: int
    head_dim: int
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: Linear
    softcap: float | None = None  # of the logits

    @property
    def vocabulary(self) -> int:
        return int(self.embedding.shape[0])

    @property
    def positions(self) -> int:
        """Return how many tokens of a sequence the rotary tables serve."""
        return min(int(block.rotary.cos.shape[0]) for block in self.blocks)

    @functools.cached_property
    def _by_stream(self) -> dict[int, Encoded]:
        return {}

    def encoded(self) -> Encoded:
        """Return the description with its arrays on their framework's current stream. The embedding is the first."""
        stream = describe(self.embedding, "decoder", "embedding").stream
        if stream not in self._by_stream:
            arrays: list[tuple[str, Operand]] = []
            self._by_stream[stream] = Encoded(json.dumps(_plain(self, "", arrays), allow_nan=False), arrays)
        return self._by_stream[stream]

    def share_encodings(self, known: dict[int, Encoded]) -> dict[int, Encoded]:
        """Take over what an equal description has returned, and return it with this stream's. It holds no array."""
        self._by_stream.update(known)
        self.encoded()
        return known | {
            stream: Encoded(text, [(name, array._replace(owner=None)) for name, array in arrays])
            for stream, (text, arrays) in self._by_stream.items()
            if stream not in known
        }


def _plain(value: Any, name: str, arrays: list[tuple[str, Operand]]) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, (Linear, Norm)) and value.weight is None:
        raise TypeError(f"decoder: {name}.weight is None, but must be an array")
    if isinstance(value, Fp8Input):
        return value._asdict()
    if isinstance(value, (tuple, list)):
        return [_plain(item, f"{name}[{i}]", arrays) for i, item in enumerate(value)]
    if isinstance(value, Linear) and isinstance(weight := value.weight, QuantizedWeight):
        fields = {"weight": weight._packed, "order": weight._order, "format": value.format, "bias": value.bias}
        fields["fp8_input"] = value.fp8_input
    elif isinstance(value, (Linear, Norm, Rotary, Mixture, Block, Description)):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        array = describe(value, "decoder", name)
        if array.swapped:
            raise TypeError(f"decoder: {name} is byte-swapped, but must be in the machine's byte order")
        arrays.append((name, array))
        return {"address": array.address, "type": array.dtype, "shape": array.shape, "strides": array.strides}
    return {key: _plain(item, f"{name}.{key}" if name else key, arrays) for key, item in fields.items()}
