"""Stores one of each thing that users can store. From tests/: python -m support.samples saved/RELEASE

Run it with the release's own package whenever a release stores something new. Never change what it has written.
"""

import pathlib
import sys

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import gokern as gk
from gokern.bench._ops.quantized import uneven, weight
from gokern.torch import LayerNorm, Linear, QuantizedLinear, RMSNorm, patch
from support import models
from support.backends import TORCH_CPU
from support.derivatives import EACH, ROW, ROWS, Call, fused_linear, leaf, plain, results_of
from support.tracing import both_passes

HEADS = [(1, 2, 3, 8)] * 3

# Each word that an operator takes, and each optional argument.
SETTINGS = (
    Call("numbers", lambda gk, x: gk.saxpy(1.5, gk.mul(2, gk.add(x, 0.5, device="cpu", variant="default")), 3), (ROW,)),
    Call("types", lambda gk, x: gk.astype(gk.astype(gk.astype(x, "float16"), "bfloat16"), "int32"), (ROW,)),
    *(plain("rgb_to_gray", (2, 3), weights=weights) for weights in ("bt601", (0.5, -1.0, 2.0))),
    plain("gelu", ROW, approximate="tanh"),
    plain("matmul", (3, 8), ROW, precision="tf32"),
    *(fused_linear(name, (3, 8), (2, 8), (2,), (3, 2)) for name in ("relu", "gelu_tanh", "silu")),
    plain("attention", *HEADS, causal="top_left", window=2, scale=0.5),
    Call("mask", lambda gk, x, n: gk.attention(x, x, x, mask=x[..., :3], kv_lengths=n.gt(0) + 1), (HEADS[0], (1,))),
    *(plain("conv1d", (2, 7), (2, 1, 2), padding=name, dilation=3, groups=2) for name in ("same", "valid")),
    plain("conv2d", (1, 5, 6), (2, 1, 3, 2), stride=(2, 3), padding=(1, 0), dilation=(1, 2)),
    plain("sum", ROWS),
    plain("cumsum", (3, 2), dim=0, exclusive=True),
    plain("sort", ROW, descending=True, return_indices=False),
    *(plain("rfft", ROW, n=6, norm=norm) for norm in ("ortho", "forward", "backward")),
    plain("fft2", (2, 3), s=(4, 2), dim=(1, 0)),
)
FUSED_BACKWARD = "softmax", "log_softmax", "add_layer_norm", "add_rms_norm", "bias_gelu", "silu_mul", "conv1d"


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *tensors):
        return self.function(*self.layers, *tensors)


def all_of(calls, wrap=lambda call: call):
    """Return a function that makes the calls, and its arguments."""
    pool = leaf((128,), dtype=torch.float32).detach()
    wanted = [(shape, call.constants.get(i)) for call in calls for i, shape in enumerate(call.shapes)]

    def function(pool):
        tensors = iter(
            pool[i % 29 :][: torch.Size(shape).numel()].view(shape) if constant is None else torch.tensor(constant)
            for i, (shape, constant) in enumerate(wanted)
        )
        return tuple(x for call in calls for x in results_of(wrap(call)(*[next(tensors) for _ in call.shapes])))

    return function, (pool,)


def backward_operators():
    calls = [call for call in EACH if call.name.partition("-")[0] in FUSED_BACKWARD]
    function, (pool,) = all_of(calls, both_passes)
    return make_fx(function)(pool.clone().requires_grad_()), (pool,)


def quantized_layers():
    """Every kind of code, zero point and scale. The first spans two slabs, and ragged steps and groups."""
    weights = (
        weight((67, 75), "bfloat16", 4, 32, scales=uneven, shuffled=True),
        weight((3, 75), "float16", 4, None, zeros=False, signed=True, scales=uneven),
        weight((67, 75), "float32", 8, 64, scales=uneven),
        weight((3, 75), "float16", 8, None, signed=True, scales=uneven).but(zeros=[[-500], [3], [300]]),
        weight((3, 75), "float64", 4, None, zeros=False, scales=uneven),
    )
    return [QuantizedLinear.from_weight(each.but(dtype="float32").on(TORCH_CPU)) for each in weights]


