"""A mixture's experts, whose weights are quantised."""

from typing import Any

from torch import Tensor, nn

from .._ops.experts import moe
from .._ops.quantized import QuantizedWeight
from ._quantized_linear import QuantizedModule


class QuantizedStack(QuantizedModule):
    """Holds one quantised weight `(experts, outputs, inputs)`."""

    __module__ = "gokern.torch"

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self._hold(weight._packed, weight._order, weight._format)

    def extra_repr(self) -> str:
        weight = self.weight
        return f"shape={weight.shape}, bits={weight.bits!r}, group_size={weight.group_size}"


class QuantizedExperts(nn.Module):
    """Experts that are computed by `gokern.moe`, whose arguments these are. Their weights are fixed.

    `gate_up.weight` and `down.weight` are the weights, and the biases are parameters under transformers' names.
    """

    __module__ = "gokern.torch"

    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        activation: str = "silu",
        interleaved: bool = False,
        alpha: float = 1.702,
        limit: float | None = None,
    ) -> None:
        super().__init__()
        check_weights(gate_up, down)
        for name, bias in ("gate_up_proj_bias", gate_up_bias), ("down_proj_bias", down_bias):
            shared = bias is None or isinstance(bias, nn.Parameter)
            self.register_parameter(name, bias if shared else nn.Parameter(bias, bias.requires_grad))  # type: ignore[arg-type, union-attr]
        self._hold(gate_up, down, activation, interleaved, alpha, limit)

    def _hold(self, gate_up: QuantizedWeight, down: QuantizedWeight, *gate: Any) -> None:
        self.gate_up, self.down = (QuantizedStack(weight).train(self.training) for weight in (gate_up, down))
        self.num_experts = down.shape[0]
        self.activation, self.interleaved, self.alpha, self.limit = gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        """Return the weighted sum of each token's experts, as transformers' experts do."""
        return moe(
            hidden_states,
            self.gate_up.weight,
            self.down.weight,
            top_k_index,
            top_k_weights,
            self.gate_up_proj_bias,
            self.down_proj_bias,
            activation=self.activation,
            interleaved=self.interleaved,
            alpha=self.alpha,
            limit=self.limit,
        ).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, interleaved={self.interleaved}, limit={self.limit}"


def check_weights(gate_up: Any, down: Any) -> None:
    for name, weight in ("gate_up", gate_up), ("down", down):
        if not isinstance(weight, QuantizedWeight) or not isinstance(weight._packed, Tensor):
            raise TypeError(f"QuantizedExperts: {name} is {weight!r:.80}, but must be a QuantizedWeight of tensors")
    if len(down.shape) != 3 or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
        raise ValueError(
            f"QuantizedExperts: gate_up and down have shapes {gate_up.shape} and {down.shape}, "
            "but must be (experts, 2 * inner, hidden) and (experts, hidden, inner)"
        )
