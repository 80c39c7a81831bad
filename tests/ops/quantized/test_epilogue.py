"""The activation and the residual of `quantized_linear`."""

import numpy as np
import torch
from torch.testing import assert_close

import gokern as gk
from gokern.bench._ops.matmul import ACTIVATIONS
from gokern.bench._record.values import random
from ops.quantized.cases import DEFAULT, DESIGNS, ON_CPU, ROWS, check_epilogue
from support.derivatives import differentiate, leaf
from support.harness import each


@each("case", DESIGNS)
@each("m, n", [(ROWS, 66), (ROWS, 67), (300, 130)])
def test_in_each_kernel(case, m, n):
    check_epilogue(case, m, n, 520)


@each("case", [ON_CPU, DEFAULT])
@each("activation", ACTIVATIONS)
def test_each_activation_with_a_residual_that_broadcasts(case, activation):
    x, residual = case.x(2, ROWS, 136, values=random), case.x(2, 1, 66, values=random)
    case.check(x, case.weight(66, 136), activation=activation, residual=residual)


def test_refusals():
    args = ON_CPU.x(3, 8), ON_CPU.weight(5, 8)
    ON_CPU.refuses(ValueError, ["residual", "(2, 5)", "(3, 5)"], *args, residual=ON_CPU.x(2, 5))
    ON_CPU.refuses(TypeError, ["residual", "float32"], *args, residual=np.ones(5, "float32"))
    ON_CPU.refuses(ValueError, ["activation", "tanh"], *args, activation="tanh")


@each("activation", [None, "gelu"])
def test_the_gradients_are_linears(activation):
    q, tensors = gk.quantize(leaf((5, 8)).detach(), group_size=4), (leaf((2, 3, 8)), leaf((5,)), leaf((3, 5)))

    def by(linear, weight):
        return lambda x, bias, residual: linear(x, weight, bias, activation=activation, residual=residual)

    wanted, ours = differentiate(by(gk.linear, gk.dequantize(q)), tensors), by(gk.quantized_linear, q)
    for function in ours, torch.compile(ours, backend="aot_eager", fullgraph=True):
        assert_close(differentiate(function, tensors), wanted)
