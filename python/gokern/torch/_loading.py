"""`from_pretrained`: a patched transformers model, whose quantised weights stay quantised.

transformers builds the model and loads the tensors that are not quantised. For each of the others it is given a
stand-in that takes no memory, and the layer then gets its weight from the decoder's reader.
"""

import importlib
import os
import pathlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._decoder import _rounding
from .._decoder._checkpoint import Checkpoint
from .._decoder._quantization import KEYS
from .._decoder._safetensors import INDEX, SINGLE, shards
from .._decoder._settings import Settings, read_json
from .._ops.quantized import QuantizedWeight, dequantize
from . import _checkpoint_names
from ._checkpoint_names import Sources
from ._patching import classes, patch, quantizing
from ._patching.formulas import Product
from ._tensors import from_host, type_name

_FILES = ["config.json", "generation_config.json", SINGLE, INDEX]
_OF_THE_HUB = "revision", "cache_dir", "token", "local_files_only", "force_download"


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    device: Any = None,
    dtype: Any = None,
    quantize: str | None = None,
    fp8_activations: str = "auto",
    skip: str | Iterable[str] = (),
    force: bool = False,
    **options: Any,
) -> Any:
    """Return a patched transformers model, from a folder or by its name on the Hugging Face hub.

    The checkpoint is plain, GPTQ, AWQ, compressed-tensors, FP8 or MXFP4, and its quantised weights stay so. `device` is
    by default the CPU, and `dtype` the checkpoint's. `quantize`, `fp8_activations`, `skip` and `force` are `patch`'s.
    Other options are those of transformers for a download, such as `revision`, and for the configuration, such as
    `attn_implementation`.
    """
    _rounding.check_fp8_activations("from_pretrained", fp8_activations)
    device = _device(device, options.pop("device_map", None))
    dtype = _dtype(options.pop("torch_dtype", None) if dtype is None else dtype)
    try:
        model = _load(_folder(name, options), device, dtype, quantize, options)
    except (ValueError, FileNotFoundError) as error:
        if str(error).startswith("Decoder.load: "):  # whose reader this shares
            error.args = (str(error).replace("Decoder.load", "from_pretrained", 1),)
        raise
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    # Weights that are to be quantised are mapped from their files, and the device never holds them.
    model = model if quantize else model.to(device)
    patch(model, quantize=quantize, fp8_activations=fp8_activations, skip=skip, force=force)
    return model.to(device)


def _device(device: Any, device_map: Any) -> torch.device:
    if device_map is None:
        return torch.device("cpu" if device is None else device)
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device is not None or not isinstance(device_map, str | int | torch.device):
        raise ValueError(f"from_pretrained: device_map is {device_map!r}, but must be one device, in place of device")
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device_map == "auto" else device_map)


def _dtype(dtype: Any) -> torch.dtype | None:
    found = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if found not in (None, "auto", torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"from_pretrained: dtype is {dtype!r}, but must be a floating-point type of 16 bits or more")
    return found if isinstance(found, torch.dtype) else None


def _folder(name: str | os.PathLike[str], options: dict[str, Any]) -> pathlib.Path:
    """Return the checkpoint's folder, and take the options that concern it."""
    of_the_hub = {key: options.pop(key) for key in _OF_THE_HUB if key in options}
    folder, within = pathlib.Path(name).expanduser(), options.pop("subfolder", "")
    on_the_hub = isinstance(name, str) and not (folder.exists() or name.startswith((".", "/", "~")))
    folder = _downloaded(str(name), within, of_the_hub) if on_the_hub else folder / within
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"from_pretrained: there is no {folder / 'config.json'}")
    return folder


def _downloaded(name: str, within: str, options: dict[str, Any]) -> pathlib.Path:
    """Only the index knows the shards' names, and a repository may hold other copies of the weights beside them."""

    def download(files: list[str]) -> pathlib.Path:
        patterns = [os.path.join(within, file) for file in files]
        hub = importlib.import_module("huggingface_hub")
        return pathlib.Path(hub.snapshot_download(name, allow_patterns=patterns, **options))

    folder = download(_FILES) / within
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return folder
    return download(_FILES + [str(path.relative_to(folder)) for path in shards(folder)]) / within


def _load(
    folder: pathlib.Path, device: torch.device, dtype: torch.dtype | None, quantize: Any, options: dict[str, Any]
) -> Any:
    checkpoint, (kind, config) = Checkpoint(folder), _configuration(folder, options)
    generation = folder / "generation_config.json"
    settings = {"config": config, "output_loading_info": True}
    if generation.exists():
        settings["generation_config"] = importlib.import_module("transformers").GenerationConfig.from_dict(
            read_json(generation)
        )
    skeleton = _checkpoint_names.skeleton(kind, config)
    sources = _checkpoint_names.sources(skeleton, checkpoint.files)
    _check_shapes(skeleton, checkpoint, sources)
    quantized = {
        target: each
        for target, each in sources.items()
        if any(checkpoint.is_quantized(name) for names in each.lists for name in names)
    }
    if checkpoint.quantization is not None and quantize is not None:
        raise ValueError(f"from_pretrained: quantize is {quantize!r}, but {folder} is quantised already")
    if checkpoint.quantization is None:
        model, report = kind.from_pretrained(folder, dtype=dtype or "auto", **settings)
    else:
        state = _state(skeleton, checkpoint, sources, quantized, dtype or config.dtype)
        model, report = kind.from_pretrained(None, state_dict=state, dtype=dtype or "auto", **settings)
        for name in sorted(report["unexpected_keys"]):
            raise ValueError(f"from_pretrained: {folder} has the tensor {name}, for which config.json has no place")
    for name in sorted(report["missing_keys"]):
        raise ValueError(f"from_pretrained: the tensor {name} is missing from {folder}")
    if quantized:
        del model._weight_conversions  # which lacks those of the stand-ins, so that saving would leave them out
        _fill(model, checkpoint, quantized, device)
    return model


