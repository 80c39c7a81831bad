"""Tiny checkpoints in each published format, and the unquantised models that they stand for.

A writer takes a float matrix, and returns its tensors by their endings and the values that they hold.
"""

import copy
import functools
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import gokern as gk
from gokern.torch._quantized_linear import QuantizedModule
from support.models import shaken, transformers

library = pytest.importorskip("compressed_tensors")

TEXT = [5, 17, 3, 40, 22, 9, 31]
_SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
_SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}
_IMAGES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
PROJECTIONS = r".*layers.*(_proj|\.w\d)"


@functools.cache
def _made(family, **settings):
    settings = _SIZES | _FAMILIES.get(family, {}) | settings
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": _IMAGES | {"image_size": 2, "patch_size": 2}}
        settings |= {"mm_tokens_per_image": 1}
    torch.manual_seed(0)
    return shaken(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings)))


def make(family="llama", **settings):
    return copy.deepcopy(_made(family, **settings)).eval()


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([TEXT], device=model.device)).logits[0].float().cpu()


def quantized(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedModule)}


def values(model):
    """Return a model's parameters, and its quantised weights under the names that they had."""
    found = {name: tensor.detach().cpu() for name, tensor in model.named_parameters(remove_duplicate=False)}
    for name, module in quantized(model).items():
        weight = gk.dequantize(module.weight).cpu()
        if weight.ndim == 2:
            found[f"{name}.weight"] = weight
        else:
            found[f"{name}_proj"] = weight.mT if model.config.model_type == "gpt_oss" else weight
    return found


def assert_same_values(model, other):
    torch.testing.assert_close(values(model), values(other), rtol=0, atol=0)


def _words(codes, bits, order=None):
    fields = codes.long().unflatten(-1, (-1, 32 // bits)) % 2**bits
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def _rounded(weight, bits, size, symmetric, shuffled=False):
    """One zero point is 0, and some scales are negative, as AutoRound's are."""
    n, k = weight.shape
    groups = torch.arange(k) // (k if size == -1 else size)
    groups, count = groups[torch.randperm(k)] if shuffled else groups, int(groups.max()) + 1
    scales = ((torch.rand(n, count) + 1) * 0.3 / 2**bits).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, (n, count)) * (not symmetric)
    zeros[1, 0], scales[2] = zeros[1, 0] * symmetric, -scales[2]
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits=4, group_size=64, sym=False, desc_act=False, format="gptq"):
    def write(weight):
        codes, scales, zeros, groups, held = _rounded(weight, bits, group_size, sym, desc_act)
        ones = _words(torch.full_like(zeros.T, format == "gptq"), bits)  # which GPTQModel takes from whole words
        tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits) - ones}
        return tensors | {"scales": scales.T, "g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, held

    options = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return write, transformers.GPTQConfig(**options, format=format).to_dict()


def awq(zero_point=True):
    def write(weight):
        codes, scales, zeros, _, held = _rounded(weight, 4, 64, not zero_point)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}, held

    return write, transformers.AwqConfig(group_size=64, zero_point=zero_point).to_dict() | {"version": "GEMM"}


def fp8_blocks():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def write(weight):
        scales = (torch.rand(-(-len(weight) // 128), weight.size(1) // 128) + 1) / 400
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight)]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        held = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, held

    return write, transformers.FineGrainedFP8Config().to_dict() | {"fmt": "e4m3"}


def fp8_static():
    def write(weight):
        scale = weight.abs().max() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.25)}, codes.float() * scale

    return write, {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}


