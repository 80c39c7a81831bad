"""The uses of a DTensor that are refused, eager or compiled. test_distributed.py has those that work."""

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

import gokern as gk
from support.harness import each
from support.tracing import compiled

pytestmark = pytest.mark.usefixtures("forget_compiled_code")


@pytest.fixture(scope="module")
def mesh():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    distributed.destroy_process_group()


@each("gradient", [False, True])
@each("mode", ["eager", "compiled"])
def test_a_dtensor_is_refused_beside_a_plain_tensor_and_as_out(mesh, mode, gradient):
    from torch.distributed.tensor import DTensor, Shard  # slow to import

    plain = torch.ones(4, 8, requires_grad=gradient)
    sharded = DTensor.from_local(torch.ones(2, 8), mesh, [Shard(0)]).requires_grad_(gradient)
    calls = {
        "linear: x is a plain tensor": lambda: gk.linear(plain, sharded),
        "add: out is a DTensor": lambda: gk.add(plain.detach(), 1, out=sharded),
        "add: a is a DTensor": lambda: gk.add(sharded, 1, out=plain.detach()),
    }
    normed = (compiled(gk.rms_norm, fullgraph=False) if mode == "compiled" else gk.rms_norm)(sharded)
    assert (normed.placements, normed.shape, normed.requires_grad) == ((Shard(0),), (4, 8), gradient)
    for words, call in calls.items():
        with pytest.raises(TypeError, match=words):
            (compiled(call, fullgraph=False) if mode == "compiled" else call)()
