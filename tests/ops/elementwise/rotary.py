"""A check of `rotary` that the simulator's tests share."""

from gokern.bench._record.values import random
from support.layouts import holding


def check_heads(case, interleaved, widths):
    """Rotate so many columns of rows so wide, in some heads of a joined projection, as transformers views them."""
    for dim, rotated in widths:
        x = holding(random((2, 5, 6, dim), case.dtype), guard=0)[:, :, 2:].transpose(0, 2, 1, 3)
        angles = [holding(random((2, 1, 5, rotated), case.dtype, seed), guard=0) for seed in (1, 2)]
        case.check(x, *angles, interleaved=interleaved)
