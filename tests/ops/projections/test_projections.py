"""The products with several weights: their routes, quantised weights and views. Their records have their refusals."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gokern as gk
from gokern.bench._ops.matmul import ACTIVATIONS
from gokern.bench._ops.quantized import weight
from gokern.bench._record.values import random
from ops.projections.cases import DENSE, OUTPUTS, QUANTIZED, both
from support.backends import NUMPY, TORCH
from support.derivatives import differentiate, leaf
from support.harness import each
from support.knobs import tuned
from support.layouts import holding

EVERYWHERE = [case for backend in (NUMPY, TORCH) for bits in (0, 4) for case in both(backend, bits=bits)]


@each("case", both(NUMPY) + both(NUMPY, "float16", bits=8))
def test_the_cpu_rounds_once(case):
    case.check_exactly(case.sized(13, (67, 5, 30), 200, biased=(0, 2)))


@each("case", [case for case in EVERYWHERE if case.gated])
@each("activation", [None, *ACTIVATIONS])
def test_each_activation(case, activation):
    sample = case.op.named(case.sized(13, OUTPUTS, 136, biased=(0, 1)))
    case.check(sample.but(x=holding(random((13, 136), case.dtype) / 8).astype(case.dtype), activation=activation))


@each("case", [case for case in EVERYWHERE if not case.bits])
def test_weights_that_are_parts_of_one_array(case):
    merged = case.array(2 * 72, 136, seed=1)
    case.check(case.layers(case.array(2, 7, 136), [merged[:72], merged[72:]], biased=(1,)))


@each("case", [case for case in EVERYWHERE if case.bits])
def test_weights_of_different_kinds(case):
    first = case.weight(72, 128, 1)
    for other in (
        case.array(72, 128),
        weight((72, 128), case.dtype, 8, 32),
        weight((72, 128), case.dtype, 4, 64, shuffled=True),
    ):
        case.check(case.layers(case.array(13, 128), [first, other], biased=(0,)))


def test_a_quantized_weight_with_a_batch_or_other_inputs_is_refused():
    for shape in (2, 3, 8), (3, 9):
        with pytest.raises(ValueError, match=r"gated_linear: x has shape \(8,\) and up has shape .* \(outputs, 8\)"):
            gk.gated_linear(np.ones(8), np.ones((3, 8)), gk.quantize(np.ones(shape)), device="cpu")


def test_quantized_weights_differentiate_and_compile_as_their_values_do():
    quantized = [gk.quantize(leaf((n, 8), seed=seed).detach(), group_size=4) for seed, n in enumerate((5, 5, 3))]

    def layers(weights):
        return lambda x, bias: (gk.multi_linear(x, weights, [None, bias, None]), gk.gated_linear(x, *weights[:2], bias))

    tensors = leaf((2, 3, 8)), leaf((5,), seed=9)
    wanted = differentiate(layers([gk.dequantize(q) for q in quantized]), tensors)
    for function in layers(quantized), torch.compile(layers(quantized), backend="aot_eager", fullgraph=True):
        assert_close(differentiate(function, tensors), wanted)


def test_autocast_casts_all_but_a_quantized_weight():
    x, dense = torch.ones(2, 8), torch.ones(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        results = gk.multi_linear(x, [dense, gk.quantize(dense)], [dense[:, 0]] * 2), gk.gated_linear(x, dense, dense)
    assert [result.dtype for result in results] == [torch.bfloat16] * 2


@pytest.mark.gpu("torch")
@pytest.mark.sanitize
@pytest.mark.parametrize("bits, m, knobs, biased", [(0, *row) for row in DENSE] + [(4, *row) for row in QUANTIZED])
def test_each_shape_of_the_kernels(bits, m, knobs, biased):
    for case in both(TORCH, "bfloat16", tuned("wgmma", **knobs), bits):
        case.check_exactly(case.sized(m, OUTPUTS, 520, biased))


@pytest.mark.gpu("torch")
@each("bits", [0, 4, 8])
@each("m", [1, 32, 200, 2100])
def test_a_models_layers_take_one_launch(bits, m):
    """With the most rows, blocks stay for several tiles."""
    for case in both(TORCH, "bfloat16", tuned("wgmma"), bits):
        sample = case.sized(m, (4864, 520, 520), 896, biased=(0, 2) * (m > 32))
        plan = case.but(variant="default").explain(sample)
        assert (len(plan.launches), plan.scratch) == (1, 0)
        case.but(variant="default").check_exactly(sample)
