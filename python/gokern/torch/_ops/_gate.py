"""The derivative of a gated layer's `activation(gate) * up`."""

from typing import Any

from torch import Tensor

from .._gradients import run


def through_gate(grad: Tensor, gate: Tensor, up: Tensor, activation: str | None) -> Any:
    """Return the gradients of the gate and of up."""
    if activation is None:
        return run("mul", grad, up), run("mul", grad, gate)
    if activation == "relu":
        return run("activation_backward", run("mul", grad, up), gate, 0.0, activation), run("mul", grad, gate.relu())
    if activation == "silu":
        return run("silu_mul_backward", grad, gate, up)
    return run("gelu_mul_backward", grad, gate, up, "none" if activation == "gelu" else "tanh")