def _configuration(folder: pathlib.Path, options: dict[str, Any]) -> tuple[Any, Any]:
    """Return the model's class, and its configuration as if it were not quantised."""
    values = read_json(folder / "config.json")
    names = values.get("architectures")
    if (kind := _checkpoint_names.model_class(names[0] if isinstance(names, list) and names else None)) is None:
        raise Settings(values, str(folder / "config.json")).wrong("architectures", "name a class of transformers")
    for section in values, values.get("text_config") or {}:
        for key in KEYS:
            section.pop(key, None)
    config, unused = kind.config_class.from_dict(values, return_unused_kwargs=True, **options)
    for name in unused:
        raise TypeError(f"from_pretrained: {name} is neither an option nor a setting of {type(config).__name__}")
    return kind, config


def _check_shapes(skeleton: Any, checkpoint: Checkpoint, sources: dict[str, Sources]) -> None:
    parameters = skeleton.state_dict()
    for target, each in sources.items():
        shape, module = tuple(parameters[target].shape), skeleton.get_submodule(target.rpartition(".")[0])
        names = [name for names in each.lists for name in names]
        if each.are_experts() and len(shape) == 3:
            if not all(each.lists):
                raise ValueError(f"from_pretrained: of the tensors of {target}, those beside {names[0]} are missing")
            for first, *_ in each.lists:
                for expert in range(shape[0]):
                    checkpoint.check(
                        _checkpoint_names.of_expert(first, expert), (shape[1] // len(each.lists), shape[2])
                    )
            if len(names) != shape[0] * len(each.lists):
                raise ValueError(f"from_pretrained: {target} has more experts than the {shape[0]} of config.json")
        elif each.operations or len(names) > 1:
            for name in filter(checkpoint.is_quantized, names):
                raise ValueError(f"from_pretrained: {name} is quantised, but transformers rearranges it into {target}")
        elif checkpoint.is_quantized(names[0]):
            checkpoint.check(names[0], shape[::-1] if type(module).__name__ == "Conv1D" else shape)
        elif parameters[target].is_floating_point():
            checkpoint.check(names[0], shape)


def _state(
    skeleton: Any, checkpoint: Checkpoint, sources: dict[str, Sources], quantized: dict[str, Sources], dtype: Any
) -> dict[str, Tensor]:
    """Return the dense tensors, and stand-ins for the quantised ones."""
    targets = {name: target for target, each in sources.items() for names in each.lists for name in names}
    state = {
        name: from_host(checkpoint.read(name))
        for name in checkpoint.files
        if not (checkpoint.is_quantized(name) or targets.get(name) in quantized)
        and (name in targets or not checkpoint.is_spare(name))
    }
    dtype = dtype or next((each.dtype for each in state.values() if each.is_floating_point()), torch.float32)
    zero = torch.zeros((), dtype=dtype, device="cpu")
    state |= {name: zero for name in checkpoint.files if checkpoint.is_quantized(name) and name not in targets}
    for target, each in quantized.items():
        if target not in skeleton.all_tied_weights_keys:  # a tied one has the embedding to stand in
            state[target if each.operations else each.lists[0][0]] = zero.expand(skeleton.get_parameter(target).shape)
    return state


def _fill(model: Any, checkpoint: Checkpoint, quantized: dict[str, Sources], device: torch.device) -> None:
    """Put the quantised weights in place of their stand-ins, one module at a time."""

    def read(target: str) -> tuple[QuantizedWeight, tuple[Any, ...] | None]:
        each, stand_in = quantized[target], model.get_parameter(target)
        dtype, names = type_name(stand_in.dtype), [name for names in each.lists for name in names]
        if each.operations:
            weight = checkpoint.experts(list(zip(*each.lists, strict=True)), dtype)
        else:
            weight = checkpoint.weight(*names, dtype=dtype, transposed=stand_in.ndim > 2)
        assert isinstance(weight, QuantizedWeight)
        order = None if weight._order is None else from_host(weight._order)
        weight = QuantizedWeight(_packed=from_host(weight._packed), _order=order, _format=weight._format)
        declared = checkpoint.activations(*names)
        return weight.to(device), None if declared is None else tuple(declared)

    for path in dict.fromkeys(target.rpartition(".")[0] for target in quantized):
        module = model.get_submodule(path)
        own = {name for name, _ in module.named_parameters(recurse=False) if f"{path}.{name}" in quantized}
        if own == {"gate_up_proj", "down_proj"}:
            (gate_up, first), (down, second) = read(f"{path}.gate_up_proj"), read(f"{path}.down_proj")
            quantizing.become_quantized_experts(module, gate_up, down)
            module.gate_up.activations, module.down.activations = first, second
        elif own != {"weight"} or module.weight.ndim != 2:
            found = f"{path} has {' and '.join(sorted(own))} quantised"
            raise ValueError(f"from_pretrained: {found}, but must have a matrix, or both gate_up_proj and down_proj")
        elif _is_linear(module):
            quantizing._become_quantized(module, *read(f"{path}.weight"))
        elif f"{path}.weight" in model.all_tied_weights_keys.values():
            raise ValueError(f"from_pretrained: {path} is quantised, but must not be, since others are tied to it")
        else:  # such as a router, which computes with its weight in its own way
            module.weight = nn.Parameter(dequantize(read(f"{path}.weight")[0]))


def _is_linear(module: nn.Module) -> bool:
    plan = classes.plan_layer(module, False)
    return plan is not None and isinstance(plan.record.formula, Product) and hasattr(module, "bias")
