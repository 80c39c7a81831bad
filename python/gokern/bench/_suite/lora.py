"""A LoRA adapter that calls its parts as peft's does, so that the benchmark needs no peft. It imports torch."""

from typing import Any

from torch import Tensor, nn


class Adapted(nn.Module):
    """Neither of its matrices starts at zero, so both have gradients."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, self.scale = base, 0.1
        self.down = nn.Linear(base.in_features, rank, bias=False, dtype=base.weight.dtype)
        self.up = nn.Linear(rank, base.out_features, bias=False, dtype=base.weight.dtype)

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.up(self.down(x)) * self.scale
