"""topk is the start of a stable sort, by each way of selecting."""

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.sorting import TOPK
from gokern.bench._record.values import awkward, random
from ops.sorting.cases import DEVICES, hard_rows, tuned, vocabulary
from sim.simulated import SM_90
from support.backends import NUMPY, TORCH
from support.harness import Case, cases, each
from support.knobs import knobs
from support.layouts import holding
from support.sanitizer import check_tightly


@each("case", [*cases([NUMPY, TORCH], [TOPK], ("float32", "bfloat16")), Case(SM_90, TOPK)])
def test_hard_rows(case):
    rows = holding(hard_rows(vocabulary(case.backend), case.dtype), guard=0)
    for k in 1, 50, 192:
        check_tightly(case, rows, k)


@each("case", [*cases([NUMPY, TORCH], [TOPK], None), Case(SM_90, TOPK, "bfloat16")])
def test_the_smallest_and_special_values(case):
    x = np.stack([awkward((3001,), case.dtype), random((3001,), case.dtype)])
    x[1, ::500] = x[0, :7]
    for largest in (False, True) if case.backend is NUMPY or case.dtype in ("bfloat16", "float32") else (False,):
        case.check(holding(x, "offset"), 40, largest=largest, out="dense")


@each("backend", DEVICES)
def test_a_large_k(backend):
    case, width = Case(backend, TOPK), max(vocabulary(backend), 16_387)
    rows = holding(hard_rows(width, "float32")[1:3], guard=0)
    for k in (3100,) if backend is SM_90 else (700, 3100, 20_000 if backend is TORCH else 9000, width):
        check_tightly(case, rows, k)
    check_tightly(case, rows[:, :1000], 999)


@pytest.mark.sanitize
@each("backend", [TORCH, SM_90])
def test_candidates_that_the_blocks_merge(backend):
    case, width = Case(backend, TOPK), max(vocabulary(backend), 16_387)
    rows = holding(hard_rows(width, "float32")[[0, 3, 4, 5]], guard=0)
    check_tightly(case, rows, 2048)
    if backend is TORCH:
        for k in 769, 2049, 3072:
            check_tightly(case, rows, k)
            check_tightly(Case(backend, TOPK, "bfloat16"), holding(hard_rows(width, "bfloat16"), guard=0), k)


@each("backend", DEVICES)
def test_along_an_outer_axis(backend):
    case = Case(backend, TOPK)
    case.check(holding(hard_rows(2100, "float32").T.copy()), 9, 0, out="transposed")
    if backend is not SM_90:
        case.check(holding(random((2, 17_000, 3), "float32")), 1100, 1, out="transposed")


@pytest.mark.sanitize
@each("backend", [TORCH, SM_90])
@knobs({"cluster": 1}, {"cluster": 4, "threads": 64, "on_chip": 1})
def test_any_tiling(backend, knobs):
    check_tightly(tuned(Case(backend, TOPK), **knobs), holding(hard_rows(4099, "float32"), guard=0), 50)


def test_a_vocabulary_takes_one_launch_and_stays_on_chip():
    for k in 50, 2048:
        plan = gk.explain("topk", gk.empty((17, 128256), "float32", device=SM_90.device), k)
        assert (len(plan.launches), plan.scratch, plan.knobs["on_chip"], plan.knobs["cluster"]) == (1, 0, 2, 8)


@pytest.mark.gpu("torch")
def test_a_row_of_over_2_to_the_32(room):
    x = torch.zeros(2**32 + 9, dtype=torch.uint8, device="cuda")
    x[5], x[2**31 + 1], x[-1] = 7, 9, 8
    values, indices = gk.topk(x, 5)
    assert (values.tolist(), indices.tolist()) == ([9, 8, 7, 0, 0], [2**31 + 1, 2**32 + 8, 5, 0, 1])
