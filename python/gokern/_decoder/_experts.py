"""The names under which a checkpoint holds a layer's router and experts."""

from collections.abc import Container
from typing import NamedTuple

from ._config import Config, Mixture


class Stack(NamedTuple):
    """One weight of all experts: in a single tensor, or else in some for each expert, to be joined by their rows."""

    joined: str = ""
    transposed: bool = False  # whether that has inputs before outputs
    apart: tuple[tuple[str, ...], ...] = ()


class Names(NamedTuple):
    router: str
    gate_up: Stack
    down: Stack
    shapes: dict[str, tuple[int, ...]]  # of all the tensors


def find(config: Config, mixture: Mixture, tensors: Container[str], block: str) -> Names:
    """Return the names in the way that a checkpoint has, or else in the way that its family is published."""
    count, width, inner = mixture.experts, config.width, mixture.intermediate
    is_gpt_oss, mlp, parts = config.family == "gpt_oss", f"{block}.mlp", ("gate_proj", "up_proj", "down_proj")
    if config.family == "mixtral" and f"{mlp}.gate.weight" not in tensors:
        mlp = f"{block}.block_sparse_moe"
    if config.family == "mixtral" and f"{mlp}.experts.0.gate_proj.weight" not in tensors:
        parts = "w1", "w3", "w2"
    router = f"{mlp}.router" if is_gpt_oss else f"{mlp}.gate"
    shapes: dict[str, tuple[int, ...]] = {f"{router}.weight": (count, width)}
    if is_gpt_oss:
        shapes[f"{router}.bias"] = (count,)

    def joined(name: str, outputs: int, inputs: int) -> Stack:
        name = f"{mlp}.experts.{name}"
        shapes[name] = (count, inputs, outputs) if is_gpt_oss else (count, outputs, inputs)
        if is_gpt_oss:
            shapes[f"{name}_bias"] = count, outputs
        return Stack(name, is_gpt_oss)

    def apart(names: tuple[str, ...], outputs: int, inputs: int) -> Stack:
        each = tuple(tuple(f"{mlp}.experts.{expert}.{name}.weight" for name in names) for expert in range(count))
        shapes.update({name: (outputs, inputs) for of_one in each for name in of_one})
        return Stack(apart=each)

    if is_gpt_oss or f"{mlp}.experts.gate_up_proj" in tensors:
        return Names(router, joined("gate_up_proj", 2 * inner, width), joined("down_proj", width, inner), shapes)
    return Names(router, apart(parts[:2], inner, width), apart(parts[2:], width, inner), shapes)
