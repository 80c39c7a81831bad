"""The decoder, through a patched model's `generate` and through `Decoder.generate`, on models with random weights."""

import copy
import functools
import gc
import importlib
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import gokern as gk

from ..._runtime._operand import device_name
from .. import _machine
from .._tables import align, figure
from .harness import Bench, Job, Ratio, Section
from .model import now, seeded_on

_ROUNDS = 3
_PEER_TOKENS = 2, 6  # the unpatched model is slow
_CHECKED = 4  # steps whose logits are compared
_LOGIT_TOLERANCE = 0.1  # for a step's error, as a share of its logits' norm. A wrong model is off by about 1.
_TOKEN_TOLERANCE = 0.5  # for how far a token is below those allowed, in standard deviations. A random one is 2 to 4.
_SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 0.9}  # as Llama 3 is published


def _shape(family: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 32768}
    return {"model_type": family} | dict(zip(names.split(), sizes, strict=True)) | tokens | others


def _experts(count: int, chosen: int, inner: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner, "norm_topk_prob": True}


_SHAPES = {
    "Llama 3.2 1B": _shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tie_word_embeddings=True),
    "Llama 3.1 8B": _shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "Qwen3 4B": _shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, tie_word_embeddings=True),
    "Gemma 3 4B": _shape("gemma3_text", 34, 2560, 10240, 8, 4, 256, 262208, sliding_window=1024),
    "Qwen3 30B-A3B": _shape("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, **_experts(128, 8, 768)),
    "a small Llama": _shape("llama", 2, 128, 256, 2, 1, 64, 512),
    "a small mixture": _shape("qwen3_moe", 2, 128, 256, 2, 1, 64, 512, **_experts(8, 2, 64)),
}


class Sizes(NamedTuple):
    prompt: int = 512
    short: int = 8
    long: int = 128
    prompts: int = 1024  # at once, each of `long` tokens


class Row(NamedTuple):
    shape: str
    quantize: str | None = None
    batch: int = 1  # a larger one is sampled


_ROWS = [Row("Llama 3.2 1B"), Row("Llama 3.2 1B", "int4"), Row("Llama 3.2 1B", batch=32)]
_ROWS += [Row("Llama 3.1 8B"), Row("Llama 3.1 8B", "int4"), Row("Llama 3.1 8B", "fp8")]
_ROWS += [Row("Qwen3 4B"), Row("Gemma 3 4B"), Row("Qwen3 30B-A3B")]
_SERVED = [Row("Llama 3.1 8B"), Row("Llama 3.1 8B", "fp8")]  # to many prompts at once


def jobs(bench: Bench) -> list[Job]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return []
    on_gpu = "torch" in bench.frameworks
    device, dtype = (device_name(bench.device), "bfloat16") if on_gpu else ("cpu", "float32")
    sizes, rows, served = Sizes(), _ROWS, _SERVED
    if not (on_gpu and bench.setup.full_size):
        sizes, served = Sizes(16, 2, 24, 6), [Row("a small Llama", "fp8")]
        rows = [Row("a small Llama", "int4"), Row("a small Llama", batch=3), Row("a small mixture")]

    def job(measure: Callable[..., Section], row: Row, what: str) -> Job:
        title = f"{row.shape} {row.quantize or dtype}, {what}"

        def run() -> Section:
            torch = importlib.import_module("torch")
            gc.collect()
            torch.cuda.empty_cache()  # or the new weights would pin parts of an earlier model's blocks
            with torch.no_grad():
                twins = _twins(torch, row, device, dtype)
                torch.cuda.empty_cache()  # a decoder sizes its cache by the memory that the driver has left
                return measure(title, torch, *twins, row, sizes)

        return Job(title, run)

    listed = [job(_latency, row, f"batch {row.batch}, sampled" if row.batch > 1 else "one sequence") for row in rows]
    return listed + [job(_throughput, row, f"{sizes.prompts} prompts") for row in served]


def _twins(torch: Any, row: Row, device: str, dtype: str) -> tuple[Any, Any]:
    """Return a model and its patched twin, which shares its weights. If that is quantised, the first's are rounded."""
    transformers, ours = importlib.import_module("transformers"), importlib.import_module("gokern.torch")
    config = transformers.AutoConfig.for_model(**_SHAPES[row.shape])
    with seeded_on(torch, device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    if row.quantize == "fp8":
        _steady(torch, plain)
    patched = copy.deepcopy(plain, {id(weight): weight for weight in plain.parameters()})
    if (loop := ours.patch(patched, quantize=row.quantize, force=device == "cpu").generate) != "the decoder":
        raise RuntimeError(f"generate runs {loop}")
    for name, layer in patched.named_modules():
        if isinstance(layer, ours.QuantizedLinear):
            plain.get_submodule(name).weight = torch.nn.Parameter(gk.dequantize(layer.weight))
    return plain, patched


def _steady(torch: Any, model: Any) -> None:
    """Make the embedding as large as all that the layers add to it.

    Otherwise random layers magnify each other's errors, and FP8 activations put the logits as far off as a fault does.
    """
    sums, embedding = [], model.get_input_embeddings().weight
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: sums.append(inputs[0])):
        model.model(_text(torch, model, 1, 16).to(model.device), use_cache=False)
    embedding *= sums[0].float().std() / embedding.float().std()


def _described(patched: Any, positions: int) -> Any:
    return importlib.import_module("gokern.torch._generation.serving").Server().describe(patched, True, positions)[0]