def compressed(format, inputs=None, ignore=("lm_head", "re:.*gate$"), **weights):
    """The library initialises, compresses and decompresses each layer, and writes the configuration."""
    kinds = library.quantization
    scheme = kinds.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs, format=format)

    def write(weight):
        layer = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
        layer.weight.copy_(weight)
        kinds.initialize_module_for_quantization(layer, scheme)
        for name, tensor in layer.named_parameters():
            if name.endswith("scale") and format.startswith("mxfp4"):
                tensor.copy_(2.0 ** torch.randint(-5, -2, tensor.shape))
            elif name.endswith("scale"):
                tensor.copy_((torch.rand(tensor.shape) + 1) * 0.3 / 2**scheme.weights.num_bits)
            elif name == "weight_zero_point" and not scheme.weights.symmetric:
                tensor.copy_(torch.randint(-2, 3, tensor.shape))
        library.compressors.compress_module(layer)
        tensors = layer.state_dict()
        library.compressors.decompress_module(layer)
        return tensors, layer.weight.float()

    options = {"format": format, "ignore": list(ignore), "quantization_status": "compressed"}
    config = kinds.QuantizationConfig(config_groups={"group_0": scheme}, **options).model_dump(mode="json")
    return write, config | {"version": library.__version__, "sparsity_config": {}, "transform_config": {}}


def _dynamic(type, **strategy):
    return {"type": type, "dynamic": True} | (strategy or {"strategy": "token"})


_MXFP4 = {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": torch.uint8}
FORMATS = {
    "gptq": gptq,
    "gptq symmetric": lambda: gptq(sym=True, group_size=-1, desc_act=True),
    "gptq v2 act-order": lambda: gptq(8, 32, desc_act=True, format="gptq_v2"),
    "awq": awq,
    "fp8 blocks": fp8_blocks,
    "fp8 static": fp8_static,
    "packed int4": lambda: compressed("pack-quantized", num_bits=4, group_size=128, actorder="weight"),
    "packed int4 zeros": lambda: compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "packed int8": lambda: compressed("pack-quantized", strategy="channel"),
    "int8": lambda: compressed("int-quantized", _dynamic("int"), strategy="channel"),
    "int8 zeros": lambda: compressed("naive-quantized", strategy="tensor", symmetric=False),
    "fp8 by tensor": lambda: compressed("float-quantized", {"type": "float"}, type="float"),
    "fp8 by channel": lambda: compressed("float-quantized", _dynamic("float"), type="float", strategy="channel"),
    "fp8 by block": lambda: compressed(
        "float-quantized", _dynamic("float", group_size=128), type="float", strategy="block", block_structure=[128, 128]
    ),
    "packed mxfp4": lambda: compressed("mxfp4-pack-quantized", _MXFP4 | {"dynamic": True}, **_MXFP4),
}


def edit(folder, tensors=None, **settings):
    """Change config.json's settings, and the one file of tensors by a function."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    if tensors:
        tensors(found := {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()})
        save_file({name: each.contiguous() for name, each in found.items()}, folder / "model.safetensors")


def shard(folder, pattern="model-0000{}-of-00002.safetensors"):
    """Deal the tensors into two files, so that a layer's lie in both."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: pattern.format(place % 2 + 1) for place, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def publish(folder, format, family="llama", layers=PROJECTIONS, **settings):
    """Write a checkpoint in which the `layers` are quantised, and return transformers' model of the same values."""
    (write, config), model, stored = (
        FORMATS[format]() if isinstance(format, str) else format,
        make(family, **settings),
        {},
    )
    model.save_pretrained(folder)
    dense = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for name, tensor in dense.items():
        if tensor.ndim == 2 and re.fullmatch(layers, layer := name.removesuffix(".weight")) and "vision" not in name:
            tensors, dense[name] = write(tensor)
            stored |= {
                f"{layer}.{ending}": each
                for ending, each in tensors.items()
                if f"{layer}.bias" not in stored or ending != "bias"
            }
        else:
            stored[name] = tensor
    save_file({name: each.contiguous() for name, each in stored.items()}, folder / "model.safetensors")
    edit(folder, quantization_config=config)
    return type(model).from_pretrained(None, config=model.config, state_dict=dense)


def publish_gpt_oss(folder):
    """The reference is what transformers' own dequantiser makes of the folder."""

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, k, n = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, n, k // 32), dtype=torch.uint8)

    make("gpt_oss").save_pretrained(folder)
    edit(folder, pack, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return dequantized_gpt_oss(folder)


def dequantized_gpt_oss(folder):
    options = transformers.Mxfp4Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=options).float()
