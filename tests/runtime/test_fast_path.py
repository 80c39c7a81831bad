"""The fast path, on which C reads plain torch tensors and no Python runs."""

import itertools

import pytest
import torch

import gokern as gk
from gokern._arrays._frameworks import torch_fields
from support.tensors import on_each_device, took_slow_path


def test_a_tensors_fields_are_found_in_any_mode():
    found = torch_fields.find()
    assert found.lazy_keys and found.counter_word and torch_fields.tracing_state() and torch_fields.inference_mode()
    with torch.inference_mode():
        assert torch_fields.find() == found


@on_each_device
def test_a_call_that_needs_a_gradient_stays_on_the_fast_path(device):
    # Under some builds of Python small host tensors lie below 4 GiB, where the fast path takes no address.
    x = torch.ones(2, 9 << 20 if device == "cpu" else 8, device=device)
    weight, frozen = torch.nn.Parameter(x[0].clone()), torch.nn.Parameter(x[0].clone(), requires_grad=False)
    gk.add(x, weight)  # opens it
    assert not took_slow_path(lambda: gk.add(x, weight)) and gk.add(x, weight).requires_grad
    with pytest.raises(TypeError, match="requires a gradient"):
        gk.add(x, weight, out=x)
    assert not took_slow_path(lambda: gk.add(x, frozen))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not took_slow_path(lambda: gk.add(x, weight, out=gk.add(x, weight)))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit tracing")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_tracing_is_noticed():
    x = torch.ones(3)
    gk.add(x, x)  # opens the fast path
    with pytest.raises(TypeError, match=r"being traced by torch\.jit"):
        torch.jit.trace(lambda x: gk.add(x, x), x)


@on_each_device
def test_each_write_counts_in_the_version_that_views_share(device):
    base, other = torch.zeros(2, 4, device=device), torch.zeros(4, device=device)
    view = base[0]
    for count in range(1, 4):
        gk.add(other, 1.0, out=view)
        assert (base._version, view._version, other._version) == (count, count, 0)
    with torch.inference_mode():
        out = torch.zeros(4, device=device)
        assert gk.add(other, 1.0, out=out).tolist() == [1] * 4


@on_each_device
def test_a_repeated_call_gets_its_own_layout_among_many_alike(device):
    shapes = list(itertools.permutations(range(2, 8), 3))
    for _, shape, order in itertools.product(range(2), shapes, [(0, 1, 2), (2, 0, 1)]):
        x = torch.ones(shape, dtype=torch.int32, device=device).permute(order)
        results = gk.add(x, 1), gk.add(x, 1.0), gk.astype(x, "float16"), gk.astype(x, "float64")
        for result, dtype in zip(results, [torch.int32, torch.float32, torch.float16, torch.float64], strict=True):
            assert (result.dtype, result.shape, result.stride()) == (dtype, x.shape, x.stride())


@on_each_device
def test_a_rank_too_high_to_remember(device):
    x = torch.ones((1,) * 22 + (3,), device=device)
    for _ in range(2):
        assert torch.equal(gk.add(x, x), x + x)