def _weight_bytes(model: Any) -> int:
    """Return the bytes of the weights that a token is multiplied by."""
    total: int = model.head.weight.nbytes
    for block in model.blocks:
        mlp = sum(layer.weight.nbytes for layer in (*block.gate_up, block.down))
        if mixture := block.mixture:
            mlp = mlp // block.down.weight.shape[0] * mixture.top_k + mixture.router.weight.nbytes
        total += mlp + sum(layer.weight.nbytes for layer in (*block.qkv, block.output))
    return total


def _text(torch: Any, model: Any, batch: int, length: int) -> Any:
    return torch.randint(1, model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0))


def _timed(torch: Any, model: Any, work: Callable[[], Any]) -> tuple[float, Any]:
    began, result = now(torch, model), work()
    return now(torch, model) - began, result


def _logits(plain: Any, text: Any, count: int) -> Any:
    """Return the logits from which a text's last tokens were to be chosen."""
    return plain(text[:, :-1], logits_to_keep=count, use_cache=False).logits.float()


def _token_error(plain: Any, text: Any, count: int, top_k: int) -> float:
    """Return how far the worst of the first and last sequences' new tokens is below the unpatched model's best few."""
    text = text[[0, -1]]
    logits = _logits(plain, text, count)
    below = logits.topk(top_k).values[..., -1:] - logits.gather(2, text[:, -count:, None])
    return float(below.max().clamp(min=0) / logits.std())


def _latency(title: str, torch: Any, plain: Any, patched: Any, row: Row, sizes: Sizes) -> Section:
    prompt = _text(torch, plain, row.batch, sizes.prompt).to(plain.device)
    options = {"attention_mask": torch.ones_like(prompt)} | (_SAMPLED if row.batch > 1 else {"do_sample": False})

    def call(model: Any, tokens: int, **more: Any) -> tuple[float, Any]:
        return _timed(torch, model, functools.partial(model.generate, prompt, max_new_tokens=tokens, **options, **more))

    first, text = call(patched, sizes.long)
    longs = [call(patched, sizes.long)[0] for _ in range(_ROUNDS)]
    shorts = [call(patched, sizes.short)[0] for _ in range(1 + _ROUNDS)][1:]
    whole = statistics.median(longs)
    token = (whole - statistics.median(shorts)) / (sizes.long - sizes.short)
    few, more = _PEER_TOKENS
    _, peer_short, peer_long = (call(plain, count)[0] for count in (more, few, more))
    peer = (peer_long - peer_short) / (more - few)

    output = call(patched, _CHECKED, return_dict_in_generate=True, output_logits=True)[1]
    found, wanted = torch.stack(output.logits, 1)[[0, -1]], _logits(plain, output.sequences[[0, -1]], _CHECKED)
    logit_error = float(((found - wanted).norm(dim=2) / wanted.norm(dim=2)).max())
    token_error = _token_error(plain, text, sizes.long, int(options.get("top_k", 1)))
    complete = text.size(1) == sizes.prompt + sizes.long
    correct = complete and logit_error <= _LOGIT_TOLERANCE and token_error <= _TOKEN_TOLERANCE

    seconds = {"a token": token, "a token, unpatched": peer, f"the call of {sizes.long} tokens": whole}
    seconds["the first call's extra, with any compiling"] = first - whole
    weight_bytes = _weight_bytes(_described(patched, 1))
    notes = [f"{'ok' if correct else 'WRONG'}: logits are off by {logit_error:.3f}, and tokens by {token_error:.3f}"]
    if prompt.is_cuda and (ceilings := _machine.ceilings(prompt.device.index)):
        least = seconds[f"reading {weight_bytes / 1e9:.2f} GB of weights"] = weight_bytes / (ceilings.gb_per_s * 1e9)
        notes.append(f"the weights take {least / token:.1%} of the measured bandwidth")
    table = align([["", "ms"], *([name, figure(value * 1e3)] for name, value in seconds.items())], left=(0,))
    data = {"times": seconds, "long_calls": longs, "short_calls": shorts, "weight_bytes": weight_bytes}
    data |= {"logit_error": logit_error, "token_error": token_error}
    ratio = Ratio(title, token * 1e6, "unpatched", peer * 1e6)
    return Section("\n  ".join([title, *table, *notes]), data, correct, [ratio] if min(token, peer) > 0 else [])


def _throughput(title: str, torch: Any, plain: Any, patched: Any, row: Row, sizes: Sizes) -> Section:
    decoder = gk.Decoder(_model=_described(patched, 2 * sizes.long))
    prompts = _text(torch, plain, sizes.prompts, sizes.long)
    work = functools.partial(decoder.generate, prompts.tolist(), sizes.long)
    first, _ = _timed(torch, plain, work)
    torch.cuda.empty_cache()  # or the memory of the first call's cache would not count as free
    seconds, new = _timed(torch, plain, work)
    error = _token_error(plain, torch.cat((prompts, torch.tensor(new)), 1).to(plain.device), sizes.long, 1)
    correct, rate = error <= _TOKEN_TOLERANCE, sum(map(len, new)) / seconds
    lines = [title, f"{rate:,.0f} new tokens a second, at {sizes.long} in and {sizes.long} out"]
    lines += [f"the call takes {seconds:.2f} s, and the first took {first:.2f} s"]
    lines += [f"{'ok' if correct else 'WRONG'}: tokens are off by {error:.3f}"]
    data = {"tokens_per_second": rate, "calls": [first, seconds], "token_error": error}
    return Section("\n  ".join(lines), data, correct, [])
