"""Reads the quantization_config of a checkpoint's config.json."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ._settings import Settings

Block = tuple[int | None, int | None]  # the rows and columns that share a scale; None is the whole axis

KEYS = "quantization_config", "compression_config"  # the second is early compressed-tensors'

# These say how a model was calibrated, or which kernels another library should run. Of the lists of layers that were
# left out nothing is needed, since such a layer has a float weight and no scales.
_HARMLESS = frozenset(
    """damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse meta batch_size dataset
    tokenizer pad_token_id model_seqlen model_name_or_path model_file_base_name block_name_to_quantize
    cache_block_outputs module_name_preceding_first_block use_cuda_fp16 use_exllama disable_exllama exllama_config
    max_input_length do_fuse fuse_max_seq_len modules_to_fuse pack_impl transformers_version
    modules_in_block_to_quantize modules_to_not_convert modules_to_convert ignored_layers lm_head dequantize
    gptaq foem hessian fallback""".split()  # noqa: SIM905
)
# AutoRound adds these to every format that it writes.
_HARMLESS |= set(
    """provider autoround_version amp iters lr minmax_lr nsamples seqlen gradient_accumulate_steps low_gpu_mem_usage
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input quant_block_list to_quant_block_names scale_dtype
    act_bits act_data_type act_dynamic act_group_size act_sym static_attention_dtype static_attention_granularity
    static_kv_dtype static_kv_granularity attention_input_activations""".split()  # noqa: SIM905
)
_HARMLESS_IN_COMPRESSED = "version", "quantization_status", "global_compression_ratio", "kv_cache_scheme"
_OBSERVER = "observer", "observer_kwargs", "scale_dtype", "zp_dtype"
_LAYOUTS = {  # by compressed-tensors' format, and the type and bits of the weights
    **{("pack-quantized", "int", bits): "packed" for bits in (4, 8)},
    **{(format, "int", bits): "int" for format in ("int-quantized", "naive-quantized") for bits in (4, 8)},
    **{(format, "float", 8): "fp8" for format in ("float-quantized", "naive-quantized")},
    ("mxfp4-pack-quantized", "float", 4): "mxfp4",
}
_FORMATS = list(dict.fromkeys(format for format, _, _ in _LAYOUTS))


class Activations(NamedTuple):
    """How a checkpoint would have a layer's input quantised. `block` is as for `quantize_fp8`."""

    type: str  # "fp8" or "int8"
    block: Block
    scale: float | None = None  # if it is static


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How a layer is stored."""

    layout: str  # "gptq", "gptq_v2", "awq", "packed", "int", "fp8" or "mxfp4"
    bits: int
    block: Block
    symmetric: bool = True
    reordered: bool = False  # whether a g_idx must say which columns are in each group
    activations: Activations | None = None
    static: bool = False  # whether the activations' scale is stored


Schemes = Callable[[str], Scheme | None]  # by a layer's name; None for one that is not quantised


class Quantization(NamedTuple):
    method: str
    scheme: Schemes


def read(config: Mapping[str, Any], where: str = "config.json") -> Quantization | None:
    outer = Settings(config, where)
    for holder in outer, outer.section("text_config"):
        for key in filter(holder.has, KEYS):
            settings = holder.section(key)
            method = settings.choice("quant_method", _METHODS)
            schemes = _METHODS[method](settings)
            settings.finish(_HARMLESS)
            return Quantization(method, schemes)
    return None


def _bits(settings: Settings, name: str, default: int | None = None) -> int:
    if type(bits := settings.get(name, default)) is not int or bits not in (4, 8):
        raise settings.wrong(name, "be 4 or 8")
    return bits


def _groups(settings: Settings, default: int | None = None) -> Block:
    return 1, None if settings.get("group_size", default) == -1 else settings.count("group_size", default)


def _block(settings: Settings, name: str) -> Block:
    sides = settings.get(name)
    if isinstance(sides, str) and re.fullmatch(r"\d+x\d+", sides):
        sides = list(map(int, sides.split("x")))
    if not isinstance(sides, list) or len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise settings.wrong(name, "be two positive integers")
    return sides[0], sides[1]


def _word(settings: Settings, name: str, choices: tuple[str, ...], default: str) -> str:
    """Writers differ in the case of these."""
    if not isinstance(value := settings.get(name, default), str) or value.lower() not in choices:
        raise settings.wrong(name, f"be {' or '.join(choices)}")
    return value.lower()


def _pattern(settings: Settings, name: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise settings.wrong(name, f"have regular expressions, and {text!r} is none: {error}") from None


def _layout(settings: Settings, names: tuple[str, ...], choices: tuple[str, ...]) -> str:
    """Return a setting that has had several names. Those that are there must agree."""
    for name in filter(settings.has, names):
        choices = (_word(settings, name, choices, ""),)
    return choices[0]


def _check_packing(settings: Settings, method: str) -> None:
    """Read what GPTQ and AWQ share."""
    for name, value in ("method", method), ("pack_dtype", "int32"), ("data_type", "int"):
        settings.choice(name, [value], value)
    if settings.get("backend") == "llm-awq":
        raise settings.wrong("backend", "be one that packs as AutoAWQ does")


def _gptq(settings: Settings) -> Schemes:
    layout = _layout(settings, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    if settings.flag("is_marlin_format"):
        raise settings.wrong("is_marlin_format", "be false")
    _check_packing(settings, "gptq")
    flags = settings.flag("sym", True), settings.flag("desc_act")
    return _with_exceptions(settings, Scheme(layout, _bits(settings, "bits"), _groups(settings), *flags))


def _with_exceptions(settings: Settings, usual: Scheme) -> Schemes:
    """Apply GPTQModel's `dynamic`, in which the first pattern that matches a layer counts."""
    dynamic, exceptions = settings.section("dynamic"), dict[re.Pattern[str], Scheme | None]()
    for rule in settings.get("dynamic", {}):
        own, pattern = dynamic.section(rule), _pattern(settings, "dynamic", re.sub(r"^[+-]:", "", rule))
        if rule.startswith("-:"):
            exceptions.setdefault(pattern, None)
            continue
        own.choice("data_type", ["int"], "int")
        if (bits := _bits(own, "bits", usual.bits)) != 4 and usual.layout == "awq":
            raise own.wrong("bits", "be 4")
        flags = own.flag("sym", usual.symmetric), own.flag("desc_act", usual.reordered)
        exceptions.setdefault(pattern, Scheme(usual.layout, bits, _groups(own, usual.block[1] or -1), *flags))
        own.finish(_HARMLESS)
    return lambda layer: next((own for pattern, own in exceptions.items() if pattern.match(layer)), usual)


