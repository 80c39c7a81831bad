"""What earlier releases stored opens, and computes what it did. Never change a file in saved/: users have ones like it.

Each folder there is a release's, and support/samples.py makes one. ops/quantized has the fields of a saved weight.
"""

import copy
import pathlib
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gokern as gk
from gokern.torch import QuantizedLinear, RMSNorm, unpatch
from support import models, samples
from support.harness import each
from support.tracing import operators_in

SAVED = pathlib.Path(__file__).parents[1] / "saved"
FIRST = SAVED / "0e72b1a"
EXPECTED = torch.load(FIRST / "expected.pt")

#: For each file of a module or a program, its arguments and results.
RESULTS = {
    FIRST / name: ((EXPECTED["ids" if "llama" in name else "x"],), EXPECTED[name.partition(".")[0]])
    for name in ("patched_layers.pt", "patched_llama.pt", "quantized_layers.pt", "quantized_layers.pt2")
} | {file.with_name(name): pair for file in SAVED.glob("*/results.pt") for name, pair in torch.load(file).items()}

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch.export.load's


def named(path):
    return f"{path.parent.name}/{path.name}"


def opened(path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    if ("llama" in path.name or "gpt2" in path.name) and not models.transformers.__version__.startswith("5.17."):
        pytest.skip("transformers does not read the pickled models of its other releases")
    return torch.load(path, weights_only=False)


def assert_computes(module, path):
    args, want = RESULTS[path]
    with torch.no_grad():
        got = module(*args)
    assert_close(getattr(got, "logits", got), want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("path", RESULTS, ids=named)
def test_a_module_or_program_computes_what_it_did(path):
    assert_computes(opened(path), path)


# A child has not imported gokern. A pickle does that itself, and the manual says to for a program.
FRESH = """
import os, sys, torch, torch._export.serde.serialize
import transformers.models.gpt2.modeling_gpt2, transformers.models.llama.modeling_llama
torch.set_num_threads(1)
for path, (args, want) in torch.load(sys.argv[1]).items():
    if not os.fork():
        if path.endswith(".pt2"):
            import gokern.torch
        module = torch.export.load(path).module() if path.endswith(".pt2") else torch.load(path, weights_only=False)
        with torch.no_grad():
            got = module(*args)
        torch.testing.assert_close(getattr(got, "logits", got), want, rtol=1e-5, atol=1e-5)
        os._exit(0)
    assert os.wait()[1] == 0, path
"""


@pytest.mark.slow_build
def test_in_a_process_that_has_done_nothing_else(tmp_path):
    """Loading has to register the operators, and the attention of a patched model."""
    paths = [FIRST / name for name in ("patched_llama.pt", "patched_gpt2.pt", "quantized_layers.pt2")]
    assert all(map(opened, paths))
    torch.save({str(path): RESULTS[path] for path in paths}, tmp_path / "jobs.pt")
    done = subprocess.run([sys.executable, "-c", FRESH, tmp_path / "jobs.pt"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_programs_hold_every_operator_of_the_first_release():
    lines = (pathlib.Path(__file__).parents[1] / "saved" / "released_schemas.txt").read_text().splitlines()
    released = {line.removeprefix("gokern::").partition("(")[0] for line in lines[1:46]}
    assert {name for path in FIRST.glob("*.pt2") for name in operators_in(torch.export.load(path))} == released


@each("name", ["patched_layers.pt", "patched_convolutions.pt", "patched_llama.pt", "patched_gpt2.pt"])
def test_a_patched_model_is_still_patched_and_can_be_unpatched(name):
    def ours():
        return [
            module for module in model.modules() if type(module).forward.__code__.co_filename.startswith(gk.__path__[0])
        ]

    model = opened(FIRST / name)
    assert len(ours()) >= 3
    unpatch(model)
    assert not ours() and ("llama" not in name or model.config._attn_implementation == "sdpa")
    assert_computes(model, FIRST / name)


def test_a_state_dict_loads():
    model = nn.Sequential(RMSNorm(128), QuantizedLinear(128, 16))
    model.load_state_dict(torch.load(FIRST / "quantized_state_dict.pt"))
    assert_computes(model, FIRST / "quantized_layers.pt")


def test_a_state_dict_loads_into_a_model_that_is_patched_alike():
    model = samples.small("llama", "int8")
    model.load_state_dict(torch.load(FIRST / "patched_llama_int4_state_dict.pt"))
    assert_computes(model, FIRST / "patched_llama_int4.pt")


@each("family", samples.OTHERS)
def test_a_state_dict_in_which_other_layers_were_quantised_loads_whole(family):
    state, ids, want = torch.load(FIRST / "other_state_dicts.pt")[family]
    made = samples.other(family, 1)
    keys = list(made.state_dict())
    for model, assign in (pickle.loads(pickle.dumps(made)), False), (copy.deepcopy(made).requires_grad_(False), True):
        model.load_state_dict(state, assign=assign)
        assert_close(model(ids).logits, want, rtol=1e-5, atol=1e-5)
        assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert {each.requires_grad for each in model.parameters()} == {not assign}
    with models.operations() as ran:
        model(ids)
    assert ran["moe"] == (family != "falcon")
    dense = {key: value for key, value in state.items() if ".weight." not in key}
    for refused in dense, state | {key: value[:1] for key, value in dense.items() if "layers" in key or ".h." in key}:
        with pytest.raises(RuntimeError, match="Missing key"):
            made.load_state_dict(refused)
        assert {key for key in keys if ".weight." in key} <= set(made.state_dict())


def test_a_pickled_weight_has_its_values():
    q = pickle.loads((FIRST / "weight.pickle").read_bytes())
    assert gk.dequantize(q, device="cpu").tolist() == EXPECTED["weight"].tolist()


def test_what_a_pickled_module_may_hold():
    """As `self.activation = gk.gelu` does. A function is pickled by the name of its module."""
    functions, formula, variant = torch.load(FIRST / "names.pt", weights_only=False)
    assert len(functions) == 37 and functions == {name: getattr(gk, name) for name in functions}
    assert (type(formula), formula.expression, formula.operands) == (gk.Elementwise, "a * x", ("a", "x"))
    assert (type(variant), str(variant)) == (gk.Variant, "default(elements_per_block=8)")


@pytest.mark.gpu("torch")
@each("name", ["quantized_layers.pt2", "quantized_formats.pt2", "patched_blocks.pt2"])
def test_the_gpus_kernels_read_a_stored_packing(name):
    from torch.export.passes import move_to_device_pass

    module, (args, want) = move_to_device_pass(torch.export.load(FIRST / name), "cuda").module(), RESULTS[FIRST / name]
    with torch.no_grad():
        got = module(*[arg.cuda() for arg in args])
    if name == "quantized_formats.pt2":  # the rest quantise their input, and sum integers of some size
        got, want = got[:5], want[:5]
    assert_close(got, want, rtol=1e-5, atol=1e-5, check_device=False)
