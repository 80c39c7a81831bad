"""gokern's modules, a patched model and calls on DTensors, on two gloo ranks. One pair of processes runs them all."""

import datetime
import importlib.util
import os

import pytest
import torch
from torch import distributed

from support.transformer import OURS, Transformer, batches, train

RANKS, STEPS = 2, 20


def under_ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def under_fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    # The last norm is a unit of its own, so that one of our modules has the hooks itself.
    mesh = distributed.device_mesh.init_device_mesh("cpu", (RANKS,))
    for unit in (*model.blocks, model.norm, model):
        fully_shard(unit, mesh=mesh)
    assert model.norm.weight.to_local().numel() == model.norm.weight.numel() // RANKS
    return model


def run_rank(rank, folder):
    from torch_api import sharded  # slow to import

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{folder}/store", patience, RANKS, rank)
    for wrap in under_ddp, under_fsdp2:
        model = Transformer(OURS)
        losses = train(wrap(model), batches(STEPS).chunk(RANKS, 1)[rank])
        state = {name: getattr(value, "full_tensor", value.detach)() for name, value in model.state_dict().items()}
        torch.save((losses, state), folder / f"{wrap.__name__}-{rank}")
    mesh = distributed.device_mesh.init_device_mesh("cpu", (RANKS,))
    sharded.check_operations(mesh)
    sharded.check_dropout(mesh)
    if importlib.util.find_spec("transformers"):
        sharded.check_a_patched_model(mesh)
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.slow_build
def test_two_ranks_train_as_one_process_does(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), RANKS, daemon=True)
    model = Transformer(OURS)
    wanted = train(model, batches(STEPS))
    assert wanted[-1] < wanted[0] - 0.5
    for wrap in under_ddp, under_fsdp2:
        losses, states = zip(*(torch.load(tmp_path / f"{wrap.__name__}-{rank}") for rank in range(RANKS)), strict=True)
        torch.testing.assert_close(sum(losses) / RANKS, wanted)
        torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)
        torch.testing.assert_close(states[0], dict(model.state_dict()))
