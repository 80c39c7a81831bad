"""FlopCounterMode counts gokern's products as it does torch's."""

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import gokern as gk
import gokern.torch
from support.tensors import on_each_device


def counted(function, *args, backward=False, **options):
    with FlopCounterMode(display=False) as counter:
        result = function(*args, **options)
        if backward:
            result.sum().backward()
    return counter.get_total_flops()


@on_each_device
def test_products_count_as_torchs_do_in_both_passes(device):
    def draw(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    for ours, theirs, args in (
        (gk.linear, functional.linear, (draw(2, 3, 8), draw(5, 8), draw(5))),
        (gk.matmul, torch.matmul, (draw(2, 3, 8), draw(2, 8, 4))),
        (gk.conv2d, functional.conv2d, (draw(2, 3, 6, 6), draw(4, 3, 3, 3))),
        (gk.conv1d, functional.conv1d, (draw(2, 3, 6), draw(4, 3, 2))),
    ):
        assert counted(ours, *args, backward=True) == counted(theirs, *args, backward=True) > 0
        with torch.no_grad():
            assert counted(ours, *args) == counted(theirs, *args) > 0


def test_the_other_products():
    x, weight = torch.randn(3, 128), torch.randn(5, 128)
    assert counted(gk.quantized_linear, x, gk.quantize(weight, bits=8)) == 2 * 3 * 5 * 128
    assert counted(gk.multi_linear, x, [weight, weight[:2]]) == 2 * 3 * 7 * 128
    assert counted(gk.gated_linear, x, weight, weight) == 4 * 3 * 5 * 128
    assert counted(gk.gelu, x) == 0


def test_attention_counts_each_sequences_pairs():
    q, k, for_a_pair = torch.randn(7, 4, 8), torch.randn(7, 2, 8), 4 * 4 * 8
    assert counted(gk.attention, *[x.transpose(0, 1)[None] for x in (q, k[:5], k[:5])]) == 35 * for_a_pair
    assert counted(gk.attention_varlen, q, k, k, [0, 2, 7]) == (4 + 25) * for_a_pair
    leaf = q.clone().requires_grad_()
    assert counted(gk.attention_varlen, leaf, k, k, [0, 2, 7], backward=True) == (4 + 25) * for_a_pair * 3.5
    assert counted(gk.attention, *[leaf.transpose(0, 1)[None]] * 3, backward=True) == 49 * for_a_pair * 3.5
    pages = torch.randn(3, 4, 2, 8)
    assert counted(gk.paged_attention, q[:2], pages, pages, [[0, 1], [2, -1]], [6, 3]) == 9 * for_a_pair
