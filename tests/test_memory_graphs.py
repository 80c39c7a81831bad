"""On a GPU: Arrays that are copied, or collected, inside the capture of a CUDA graph."""

import time
import weakref

import numpy as np
import pytest
import torch

import gokern as gk
from backends import TORCH
from test_graphs import Graph, no_automatic_collection  # noqa: F401 - a fixture
from test_own_streams_gpu import VALUES, ZEROS

pytestmark = pytest.mark.gpu("torch")


@pytest.mark.parametrize("kind", ["device", "pinned", "managed", "shared"])
def test_collection_leaves_a_capture_valid(kind):
    def make():
        return gk.asarray(torch.ones(8, device="cuda")) if kind == "shared" else gk.empty(8, memory=kind)

    garbage, stream = [make() for _ in range(3)], gk.Stream()
    with stream:
        gk.copy(gk.empty(8), garbage[0])
    garbage += [torch.from_dlpack(garbage[1]), stream, gk.Event().record(stream)]
    owners = [weakref.ref(x._block.owner) for x in garbage[:3] if kind != "device"]
    tensor, graph = torch.zeros(8, device="cuda").add_(1), Graph(TORCH)
    del stream
    with graph.capture():
        tensor.add_(1)
        garbage.clear()
        deadline = time.monotonic() + 10
        while any(owner() is not None for owner in owners) and time.monotonic() < deadline:
            time.sleep(0.001)  # another thread releases them, and that too must fall inside the capture
        tensor.add_(1)
    graph.replay()
    assert tensor.tolist() == [3] * 8
    assert all(owner() is None for owner in owners)


@pytest.mark.parametrize("own_stream", [False, True])
def test_pinned_copies_are_captured(own_stream):
    source, back = (gk.asarray(ZEROS, memory="pinned") for _ in range(2))
    x = gk.asarray(ZEROS) if own_stream else torch.zeros(VALUES.shape, device="cuda")
    gk.add(x, 1, out=x)
    graph, stream = torch.cuda.CUDAGraph(), gk.Stream()
    with stream, torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(stream.handle) if own_stream else None):
        gk.copy(x, source)
        gk.copy(back, gk.add(x, 1, out=x))
        with pytest.raises(ValueError, match="pageable"):
            gk.copy(x, VALUES)
    assert not np.asarray(back).any()
    for values in VALUES, -VALUES:
        np.asarray(source)[...] = values
        graph.replay()
        gk.synchronize()
        assert np.array_equal(np.asarray(back), values + 1)
