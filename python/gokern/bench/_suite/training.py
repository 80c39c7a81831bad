"""Training steps of Llama's shapes with random weights, each contender alone on the GPU, and a loss curve."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..._runtime._operand import device_name
from .._tables import figure
from . import model
from .harness import Bench, Job, Ratio, Section

_STEPS = 5  # that are timed, after two that are not
_TOLERANCE = 0.05  # for the norm of each parameter's gradient, as a share of eager's
_DRIFT = 0.02  # for each step's loss on the curve, likewise
_PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"


class Shape(NamedTuple):
    title: str
    layers: int
    width: int
    inner: int
    heads: tuple[int, int]
    vocabulary: int
    tokens: tuple[int, int]
    rank: int = 0  # of LoRA's adapters. Without them every weight trains, and the embedding is tied.


LLAMA_1B = Shape("1B step, 4x2048", 16, 2048, 8192, (32, 8), 128256, (4, 2048))
LLAMA_8B = Shape("8B LoRA step, 2x2048", 32, 4096, 14336, (32, 8), 128256, (2, 2048), 16)
_CURVE = Shape("loss curve", 2, 128, 384, (2, 1), 64, (8, 64))
_SMALL = Shape("small step", 1, 64, 128, (2, 1), 64, (2, 16))


class Measured(NamedTuple):
    seconds: list[float]
    peak_bytes: int | None
    norms: Any  # of each parameter's gradient


def jobs(bench: Bench) -> list[Job]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return []
    on_gpu = "torch" in bench.frameworks
    device, full = device_name(bench.device) if on_gpu else "cpu", on_gpu and bench.setup.full_size
    peers = ["Liger"] * bool(importlib.util.find_spec("liger_kernel")) + ["compiled"] if full else []
    shapes = (LLAMA_1B, LLAMA_8B) if full else (_SMALL, _SMALL._replace(title="small LoRA step", rank=8))
    listed = []
    for shape, names in zip(shapes, (["eager", *peers, "patched"], ["eager", "patched"]), strict=True):
        found: dict[str, Measured] = {}
        for name in names:
            warms = full and name != "eager"
            warming = functools.partial(_warm, shape._replace(layers=2), name, device) if warms else None
            title = f"{shape.title}, {name}"
            listed.append(Job(title, functools.partial(_row, title, shape, name, device, found), warming=warming))
    steps = 20 if bench.quick else 200
    return [*listed, Job(f"{_CURVE.title} of {steps} steps", functools.partial(_curve, steps, device))]


def build(shape: Shape, device: str, dtype: Any = None) -> Any:
    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads[0],
        num_key_value_heads=shape.heads[1],
        tie_word_embeddings=not shape.rank,
        use_cache=False,
    )
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    with model.seeded_on(torch, device):
        built = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        if shape.rank:
            adapted = importlib.import_module(f"{__package__}.lora").Adapted
            for block in list(built.requires_grad_(False).modules()):
                for name in filter(block._modules.__contains__, _PROJECTIONS):
                    setattr(block, name, adapted(getattr(block, name), shape.rank))
    return built


@contextlib.contextmanager
def contender(shape: Shape, name: str, device: str) -> Iterator[tuple[Any, Callable[[], Any]]]:
    """Give a model, and a function that runs both passes and returns the loss."""
    torch, built = importlib.import_module("torch"), build(shape, device)
    text = torch.randint(shape.vocabulary, shape.tokens, generator=torch.Generator().manual_seed(0)).to(device)
    llama = vars(importlib.import_module(type(built).__module__))
    theirs, compiled_loss = dict(llama), None
    if name == "patched":
        importlib.import_module("gokern.torch").patch(built, force=device == "cpu")
    elif name == "compiled":
        for layer in built.model.layers:
            layer.compile()
        loss = built.loss_function
        compiled_loss = torch.compile(lambda states: loss(built.lm_head(states), text, shape.vocabulary))

    def step() -> Any:
        built.zero_grad()
        found = compiled_loss(built.model(text).last_hidden_state) if compiled_loss else built(text, labels=text).loss
        found.backward()
        return found.detach()

    try:
        if name == "Liger":  # it also replaces functions and classes of that module
            importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=built)
        yield built, step
    finally:
        llama.update(theirs)


def _warm(shape: Shape, name: str, device: str) -> None:
    """Fill the caches of inductor, Triton and gokern. Two layers have all the kernels of the whole model."""
    with contender(shape, name, device) as (_, step):
        step().item()


def measure(shape: Shape, name: str, device: str) -> Measured:
    torch, on_gpu = importlib.import_module("torch"), device != "cpu"
    if on_gpu:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    with contender(shape, name, device) as (built, step):
        times = []
        for i in range(2 + _STEPS):
            if on_gpu and i == 2:
                torch.cuda.reset_peak_memory_stats()
            began = model.now(torch, built)
            step()
            times.append(model.now(torch, built) - began)
        peak = torch.cuda.max_memory_allocated() - before if on_gpu else None
        trained = [each for each in built.parameters() if each.requires_grad]
        norms = torch.stack([torch.linalg.vector_norm(each.grad, dtype=torch.float32) for each in trained])
        built.zero_grad()
    return Measured(times[2:], peak, norms.cpu())


def _row(title: str, shape: Shape, name: str, device: str, found: dict[str, Measured]) -> Section:
    """`found` has the rows of this shape so far. Eager's is the reference, so it is always run."""
    for each in "eager", name:
        if each not in found:
            found[each] = measure(shape, each, device)
    (seconds, peak, norms), wanted = found[name], found["eager"].norms
    times = {each: statistics.median(measured.seconds) * 1e6 for each, measured in found.items()}
    error = float((norms / wanted - 1).abs().max())
    check = "reference" if name == "eager" else "ok" if error <= _TOLERANCE else "WRONG"
    memory = "" if peak is None else f", peak {peak / 2**30:.2f} GiB"
    spread = (max(seconds) - min(seconds)) * 1e6 / times[name]
    lines = [title, f"{figure(times[name] / 1e3)} ms (spread {spread:.1%}){memory}"]
    lines += [f"{check}: the gradient's norm is {norms.norm():.5g}, and the worst parameter's is off by {error:.2%}"]
    ratios = [Ratio(title, times[name], peer, us) for peer, us in times.items() if name == "patched" != peer]
    lines += [f"gokern has {ratio.value:.3f}x the speed of {ratio.peer}" for ratio in ratios]
    data = {"seconds_by_round": seconds, "peak_bytes": peak, "gradient_norm": float(norms.norm()), "error": error}
    return Section("\n  ".join(lines), data, check != "WRONG", sorted(ratios, key=lambda ratio: ratio.value)[:1])


