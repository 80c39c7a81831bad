"""sample draws what transformers' logits processors leave, by each way of selecting."""

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.sorting import SAMPLE
from gokern.bench._record.rounding import Expected
from gokern.bench._record.values import normal
from ops.sorting.cases import DEVICES, hard_rows, tuned, vocabulary
from sim.simulated import SM_90
from support.backends import NUMPY, TORCH
from support.harness import Case, cases, each
from support.layouts import holding
from support.models import transformers

ALMOST_1 = np.nextafter(1, 0)

#: Temperature, top-k, top-p and min-p.
SETTINGS = (
    (1, 50, 0.9, 0),
    (0.7, 0, 1, 0),
    (1, 0, 0.9, 0),
    (0.2, 0, 0.8, 0),
    (2, 1000, 0.95, 0.05),
    (1, 1000, 1, 0),
    (1, 0, 0, 0),
    (0, 5, 0.5, 0.5),
)


def drawn(case, logits, uniform, **settings):
    """Return the tokens for one row at each of the uniform numbers."""
    rows = np.broadcast_to(holding(logits[None]), (len(uniform), len(logits)))
    return case.backend.to_numpy(case.call(case.backend.put(rows), case.backend.hold(np.array(uniform)), **settings))


def by_transformers(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    scores = transformers.TemperatureLogitsWarper(temperature)(None, torch.from_numpy(logits.astype("float64"))[None])
    for name, value in ("TopK", top_k), ("TopP", top_p), ("MinP", min_p):
        if value is not None:
            scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
    return scores[0].softmax(0).numpy()


@each("case", [*cases([NUMPY, TORCH], [SAMPLE], ("float32", "bfloat16")), Case(SM_90, SAMPLE)])
@each(
    "settings",
    [
        {"temperature": 1.5},
        {"top_k": 10},
        {"top_p": 0.6},
        {"min_p": 0.05},
        {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.1},
        {"temperature": 3.0, "top_k": 400, "top_p": 0.9},
    ],
)
def test_the_tokens_and_probabilities_are_transformers(case, settings):
    """Each survivor is drawn just inside both ends of its share of [0, 1), which leaves no room for another."""
    logits = (2 * normal((600,), "float32")).astype(case.dtype)
    logits[7] = np.sort(logits)[-10]  # top-k keeps both
    shares = by_transformers(logits, **settings)
    if "top_p" in settings:  # it leaves open which of equal logits survive
        tied = np.flatnonzero(logits == logits[shares > 0].min())
        shares[tied] = np.sort(shares[tied])
    tokens, ends, margin = np.flatnonzero(shares), np.cumsum(shares), 1e-6
    assert len(tokens) > 1 and shares[tokens].min() > 2 * margin
    tokens = tokens[:: 1 + len(tokens) // 8] if case.backend is SM_90 else tokens
    uniform = np.concatenate([ends[tokens] - shares[tokens] + margin, ends[tokens] - margin])
    assert drawn(case, logits, uniform, **settings).tolist() == 2 * tokens.tolist()


def mixed_batch(width, dtype, settings=SETTINGS):
    """Return each hard row under each of the settings."""
    logits = np.repeat(hard_rows(width, dtype), len(settings), 0)
    columns = np.tile(settings, (6, 1)).T
    types = {"temperature": "float32", "top_k": "int32", "top_p": "float64", "min_p": "float32"}
    keywords = {name: holding(x.astype(types[name]), guard=0) for name, x in zip(types, columns, strict=True)}
    return (holding(logits, guard=0), holding(np.random.default_rng(0).random(len(logits)), guard=0)), keywords


@pytest.mark.sanitize
@each(
    "case",
    [
        *cases([NUMPY], [SAMPLE], None),
        *cases([TORCH], [SAMPLE], ("bfloat16", "float32")),
        Case(SM_90, SAMPLE, "bfloat16"),
    ],
)
def test_hard_rows(case):
    args, keywords = mixed_batch(vocabulary(case.backend) if case.backend is TORCH else 1031, case.dtype)
    case.check(*args, **keywords, out="dense", guard=0)


@each(
    "backend, knobs",
    [(SM_90, {"cluster": 2}), (TORCH, {"cluster": 4}), (TORCH, {"cluster": 8, "threads": 64, "on_chip": 1})],
)
def test_no_token_depends_on_the_tiling(backend, knobs):
    case, (args, keywords) = Case(backend, SAMPLE), mixed_batch(1031, "float32", SETTINGS[:5])
    usual = tuned(case, cluster=1).check(*args, **keywords)
    tuned(case, **knobs).check(*args, **keywords, expected=Expected(usual))


@each("backend", [NUMPY, TORCH])
def test_a_row_depends_on_nothing_else(backend):
    case, ((logits, uniform), keywords) = Case(backend, SAMPLE), mixed_batch(vocabulary(backend), "float32")
    together = case.check(logits, uniform, **keywords)
    for row in range(0, len(logits), 5):
        numbers = {name: values[row].item() for name, values in keywords.items()}
        case.check(
            holding(logits[row], "stepped"), uniform[row].item(), **numbers, expected=Expected(together[row, ...])
        )


@each("backend", DEVICES)
@each("settings", [{}, {"top_k": 5}, {"top_p": 0.5}, {"top_k": 10**12}, {"top_k": 900, "min_p": 1}, {"temperature": 0}])
def test_masked_tokens_and_bad_rows(backend, settings):
    logits = np.full((7, 1031), -np.inf, "float32")
    logits[:3, 500] = 3.0, -3e38, 0.0
    logits[2, 1030] = logits[3, 9] = np.nan
    logits[5:, 77] = np.inf
    logits[6, 0] = 1.0
    for uniform in 0.0, ALMOST_1:
        want = Expected(np.array([500, 500, -1, -1, -1, -1, 77]))
        Case(backend, SAMPLE).check(holding(logits), uniform, **settings, expected=want)


@each("backend", DEVICES)
def test_the_ends_never_give_a_token_of_probability_0(backend):
    case, logits = Case(backend, SAMPLE), normal((1031,), "float32")
    logits[:4] = logits[-4:] = -np.inf, -1e30, -200, -np.inf
    for settings in {}, {"top_k": 2000}, {"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.1}:
        tokens = np.flatnonzero(by_transformers(logits, **settings).astype("float32"))
        assert drawn(case, logits, [0, ALMOST_1], **settings).tolist() == [tokens[0], tokens[-1]]


@each("backend", DEVICES)
def test_extreme_temperatures(backend):
    case, logits = Case(backend, SAMPLE), np.float32([-np.inf, 1, 5, -3e38, 5, 0, -np.inf])
    uniform = [0.1, 0.3, 0.7, 0.9]
    assert drawn(case, logits, uniform, temperature=0.0).tolist() == [2, 2, 2, 2]
    assert drawn(case, logits, uniform, temperature=1e-320).tolist() == [2, 2, 4, 4]
    assert drawn(case, logits, uniform, temperature=np.inf, top_k=4).tolist() == [1, 2, 4, 5]


def test_a_vocabulary_takes_one_launch_and_stays_on_chip():
    plan = gk.explain("sample", gk.empty((17, 128256), "float32", device=SM_90.device), 0.5, top_p=0.9)
    assert (len(plan.launches), plan.scratch, plan.knobs["on_chip"], plan.knobs["cluster"]) == (1, 0, 2, 8)


def test_lists_keep_their_precision_beside_16_bits():
    logits = torch.zeros(2, 4096, dtype=torch.bfloat16)
    assert gk.sample(logits, [4095.5 / 4096, 0.3], top_k=[0, 1], temperature=[1, 0]).tolist() == [4095, 0]


def test_logits_that_need_a_gradient_give_plain_tokens():
    tokens = gk.sample(torch.tensor([[0.0, 50.0]], requires_grad=True), torch.tensor([0.5]))
    assert tokens.tolist() == [1] and not tokens.requires_grad


@pytest.mark.gpu("torch")
def test_a_row_too_long_for_the_chip():
    args, keywords = mixed_batch(600_001, "float32", SETTINGS[:3])
    Case(TORCH, SAMPLE).check(*args, **keywords)


@pytest.mark.gpu("torch")
def test_a_row_of_over_2_to_the_31(room):
    logits = torch.full((2**31 + 9,), -torch.inf, dtype=torch.bfloat16, device="cuda")
    logits[5] = logits[-1] = 0
    for top_k in None, 2:
        assert [gk.sample(logits, uniform, top_k=top_k).item() for uniform in (0.4, 0.6)] == [5, 2**31 + 8]
