"""A write to a `QuantizedLinear`'s state dict reaches the layer or raises, and the dict saves as plain tensors do."""

import copy
import datetime
import gc
import io
import os
import pickle
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

import gokern as gk
from gokern.bench._ops.quantized import uneven, weight
from gokern.torch import QuantizedLinear, patch
from support.backends import TORCH_CPU
from support.derivatives import TORCHES, leaf
from support.harness import each

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage is deprecated")


def layer_of(backend=TORCH_CPU, seed=0, dtype="float32", **options):
    """Another seed gives other codes, scales, zero points and groups."""
    w = weight((67, 75), dtype, **{"group_size": 32, "scales": uneven} | options)
    parts = {name: getattr(w, name) for name in ("codes", "scales", "zeros", "g_idx")}
    changes = {name: np.roll(part, seed) for name, part in parts.items() if part is not None}
    bias = leaf((67,), backend, getattr(torch, dtype), seed)
    return QuantizedLinear.from_weight(w.but(**changes).on(backend), bias)


def fields(module):
    return {key: value.detach().clone() for key, value in module.state_dict().items()}


def assert_same(got, want):
    assert_close(got, want, rtol=0, atol=0)


def assert_alike(layer, source):
    x = leaf((3, 75)).detach().to(layer.weight.device, layer.weight.dtype)
    assert_same(fields(layer), fields(source))
    assert_same(layer(x), source(x))


