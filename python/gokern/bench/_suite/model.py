"""A language model of Llama 3.2 1B's shape with random weights, patched and not."""

import contextlib
import copy
import functools
import gc
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gokern as gk

from ..._runtime._operand import device_name
from .._tables import align, figure
from .harness import Bench, Job, Ratio, Section

_ROUNDS = 5
_TOLERANCE = 0.25  # for every logit, in standard deviations of them all. A wrong model is off by about six.

#: Runs once, and returns the seconds that it is judged by and its last logits. Given True, it is fed a fixed text.
Run = Callable[[bool], tuple[float, Any]]


class Sizes(NamedTuple):
    layers: int = 16
    width: int = 2048
    vocabulary: int = 128256
    prompt: int = 512
    tokens: int = 36
    prefill: int = 4096


_SMALL = Sizes(2, 256, 1024, 32, 8, 128)


def jobs(bench: Bench) -> list[Job]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return []
    on_gpu = "torch" in bench.frameworks
    sizes = Sizes() if on_gpu and bench.setup.full_size else _SMALL
    cases: list[tuple[str, Callable[[Any, Any, Sizes], Run], str | None]] = [
        (f"prefill of {sizes.prefill} tokens", _prefill, None),
    ]
    for quantize in (None, "int4") if on_gpu else ():
        cases.append(("a step in a CUDA graph", _captured, quantize))
    device, dtype = (device_name(bench.device), "bfloat16") if on_gpu else ("cpu", "float32")
    listed = []
    for what, mode, quantize in cases:
        title = f"llama {quantize or dtype}, {what}"
        listed.append(Job(title, functools.partial(_race, title, mode, sizes, quantize, device, dtype)))
    return listed


def _race(
    title: str, mode: Callable[[Any, Any, Sizes], Run], sizes: Sizes, quantize: str | None, device: str, dtype: str
) -> Section:
    torch = importlib.import_module("torch")
    # A compiled model is in a reference cycle. Its CUDA graphs must not be destroyed in the midst of a later capture.
    torch.compiler.reset()
    gc.collect()
    models = _models(torch, sizes, quantize, device, dtype)
    with torch.no_grad():
        runs = [mode(torch, model, sizes) for model in models]
        wanted, found = (run(True)[1].float() for run in runs)
        error = float((found - wanted).abs().max() / wanted.std())
        samples = in_turns(runs)
    times = [statistics.median(each) * 1e6 for each in samples]
    spreads = [(max(each) - min(each)) / statistics.median(each) for each in samples]
    correct, ratio = error <= _TOLERANCE, Ratio(title, times[1], "unpatched", times[0])
    rows = zip(("unpatched", "patched"), ("reference", "ok" if correct else "WRONG"), times, spreads, strict=True)
    cells = [[name, check, figure(us), f"{spread:.1%}"] for name, check, us, spread in rows]
    lines = [title, *align([["name", "check", "us", "spread"], *cells], left=(0, 1))]
    lines += [f"the worst logit is off by {error:.3f} of their standard deviation"]
    lines += [f"gokern has {ratio.value:.3f}x the speed of unpatched"]
    return Section("\n  ".join(lines), {"seconds_by_round": samples, "error": error}, correct, [ratio])


def in_turns(runs: list[Run]) -> list[list[float]]:
    for run in runs:
        run(False)
    rounds = [[run(False)[0] for run in runs] for _ in range(_ROUNDS)]
    return [list(each) for each in zip(*rounds, strict=True)]


@contextlib.contextmanager
def seeded_on(torch: Any, device: str) -> Iterator[None]:
    """Make new tensors on a device, the same ones each time, and leave torch's generators as they were."""
    gpus = [torch.device(device).index] * (device != "cpu")
    with torch.random.fork_rng(gpus), torch.device(device):
        (torch.cuda.default_generators[gpus[0]] if gpus else torch.default_generator).manual_seed(0)
        yield


def _models(torch: Any, sizes: Sizes, quantize: str | None, device: str, dtype: str) -> tuple[Any, Any]:
    """Return a model and its patched twin. Where that is quantised, the first has the same rounded weights."""
    transformers, ours = importlib.import_module("transformers"), importlib.import_module("gokern.torch")
    config = transformers.LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=4 * sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.width // 64,
        num_key_value_heads=sizes.width // 256,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with seeded_on(torch, device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    patched = copy.deepcopy(plain)
    ours.patch(patched, quantize=quantize, force=device == "cpu")
    for name, layer in patched.named_modules():
        if isinstance(layer, ours.QuantizedLinear):
            plain.get_submodule(name).weight = torch.nn.Parameter(gk.dequantize(layer.weight))
    return plain, patched


def _text(torch: Any, model: Any, length: int) -> Any:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (1, length), generator=seeded).to(model.device)


def now(torch: Any, model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _static_cache(model: Any, sizes: Sizes) -> Any:
    return importlib.import_module("transformers").StaticCache(model.config, max_cache_len=sizes.prompt + sizes.tokens)


def _captured(torch: Any, model: Any, sizes: Sizes) -> Run:
    """The text is always a fixed one: the prompt, and then one token again and again."""
    text, cache, graph = _text(torch, model, sizes.prompt + 1), _static_cache(model, sizes), torch.cuda.CUDAGraph()
    forward = functools.partial(model, past_key_values=cache, logits_to_keep=1)
    for capture in contextlib.nullcontext(), torch.cuda.graph(graph):  # the first allocates the cache and warms up
        with capture:
            logits = forward(text[:, -1:]).logits

    def run(fixed: bool) -> tuple[float, Any]:
        cache.reset()
        forward(text[:, :-1])
        began = now(torch, model)
        for _ in range(sizes.tokens):
            graph.replay()
        return (now(torch, model) - began) / sizes.tokens, logits.clone()

    return run


def _prefill(torch: Any, model: Any, sizes: Sizes) -> Run:
    text = _text(torch, model, sizes.prefill)

    def run(fixed: bool) -> tuple[float, Any]:
        began = now(torch, model)
        logits = model(text, logits_to_keep=1).logits
        return now(torch, model) - began, logits

    return run