def _curve(steps: int, device: str) -> Section:
    """Each token is the one before plus 1 or 2. Unlike Adam, SGD shows a gradient that is wrong only by a factor."""
    torch, (batch, length) = importlib.import_module("torch"), _CURVE.tokens
    seeded = torch.Generator().manual_seed(0)
    moves = torch.randint(1, 3, (steps, batch, length), generator=seeded)
    moves[..., 0] = torch.randint(_CURVE.vocabulary, (steps, batch), generator=seeded)
    texts, curves = (moves.cumsum(-1) % _CURVE.vocabulary).to(device), []
    for patched in False, True:
        built, losses = build(_CURVE, device, torch.float32), []
        if patched:
            importlib.import_module("gokern.torch").patch(built, force=device == "cpu")
        optimiser = torch.optim.SGD(built.parameters(), lr=0.02, momentum=0.8)
        for text in texts:
            with torch.autocast("cuda", torch.bfloat16) if device != "cpu" else contextlib.nullcontext():
                loss = built(text, labels=text).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
        curves.append(torch.stack(losses).cpu())
    wanted, found = curves
    drift = float((found / wanted - 1).abs().max())
    correct = drift <= _DRIFT and bool(found[-1] < 0.9 * found[0])
    lines = [f"{_CURVE.title} of {steps} steps"]
    lines += [
        f"{name} goes from {each[0]:.4f} to {each[-1]:.4f}" for name, each in (("eager", wanted), ("patched", found))
    ]
    lines += [f"{'ok' if correct else 'WRONG'}: the worst step is off by {drift:.3%}"]
    return Section("\n  ".join(lines), {"eager": wanted.tolist(), "patched": found.tolist()}, correct, [])