def through_each(*args):
    """One input is the identity, so that its products are the weights, exactly."""
    *layers, x = args
    return tuple(layer(torch.eye(75)) for layer in layers) + quantized_functions(layers[1].weight, x)


def quantized_functions(q, x):
    codes, again = x.mul(20).to(torch.int8), gk.quantize(x, bits=8, group_size=32, symmetric=True)
    return (
        gk.dequantize(again),
        gk.quantized_linear(x, gk.quantize(x)),
        gk.quantized_linear(codes, q, x_scales=x[:, :1]),
    )


def small(family, quantize=None):
    sizes = {"intermediate_size": 64, "head_dim": 4} if family == "llama" else {"n_positions": 8}
    model = models.make(family, vocab_size=16, hidden_size=8, num_hidden_layers=1, **sizes)
    patch(model, quantize=quantize, force=True)
    return model


_MIXTURE = {"intermediate_size": 8, "num_key_value_heads": 1, "num_experts_per_tok": 2}
#: The first release left experts dense, and Falcon's subclass of `nn.Linear`. It quantised Jamba's router.
OTHERS = {
    "gpt_oss": _MIXTURE | {"num_local_experts": 3, "head_dim": 4},
    "jamba": _MIXTURE | {"num_experts": 3, "attn_layer_offset": 0, "expert_layer_offset": 0},
    "falcon": {},
}


def other(family, seed):
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(seed)
    config = models.transformers.AutoConfig.for_model(family, **sizes | OTHERS[family])
    model = models.shaken(models.transformers.AutoModelForCausalLM.from_config(config)).eval()
    patch(model, quantize="int4", force=True)
    return model


def store_others(folder):
    ids, made = torch.arange(8)[None], {family: other(family, 0) for family in OTHERS}
    stored = {family: (each.state_dict(), ids, each(ids).logits.detach()) for family, each in made.items()}
    torch.save(stored, folder / "other_state_dicts.pt")


def samples():
    """Yield each file's name, a module, and its arguments."""
    torch.manual_seed(0)
    x, ids = torch.randn(2, 3, 8), torch.randint(16, (1, 8))
    yield "modules.pt", nn.Sequential(LayerNorm((3, 8)), Linear(8, 8), RMSNorm(8)), (x,)
    layers = nn.Sequential(nn.Conv1d(3, 3, 2), nn.Conv2d(2, 2, 2), nn.RMSNorm(6), nn.GELU("tanh"))
    patch(layers, force=True)
    yield "patched_convolutions.pt", layers, (x,)
    yield "patched_gpt2.pt", small("gpt2"), (ids,)
    yield "patched_llama_int4.pt", small("llama", "int4"), (ids,)
    mlps = [small("llama", quantize).model.layers[0].mlp for quantize in (None, "int4")]
    yield "patched_blocks.pt2", nn.Sequential(*mlps), (x,)
    yield "quantized_formats.pt2", Function(through_each, *quantized_layers()), (torch.randn(2, 75),)
    for name, (function, args) in {"operators": all_of(EACH + SETTINGS), "backward": backward_operators()}.items():
        yield f"{name}.pt2", Function(function), args


def store(folder):
    results = {}
    for name, module, args in list(samples()):
        with torch.no_grad():
            found = module(*args)
            results[name] = args, getattr(found, "logits", found)
            if name.endswith(".pt"):
                torch.save(module, folder / name)
                continue
            program = torch.export.export(module, args)
        for node in program.graph.nodes:  # the rest is long, and has this machine's paths
            node.meta = {"val": node.meta["val"]} if "val" in node.meta else {}
        torch.export.save(program, folder / name)
    torch.save(results, folder / "results.pt")
    torch.save(small("llama", "int4").state_dict(), folder / "patched_llama_int4_state_dict.pt")
    store_others(folder)
    functions = {name: vars(gk)[name] for name in gk._runtime._library.ask("operations")}
    torch.save([functions, gk.elementwise("a * x"), gk.variant("default", elements_per_block=8)], folder / "names.pt")


if __name__ == "__main__":
    store(pathlib.Path(sys.argv[1]))