def _awq(settings: Settings) -> Schemes:
    _layout(settings, ("version", "format", "checkpoint_format"), ("gemm",))
    if settings.get("bits") != 4:
        raise settings.wrong("bits", "be 4")
    if settings.flag("desc_act"):
        raise settings.wrong("desc_act", "be false")
    settings.get("sym")  # transformers writes GPTQ's settings here too
    _check_packing(settings, "awq")
    # Zero points are stored either way. Without zero_point, all are in the middle.
    usual = Scheme("awq", 4, _groups(settings), symmetric=not settings.flag("zero_point", True))
    return _with_exceptions(settings, usual)


def _fp8(settings: Settings) -> Schemes:
    settings.choice("fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    settings.choice("scale_fmt", ["float", "ue8m0"], "float")
    for name in "kv_cache_scheme", "weight_per_tensor", "act_per_tensor":  # Qwen's two repeat weight_block_size
        settings.get(name)
    static = _word(settings, "activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    block = _block(settings, "weight_block_size") if settings.has("weight_block_size") else (None, None)
    activations = Activations("fp8", (None, None) if static else (1, block[1]))
    scheme = Scheme("fp8", 8, block, activations=activations, static=static)
    return lambda layer: scheme


def _mxfp4(settings: Settings) -> Schemes:
    scheme = Scheme("mxfp4", 4, (1, 32))
    return lambda layer: scheme


def _compressed_tensors(settings: Settings) -> Schemes:
    format = settings.choice("format", [*_FORMATS, "mixed-precision"])
    for name in _HARMLESS_IN_COMPRESSED:
        settings.get(name)
    if settings.get("transform_config"):
        raise settings.wrong("transform_config", "be empty")
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    groups, targets = settings.section("config_groups"), dict[str, Scheme | None]()
    for name in settings.get("config_groups", {}):
        group = groups.section(name)
        targets |= dict.fromkeys(_names(group, "targets"), _group(group, format))
    ignored = _matcher(_names(settings, "ignore"))
    target = _matcher(list(targets))
    return lambda layer: None if ignored(layer) or (found := target(layer)) is None else targets[found]


def _names(settings: Settings, name: str) -> list[str]:
    if not isinstance(names := settings.get(name, []), list) or not all(isinstance(each, str) for each in names):
        raise settings.wrong(name, "be a list of layers' names")
    for each in names:
        if each.startswith("re:"):
            _pattern(settings, name, each[3:])
    return names


def _matcher(names: list[str]) -> Callable[[str], str | None]:
    """Return what picks a layer's entry as compressed-tensors does: its name, else a pattern, else its class."""
    exact = set(names)
    patterns = {name: re.compile(name[3:]) for name in sorted(names) if name.startswith("re:")}
    by_class = "Linear" if "Linear" in exact else None
    return lambda layer: (
        layer if layer in exact else next((name for name, each in patterns.items() if each.match(layer)), by_class)
    )


def _group(group: Settings, format: str) -> Scheme | None:
    group.get("output_activations")
    if not group.has("weights"):  # such as one for attention's own inputs
        return None
    format = group.choice("format", _FORMATS, format)
    weights = group.section("weights")
    kind, bits = weights.choice("type", ["int", "float"], "int"), _bits(weights, "num_bits", 8)
    if (layout := _LAYOUTS.get((format, kind, bits))) is None:
        raise weights.wrong("type", f"suit the format {format} at {bits} bits")
    symmetric, block = weights.flag("symmetric", True), _strategy(weights, ["tensor", "channel", "group", "block"])
    if kind == "float" and not symmetric:
        raise weights.wrong("symmetric", "be true for floats")
    if layout == "mxfp4" and block != (1, 32):
        raise weights.wrong("group_size", "be 32 for MXFP4")
    if weights.get("dynamic"):
        raise weights.wrong("dynamic", "be false")
    if (order := weights.get("actorder")) not in (None, False, True, "weight", "static", "group", "dynamic"):
        raise weights.wrong("actorder", "be weight or group")
    weights.finish(_OBSERVER)
    scheme = Scheme(layout, bits, block, symmetric, reordered=order in (True, "group", "dynamic"))
    if group.has("input_activations"):
        scheme = _with_activations(scheme, group.section("input_activations"))
    group.finish()
    return scheme


def _strategy(arguments: Settings, choices: list[str]) -> Block:
    size = arguments.get("group_size")
    strategy = arguments.choice("strategy", choices, "tensor" if size is None else "channel" if size == -1 else "group")
    if strategy == "block":
        return _block(arguments, "block_structure")
    return _groups(arguments) if strategy == "group" else (None if strategy == "tensor" else 1, None)


def _with_activations(scheme: Scheme, inputs: Settings) -> Scheme:
    kind = inputs.choice("type", ["int", "float"], "int")
    if inputs.get("num_bits", 8) != 8:  # the weights serve 16-bit inputs all the same
        return scheme
    block, static = _strategy(inputs, ["tensor", "token", "group"]), not inputs.flag("dynamic")
    if static and block != (None, None):
        raise inputs.wrong("strategy", "be tensor, since the scale is static")
    symmetric = inputs.flag("symmetric", True)
    inputs.finish(_OBSERVER)
    activations = Activations("fp8" if kind == "float" else "int8", block)
    return dataclasses.replace(scheme, activations=activations, static=static) if symmetric else scheme


_METHODS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors, "fp8": _fp8, "mxfp4": _mxfp4}
