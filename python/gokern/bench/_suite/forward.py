"""Forward passes of several models with random weights: eager, under torch.compile, and patched."""

import copy
import functools
import gc
import importlib
import importlib.util
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._runtime._operand import device_name
from .._tables import align, figure
from . import model, precompile
from .harness import Bench, Job, Ratio, Section

_PASSES = 4  # in one timing
_TOLERANCE = 0.1  # for each token's error, as a share of its norm. A wrong model is off by about 1.


class Shape(NamedTuple):
    title: str
    family: str
    settings: dict[str, Any]
    inputs: tuple[int, ...]  # token numbers if it has two axes
    part: str = ""


def _layers(layers: int, width: int, inner: int, heads: int, **others: Any) -> dict[str, Any]:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    return dict(zip(names, (layers, width, inner, heads), strict=True)) | others


def _decoder(layers: int, width: int, inner: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    return _layers(layers, width, inner, heads, num_key_value_heads=kv_heads, use_cache=False, **others)


def _whisper(layers: int, width: int, heads: int, **others: Any) -> dict[str, Any]:
    encoder = {"encoder_layers": layers, "encoder_attention_heads": heads, "encoder_ffn_dim": 4 * width}
    return encoder | {"d_model": width, "decoder_layers": 0} | others


_TEXT = 2, 2048
LLAMA_1B = _decoder(16, 2048, 8192, 32, 8, vocab_size=128256)
_LLAMA_8B = _decoder(32, 4096, 14336, 32, 8, vocab_size=128256)
SHAPES = {
    "vit": Shape("ViT-B, batch 128", "vit", _layers(12, 768, 3072, 12), (128, 3, 224, 224)),
    "whisper": Shape("Whisper small's encoder, batch 16", "whisper", _whisper(12, 768, 12), (16, 80, 3000), "encoder"),
    "phi3": Shape("8 layers of Phi-3 mini, 2x2048", "phi3", _decoder(8, 3072, 8192, 32, 32), _TEXT),
    "gemma3": Shape(
        "6 layers of Gemma 3 4B, 2x2048", "gemma3_text", _decoder(6, 2560, 10240, 8, 4, sliding_window=1024), _TEXT
    ),
    "llama": Shape("8 layers of Llama 8B, 2x2048", "llama", _LLAMA_8B | {"num_hidden_layers": 8}, _TEXT),
}

TINY_TEXT = _decoder(1, 64, 128, 2, 1, vocab_size=64, head_dim=32, sliding_window=8, pad_token_id=0, eos_token_id=1)
_SMALL = {
    "vit": Shape("small", "vit", _layers(1, 64, 128, 2, image_size=32), (2, 3, 32, 32)),
    "whisper": Shape("small", "whisper", _whisper(1, 64, 2, max_source_positions=16), (2, 80, 32), "encoder"),
} | {name: Shape("small", SHAPES[name].family, TINY_TEXT, (2, 16)) for name in ("phi3", "gemma3", "llama")}


def jobs(bench: Bench, *, compiled: bool = True) -> list[Job]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return []
    on_gpu = "torch" in bench.frameworks
    device, full = device_name(bench.device) if on_gpu else "cpu", on_gpu and bench.setup.full_size
    compiled &= on_gpu and not bench.quick
    title, settings = ("Llama 8B", _LLAMA_8B) if full else ("a small model", TINY_TEXT)
    listed = [Job(f"patching {title}", functools.partial(_time_patch, f"patching {title}", settings, device))]
    for name, shape in (SHAPES if full else _SMALL).items():
        title, warming = f"{name}: {shape.title}", functools.partial(_compile, shape, device) if compiled else None
        listed.append(Job(title, functools.partial(race, title, shape, device, compiled=compiled), warming=warming))
    return listed


def warm(names: Sequence[str] = tuple(SHAPES), device: str = "cuda:0") -> None:
    """Fill inductor's cache for some models, each in a process of its own."""
    precompile.run_apart([functools.partial(_compile, SHAPES[name], device) for name in names])


def _compile(shape: Shape, device: str) -> None:
    torch = importlib.import_module("torch")
    plain, x = build(shape, device)
    with torch.no_grad():
        torch.compile(plain, backend=functools.partial(precompile.compile_only, options={}))(x)


def build(shape: Shape, device: str) -> tuple[Any, Any]:
    """Return a model without its output layer, and its input. No norm or bias has its initial value."""
    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(shape.family, **shape.settings)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with model.seeded_on(torch, device), torch.no_grad():
        plain = transformers.AutoModel.from_config(config, dtype=dtype).eval().get_submodule(shape.part)
        for parameter in plain.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        is_text = len(shape.inputs) == 2
        x = torch.randint(1, config.vocab_size, shape.inputs) if is_text else torch.randn(shape.inputs, dtype=dtype)
    return plain, x


def race(title: str, shape: Shape, device: str, *, compiled: bool) -> Section:
    torch, ours = importlib.import_module("torch"), importlib.import_module("gokern.torch")
    torch.compiler.reset()
    gc.collect()
    plain, x = build(shape, device)
    models = {"eager": plain} | ({"torch.compile": torch.compile(plain)} if compiled else {})
    models["patched"] = copy.deepcopy(plain)
    ours.patch(models["patched"], force=device == "cpu")

    def run(each: Any, fixed: bool) -> tuple[float, Any]:
        began = model.now(torch, plain)
        for _ in range(_PASSES):
            states = each(x).last_hidden_state
        return (model.now(torch, plain) - began) / _PASSES, states

    runs: list[model.Run] = [functools.partial(run, each) for each in models.values()]
    with torch.no_grad():
        results = [each(True)[1].float() for each in runs]
        samples = model.in_turns(runs)
    errors = [float(((found - results[0]).norm(dim=-1) / results[0].norm(dim=-1)).max()) for found in results]
    times = [statistics.median(each) * 1e6 for each in samples]
    cells = [["name", "check", "worst token's error", "us", "spread"]]
    for name, error, us, each in zip(models, errors, times, samples, strict=True):
        check = "reference" if name == "eager" else "ok" if error <= _TOLERANCE else "WRONG"
        cells.append([name, check, f"{error:.4f}", figure(us), f"{(max(each) - min(each)) * 1e6 / us:.1%}"])
    ratios = [Ratio(title, times[-1], name, us) for name, us in zip(models, times[:-1], strict=False)]
    lines = [title, *align(cells, left=(0, 1))]
    lines += [f"gokern has {ratio.value:.3f}x the speed of {ratio.peer}" for ratio in ratios]
    data = {"names": list(models), "seconds_by_round": samples, "errors": errors}
    return Section("\n  ".join(lines), data, errors[-1] <= _TOLERANCE, [min(ratios, key=lambda ratio: ratio.value)])


def _time_patch(title: str, settings: dict[str, Any], device: str) -> Section:
    """It comes first among the jobs, so that `patch` has not yet seen the model's classes."""
    torch, ours = importlib.import_module("torch"), importlib.import_module("gokern.torch")
    plain, _ = build(Shape(title, "llama", settings, (1, 1)), device)
    began = model.now(torch, plain)
    summary = ours.patch(plain, force=device == "cpu")
    seconds = model.now(torch, plain) - began
    text = f"{title}\n  {len(summary.replaced)} modules in {seconds:.3f} s"
    return Section(text, {"patch_seconds": seconds}, bool(summary.replaced), [])
