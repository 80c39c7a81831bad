"""A captured mixture of experts, replayed with other routings."""

import torch

import gokern as gk
from ops.experts.cases import LARGE_MIXTURES, mixture
from support.backends import TORCH
from support.graphs import Graph
from support.harness import each


@each("backend", [TORCH])
@each("name", ["step of eight", "few", "many"])
def test_a_graph_follows_the_routing_and_repeats_its_bits(backend, name):
    args, gate = mixture(LARGE_MIXTURES[name])
    given, graph = [backend.hold(arg) for arg in args], Graph(backend)
    gk.moe(*given, **gate)
    with graph.capture():
        out = gk.moe(*given, **gate)
    for below in len(args[1]), 2, 1:
        given[3].random_(below), given[4].normal_()
        graph.replay()
        assert out.isfinite().all() and torch.equal(out, gk.moe(*given, **gate))