@each("backend", TORCHES)
@each("options", [{}, {"dtype": "bfloat16", "shuffled": True}, {"bits": 8, "zeros": False, "signed": True}])
def test_a_distributed_checkpoint_loads_in_place(backend, options, tmp_path):
    source, layer = layer_of(backend, 1, **options), layer_of(backend, **options)
    address = layer._packed.data_ptr()  # which a captured graph holds
    checkpoint.save(source.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert_alike(layer, source)
    assert layer._packed.data_ptr() == address


def test_a_checkpoint_that_was_saved_in_the_background(tmp_path):
    source, layer = layer_of(seed=1), layer_of()
    checkpoint.async_save(source.state_dict(), checkpoint_id=tmp_path).result()
    checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert_alike(layer, source)


@each("options", [{"signed": True}, {"group_size": 30}])
def test_a_checkpoint_of_another_format_with_the_same_shapes_loads(options, tmp_path):
    source, layer = layer_of(seed=1, **options), layer_of()
    checkpoint.save(source.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert_alike(layer, source)


@pytest.mark.parametrize(
    "source, options, words",
    [
        (lambda: layer_of(), {"zeros": False}, "write to weight.has_zeros, weight.zeros is missing"),
        (lambda: layer_of(shuffled=True), {}, "write to weight.has_g_idx, weight.g_idx is missing"),
        (lambda: layer_of(zeros=False), {}, "Missing key .* weight.zeros"),
        (lambda: layer_of(bits=8), {}, "Size mismatch"),
        (
            lambda: QuantizedLinear.from_weight(
                weight((67, 75), group_size=32).but(zeros=259).on(TORCH_CPU), torch.ones(67)
            ),
            {},
            "weight.zeros .* values beyond torch.uint8",
        ),
    ],
)
def test_a_checkpoint_whose_fields_the_dict_cannot_take_is_an_error(source, options, words, tmp_path):
    checkpoint.save(source().state_dict(), checkpoint_id=tmp_path)
    layer = layer_of(**options)
    with pytest.raises(checkpoint.CheckpointException, match=words):
        checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)


def assign_data(field):
    field.data = field * 2


def in_inference_mode(field):
    with torch.inference_mode():
        field[1:].t().mul_(2)


WRITES = {
    "copy": lambda field: field.copy_(field.flip(0)),
    "operator": lambda field: field.__imul__(2),
    "item": lambda field: field.__setitem__((3, 1), 7),
    "mask": lambda field: field.__setitem__(field > 0.01, 7),
    "view": lambda field: field.view(-1)[5:].unbind()[2].fill_(7),
    "bits": lambda field: field.view(torch.int32).add_(1),
    "data": lambda field: field.data.mul_(2),
    "assign_data": assign_data,
    "no_copy": lambda field: copy.copy(field.detach().cpu().contiguous().float()).zero_(),
    "out": lambda field: torch.add(field, 1, out=field),
    "foreach": lambda field: torch._foreach_mul_([field[0], field[1], torch.ones(1)], 2),
    "init": lambda field: nn.init.constant_(field, 2),
    "inference": in_inference_mode,
}


@each("backend", TORCHES)
@each("name", WRITES)
def test_a_write_arrives(backend, name):
    layer = layer_of(backend)
    state, want = layer.state_dict(), fields(layer)
    for each_dict in state, want:
        WRITES[name](each_dict["weight.scales"])
    assert not torch.equal(want["weight.scales"], fields(layer_of())["weight.scales"])
    assert_same(fields(layer), want)
    assert_same(dict(state), want)


@pytest.mark.parametrize(
    "name, write",
    [
        ("zeros", lambda field: field.fill_(16)),
        ("zeros", lambda field: field.copy_(torch.tensor(256))),
        ("version", lambda field: field.add_(1)),
        ("shape", lambda field: field.sub_(1)),
        ("bits", lambda field: field.fill_(8)),
        ("g_idx", lambda field: field.zero_()),
        ("scales", lambda field: field.set_(torch.ones(67, 3))),
        ("scales", lambda field: torch.empty(0).set_(field).zero_()),
        ("scales", lambda field: field.resize_(2)),
        ("scales", lambda field: field.t_()),
        ("scales", lambda field: torch.ones(2, out=field)),
        ("scales", lambda field: setattr(field, "data", field.double())),
        ("scales", lambda field: field.numpy().fill(0)),
        ("scales", lambda field: np.asarray(field).fill(0)),
        ("scales", lambda field: np.from_dlpack(field).fill(0)),
        ("scales", lambda field: gk.add(field, 1, out=field)),
        ("scales", lambda field: gk.copy(field, field * 2)),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_write_that_cannot_arrive_raises_and_changes_nothing(name, write):
    layer = layer_of(shuffled=True)
    state, before = layer.state_dict(), fields(layer)
    with pytest.raises((RuntimeError, ValueError, BufferError), match=r"QuantizedLinear|quantised layer|read-only"):
        write(state[f"weight.{name}"])
    assert_same(fields(layer), before)
    assert_same(dict(state), before)


def test_a_write_starts_from_what_the_layer_holds_now():
    layer, other = layer_of(), layer_of(seed=1)
    first, second, want = layer.state_dict(), layer.state_dict(), fields(other)
    layer.load_state_dict(want)
    for state in first, second:
        state["weight.scales"][0] *= 2
    want["weight.scales"][0] *= 4
    assert_same(fields(layer), want)
    layer.load_state_dict(fields(layer_of(bits=8)))
    with pytest.raises(RuntimeError, match=r"weight\.codes is of a format that the layer no longer has"):
        first["weight.codes"].zero_()


def test_a_layer_and_a_dict_from_inference_mode():
    with torch.inference_mode():
        made_inside, want = layer_of(), fields(layer_of(seed=1))
        states = {layer: layer.state_dict() for layer in (made_inside, layer_of())}
        for layer, state in states.items():
            for key in want:
                state[key][...] = want[key]
            assert_same(fields(layer), want)
    assert_same(state["weight.scales"][1:].t(), want["weight.scales"][1:].t())
    with pytest.raises(RuntimeError, match="inference tensor"):
        state["weight.scales"].zero_()
    assert_same(fields(layer), want)


def test_backward_notices_a_write():
    layer = layer_of()
    loss = layer(leaf((3, 75), dtype=torch.float32)).sum()
    layer.state_dict()["weight.codes"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_dict_outlives_its_layer_and_does_not_keep_it():
    layer = layer_of()
    state, packed = layer.state_dict(), weakref.ref(layer._packed)
    del layer
    gc.collect()
    assert packed() is None and not state["weight.codes"].zero_().any()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    assert b"gokern" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


COPIES = {
    "torch": through_a_file,
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "deepcopy": copy.deepcopy,
    "clone": lambda state: {key: value.clone() for key, value in state.items()},
}


@each("name", COPIES)
def test_a_copy_is_plain_and_apart(name):
    source, layer = layer_of(seed=1, dtype="bfloat16", shuffled=True), layer_of(dtype="bfloat16")
    state = COPIES[name](source.state_dict())
    assert {type(value) for value in state.values()} == {torch.Tensor}
    layer.load_state_dict(state)
    state["weight.codes"].zero_()
    assert_alike(layer, source)


def test_a_field_reads_as_a_plain_tensor_does():
    layer = layer_of()
    state, plain = layer.state_dict(), fields(layer)
    for read in repr, "{}".format, torch.Tensor.numel, lambda x: x.tolist(), lambda x: gk.asnumpy(x).tolist():
        assert [read(state[key]) for key in state] == [read(plain[key]) for key in state]
    assert np.array_equal(state["weight.codes"].numpy(), plain["weight.codes"]) and int(state["weight.bits"]) == 4
    assert_same(gk.dequantize(gk.QuantizedWeight.from_dict(state, prefix="weight.")), gk.dequantize(layer.weight))


def test_a_write_reaches_the_fused_projections_of_a_patched_model(tmp_path):
    from support import models

    source, model = models.twins()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.neg_()
    for each_model in source, model:
        patch(each_model, quantize="int4", force=True)
    checkpoint.save(get_model_state_dict(source), checkpoint_id=tmp_path)
    checkpoint.load(get_model_state_dict(model), checkpoint_id=tmp_path)
    assert_same(models.logits(model), models.logits(source))


def model_of(seed, backend=TORCH_CPU):
    torch.manual_seed(seed)
    return nn.Sequential(nn.LayerNorm(75, device=backend.device), layer_of(backend, seed, shuffled=True))


@each("backend", TORCHES)
@each("full", [False, True])
@each("compiled", [False, True])
def test_get_and_set_model_state_dict(backend, full, compiled):
    def wrap(model):
        return torch.compile(model, backend="eager") if compiled else model

    source, model, options = model_of(1, backend), model_of(0, backend), StateDictOptions(full_state_dict=full)
    state = get_model_state_dict(wrap(source), options=options)
    assert sorted(state) == sorted(source.state_dict())
    keys = set_model_state_dict(wrap(model), dict(state), options=options)
    assert not keys.missing_keys and not keys.unexpected_keys
    assert_alike(model[1], source[1])
    options.strict, rest = False, {key: value for key, value in state.items() if ".weight." not in key}
    assert len(set_model_state_dict(wrap(model), rest, options=options).missing_keys) == 12
    assert_alike(model[1], source[1])
    assert [name for name, _ in model[1].named_buffers()] == ["_packed", "_order"]


def run_rank(rank, folder):
    from torch.distributed.fsdp import fully_shard

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
    mesh, source = distributed.device_mesh.init_device_mesh("cpu", (2,)), model_of(1)
    x = leaf((3, 75), dtype=torch.float32)
    for i, wrap in enumerate([nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)]):
        checkpoint.save(get_model_state_dict(wrap(model_of(1))), checkpoint_id=folder / str(i))
        loaded, was_set, was_sent = (wrap(model_of(0)) for _ in range(3))
        checkpoint.load(state := get_model_state_dict(loaded), checkpoint_id=folder / str(i))
        set_model_state_dict(was_set, state)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(was_sent, {} if rank else source.state_dict(), options=options)
        for model in loaded, was_set, was_sent:
            assert_same(model(x), source(x))
    layer = layer_of(seed=rank)
    for value in layer.state_dict().values():
        distributed.broadcast(value, 1)
    assert_alike(layer, layer_of(seed=1))
    with pytest.raises(RuntimeError, match=r"weight\.codes belongs to the layer"):
        distributed.irecv(layer.state_dict()["weight.codes"], 1 - rank)
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.slow_build
def test_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2, daemon=True)
