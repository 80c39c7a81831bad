"""What each rank of test_distributed.py checks against a run of its own on whole tensors."""

import itertools
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import gokern as gk
from gokern.torch import _sharding, patch
from gokern.torch._patching import logits

R, P = Replicate(), Partial()

# A function, its arguments' shapes, and for some of their placements the result's. Odd lengths make uneven shards.
CALLS = [
    (gk.silu_mul, [(5, 4), (1, 4)], {(0, R): 0, (1, 1): 1, (P, R): R}),
    (gk.softmax, [(3, 4)], {(0,): 0, (1,): R}),
    (lambda x, r, w: gk.add_rms_norm(x, r, w)[0], [(2, 3, 4), (2, 3, 4), (4,)], {(1, 1, R): 1, (2, R, 0): R}),
    (gk.linear, [(2, 3, 4), (5, 4)], {(R, 0): 2, (2, 1): P, (1, R): 1}),
    (lambda x, w, b: gk.linear(x, w, b, activation="gelu"), [(3, 4), (6, 4), (6,)], {(R, 0, 0): 1, (1, 1, R): R}),
    (lambda x, w, b, r: gk.linear(x, w, b, residual=r), [(3, 4), (6, 4), (6,), (3, 6)], {(1, 1, R, R): R}),
    (gk.matmul, [(2, 3, 4), (4, 5)], {(0, R): 0, (R, 1): 2, (2, 0): P}),
    (gk.matmul, [(3, 4), (4,)], {(0, R): R}),
    (gk.rotary, [(2, 2, 3, 4), (2, 1, 3, 4), (2, 1, 3, 4)], {(1, R, R): 1, (3, R, R): R}),
    (gk.attention, [(2, 4, 3, 8), (2, 2, 3, 8), (2, 2, 3, 8)], {(1, 1, 1): 1, (0, R, R): 0, (2, 2, 2): R}),
    (gk.attention, [(1, 2, 3, 8), (1, 1, 3, 8), (1, 1, 3, 8)], {(1, R, R): R}),
    (gk.sum, [(3, 4)], {(0,): R}),
]


def _placement(given):
    return Shard(given) if isinstance(given, int) else given


def _spread(x, mesh, placement):
    if placement is P:
        return DTensor.from_local(x / mesh.size(), mesh, [P])
    return distribute_tensor(x, mesh, [_placement(placement)], src_data_rank=None)


def _whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check_operations(mesh):
    torch.manual_seed(0)
    for function, shapes, layouts in CALLS:
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        wanted = function(*inputs)
        grad = torch.randn_like(wanted)
        gradients = torch.autograd.grad(wanted, inputs, grad)
        for placements, result in layouts.items():
            spread = [_spread(x.detach(), mesh, p).requires_grad_() for x, p in zip(inputs, placements, strict=True)]
            found = function(*spread)
            assert found.placements == (_placement(result),), (shapes, placements)
            torch.testing.assert_close(found.full_tensor(), wanted)
            torch.testing.assert_close(
                tuple(map(_whole, torch.autograd.grad(found.full_tensor(), spread, grad))), gradients
            )


def check_dropout(mesh):
    """Ranks that hold the same heads drop the same entries, and other heads others, however the ranks are seeded."""
    q, v = torch.zeros(1, 2, 8, 8), torch.eye(8).repeat(1, 2, 1, 1)
    for placement, seed in (R, mesh.get_rank()), (1, 0):
        torch.manual_seed(seed)
        local = gk.attention(*(_spread(x, mesh, placement) for x in (q, q, v)), dropout=0.5).to_local()
        first, second = DTensor.from_local(local, mesh, [Shard(0)]).full_tensor()
        assert torch.equal(first, second) == (placement is R), placement


def _under_tensor_parallelism(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {f"mlp.{name}_proj": ColwiseParallel(input_layouts=Shard(1)) for name in ("gate", "up")}
    plan |= {"mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        norm = layer.post_attention_layernorm
        norm.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], mesh, [R]))
        parallelize_module(layer, mesh, plan | {"post_attention_layernorm": SequenceParallel()})
    return model


def _under_fsdp2(model, mesh):
    """A norm that is a unit of its own has no weight yet when the products after it go backward."""
    for unit in model.model.layers[0].input_layernorm, *model.model.layers, model:
        fully_shard(unit, mesh=mesh)
    return model


def _under_ddp(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def check_a_patched_model(mesh):
    from support.models import make, operations, prompts

    ids = prompts(padded=False, length=8)["input_ids"][:2]

    def train(model, rows):
        for _ in range(2):
            model.zero_grad()
            outputs = model(input_ids=rows, labels=rows)
            outputs.loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.sub_(0.1 * parameter.grad)
        return outputs, [_whole(parameter) for parameter in model.parameters()]

    settings = {"num_key_value_heads": 2, "use_cache": False}
    wanted = train(model := make(**settings), ids)[1]
    patch(model, force=True)
    model(ids)  # probes its attention, which is not to be counted
    for wrap, patch_first in [
        *itertools.product([_under_tensor_parallelism], [True, False]),
        (_under_fsdp2, True),
        (_under_ddp, True),
    ]:
        model = make(**settings) if patch_first else wrap(make(**settings), mesh)
        patch(model, force=True)
        rows = ids if wrap is _under_tensor_parallelism else ids.chunk(mesh.size())[mesh.get_rank()]
        unread = mock.patch.object(logits.Head, "compute", side_effect=AssertionError)
        with unread, mock.patch.object(_sharding, "call", wraps=_sharding.call) as calls, operations() as ran:
            outputs, found = train(wrap(model, mesh) if patch_first else model, rows)
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, msg=lambda text: f"{wrap.__name__}: {text}")  # noqa: B023
        assert (ran["linear_cross_entropy_with_gradients"], ran["attention"]) == (2, 4), (wrap, ran)
        # In each step and layer: seven products, a norm, and the bias of a partial sum.
        assert calls.call_count == (2 * 2 * 9 if wrap is _under_tensor_parallelism else 0), calls.call_count
        with pytest.raises(RuntimeError, match="has since been changed or sharded"):
            outputs.logits.sum()
