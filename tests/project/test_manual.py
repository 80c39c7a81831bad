"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import gokern as gk
from support.standin import isolated, on_both

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]}
QUICKER = {
    "16384": "16",
    "4096": "256",
    "14336": "64",
    "1 << 26": "1 << 14",
    "range(12, 27, 2)": "(12, 14)",
    "fullgraph=True": 'fullgraph=True, backend="aot_eager"',  # Inductor would spend a minute in the C++ compiler
}
WITHOUT_A_GPU = {
    '"cuda"': '"cpu"',
    ".cuda()": "",
    '"f32x4"': '"default"',
}


def examples(page):
    """Return a page's Python, but for what needs several processes. torch_api/test_distributed.py runs that."""
    blocks = re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return "".join(block for block in blocks if "torch.distributed" not in block)


def run(page, changes, given):
    source = examples(page)
    for old, new in (QUICKER | changes).items():
        source = source.replace(old, new)
    names = {"gk": gk, "np": np, "torch": torch, **given}
    exec(compile(source, f"the examples of {page}", "exec"), names)
    return names


def tensors(device, **shapes):
    return {name: torch.randn(shape, device=device) for name, shape in shapes.items()}


def operations(device, folder):
    cache = 2, 2, 8, 64
    arrays = tensors(device, x=8, y=8, a=8, b=8, c=8, q=cache, k=cache, v=cache, k_cache=cache, v_cache=cache)
    return arrays | {"lengths": torch.tensor([3, 8], device=device)}


def convolution(device, folder):
    """The one `x` is a batch of signals and an unbatched image."""
    return tensors(device, x=(4, 4, 16), weight=(2, 4, 3, 3), bias=2, taps=(4, 1, 4)) | {"image": np.ones((9, 9))}


def quantization(device, folder):
    packed = {"qweight": np.zeros((16, 8), np.int32), "qzeros": np.zeros((1, 1), np.int32)}
    checkpoint = packed | {"scales": np.ones((1, 8), np.float16), "g_idx": np.zeros(128, np.int32)}
    return tensors(device, x=(2, 128), weight=(8, 128), bias=8) | checkpoint


def experts(device, folder):
    given = tensors(device, x=(5, 8), gate_up=(3, 8, 8), down=(3, 8, 4))
    return given | {
        "router": torch.nn.Linear(8, 3, device=device),
        "offsets": torch.tensor([0, 2, 2, 5], device=device),
    }


def modules(device, folder):
    from gokern.torch import QuantizedLinear

    linear = torch.nn.Linear(256, 64, bias=False, device=device, dtype=torch.bfloat16)
    layer = QuantizedLinear.from_linear(linear)
    return {"linear": linear, "q": layer.weight, "state": layer.state_dict()}


def patching(device, folder):
    from support import models

    models.make().save_pretrained(folder)
    return {"transformers": models.transformers, "name": folder, "inputs": models.prompts(device)}


def training(device, folder):
    given = patching(device, folder)
    return given | {"model": given["transformers"].AutoModelForCausalLM.from_pretrained(folder).to(device)}


def readme(device, folder):
    from support import models

    return {"model": models.make(device=device), "inputs": models.prompts(device)}


#: For each page whose examples can run on the CPU, the names that they leave to the reader.
GIVEN = {
    "README": readme,
    "attention": operations,
    "benchmarking": lambda device, folder: {},
    "checkpoints": lambda device, folder: {"name": patching(device, folder)["name"], "folder": folder / "int4"},
    "conv": convolution,
    "decoder": lambda device, folder: {"folder": patching(device, folder)["name"]},
    "experts": experts,
    "fft": lambda device, folder: tensors(device, x=(2, 100), response=1025),
    "fp8": lambda device, folder: {},
    "indexing": lambda device, folder: {},
    "kernels-in-models": lambda device, folder: tensors(device, x=40),
    "loss": lambda device, folder: {},
    "modules": modules,
    "operations": operations,
    "patching": patching,
    "projections": lambda device, folder: tensors(
        device, x=(2, 8), bq=4, bv=4, **dict.fromkeys(["wq", "wk", "wv", "gate", "up", "gate_up"], (4, 8))
    ),
    "pytorch": lambda device, folder: {},
    "quantized": quantization,
    "reduce": lambda device, folder: {},
    "scan": lambda device, folder: {},
    "simulator": lambda device, folder: {},
    "sorting": lambda device, folder: {},
    "training": training,
    "tuning": lambda device, folder: tensors(device, x=300, y=300),
}


def test_every_page_with_examples_is_run():
    assert {page for page in PAGES if examples(page)} == {*GIVEN, "kernels", "memory"}


@pytest.mark.parametrize("page", GIVEN)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
def test_examples_run(page, device, tmp_path, capsys):
    """A wrong result in a report is an error too."""
    run(page, WITHOUT_A_GPU if device == "cpu" else {}, GIVEN[page](device, tmp_path))
    assert "WRONG" not in capsys.readouterr().out


# The stand-in takes the launches of these two pages, and does not compute their values.
@on_both
@isolated
def test_the_examples_of_memory_run(driver):
    names = run("memory", {}, {"print": repr})  # the process's output is for its result
    y, host = gk.asnumpy(names["y"]), np.asarray(names["host"])
    assert y.shape == (2, 3)
    assert not driver.real or (y.tolist() == [[0, 2, 4], [3, 5, 7]] and (host == 2).all())


@on_both
@isolated
def test_the_examples_of_kernels_run(driver):
    if not driver.real:
        driver.nvrtc_candidates = driver.real_nvrtc_candidates()
    x, y = (gk.asarray(np.ones(300, np.float32)) for _ in range(2))
    z = gk.asnumpy(run("kernels", {}, {"n": 300, "x": x, "y": y})["z"])
    assert z.shape == (300,)
    assert not driver.real or np.allclose(z, 2 + np.tanh(3))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text("utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = PAGES["README"].read_text("utf-8")
    assert [page for page, path in PAGES.items() if f"({path.relative_to(ROOT)})" not in readme] == ["README", "index"]
