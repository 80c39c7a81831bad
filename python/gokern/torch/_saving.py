"""`save_pretrained` for a transformers model with quantised layers."""

import contextlib
import importlib
import inspect
import json
import math
import pathlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._ops.quantized import floating, regrouping, saved
from .._ops.quantized.parts import Host, Parts
from . import _checkpoint_names, _compressed_tensors
from ._tensors import from_host

_CONFIG = "config.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_REFUSED = "push_to_hub", "variant", "distributed_checkpoint"


def refusal(why: str) -> ValueError:
    return ValueError(
        f"save_pretrained: {why}. Save its state_dict(), and load that into a model that is patched alike."
    )


def save(original: Callable[..., Any], model: Any, layers: dict[str, Any], /, *args: Any, **kwargs: Any) -> None:
    """`original` is transformers' method, and `layers` are the quantised modules, by name."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    for name in filter(call.arguments.get, _REFUSED):
        raise ValueError(f"save_pretrained: {name} is set, but must not be for a quantised model")
    if not call.arguments.get("is_main_process", True):
        return
    if (kind := _checkpoint_names.model_class(type(model).__name__)) is None:
        raise refusal(f"the model is quantised, and {type(model).__name__} is not one of transformers' classes")
    skeleton, given = _checkpoint_names.skeleton(kind, model.config), call.arguments.get("state_dict")
    state = dict(model.state_dict() if given is None else given)
    weights = {_parameter_name(name, layer): _take_weight(state, name) for name, layer in layers.items()}
    _check_against(skeleton, state, weights)
    unties = _unties(skeleton, weights)
    state = importlib.import_module("transformers.modeling_utils").remove_tied_weights_from_state_dict(state, model)
    dense = [name for name, tensor in state.items() if tensor.ndim == 2]
    # Beside packed weights, transformers takes any expert that is stored by itself to be packed too.
    all_fp8 = all(parts.format.name == "fp8" for parts in weights.values())
    state = _checkpoint_names.as_published(skeleton, state, split_experts=all_fp8)
    dense += [name for name, tensor in state.items() if tensor.ndim == 2]
    dense += [name for name in skeleton.all_tied_weights_keys if name not in weights]
    activations = {_parameter_name(name, layer): _declared(layer) for name, layer in layers.items()}
    tensors, quantization = _published(skeleton, weights, activations, [name.removesuffix(".weight") for name in dense])
    state |= {name: from_host(tensors.pop(name)) for name in list(tensors)}

    with _staged(pathlib.Path(call.arguments["save_directory"])) as folder:
        call.arguments.update(save_directory=folder, state_dict=state, save_original_format=False)
        original(*call.args, **call.kwargs)
        config = json.loads((folder / _CONFIG).read_bytes()) | {"quantization_config": quantization}
        for section in (config, config.get("text_config", {})) if unties else ():
            section["tie_word_embeddings"] = False
        (folder / _CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _parameter_name(name: str, layer: nn.Module) -> str:
    """Return the name that a linear layer's weight, or a stack of experts, has in the unquantised model."""
    return f"{name}.weight" if isinstance(layer, nn.Linear) else f"{name}_proj"


def _declared(layer: Any) -> Any:
    """A layer whose input is never rounded to FP8 is saved as one whose weight alone is quantised."""
    is_off = layer.fp8_activations == "never" and layer.activations is not None and layer.activations[0] == "fp8"
    return None if is_off else layer.activations


def _take_weight(state: dict[str, Tensor], layer: str) -> Parts:
    prefix = f"{layer}.weight."
    parts, _ = saved.from_fields("save_pretrained", state, prefix)
    if parts.format.zeros == "wide":
        raise refusal(f"{layer} has zero points beyond its codes' range, which compressed-tensors cannot store")
    for field in saved.FIELDS:
        state.pop(prefix + field, None)
    return parts


def _check_against(skeleton: Any, state: dict[str, Tensor], weights: dict[str, Parts]) -> None:
    """Refuse a model that its configuration would not build again."""
    built = skeleton.state_dict()
    for name in sorted(built.keys() ^ {*state, *weights}):
        found = "lacks" if name in built else "has"
        raise refusal(f"the model is quantised and {found} {name}, unlike the one that its configuration describes")
    for name, parts in weights.items():
        module = skeleton.get_submodule(name.rpartition(".")[0])
        if parts.codes.ndim == 2 and not isinstance(module, nn.Linear):
            raise refusal(f"{name} is a {type(module).__name__}'s, and compressed-tensors has only linear layers")
    for name, shape in (
        {n: t.shape for n, t in state.items()} | {n: w.codes.shape for n, w in weights.items()}
    ).items():
        if sorted(shape) != sorted(built[name].shape):  # some experts are transposed
            raise refusal(f"the model is quantised, and {name} has shape {tuple(shape)}, unlike its configuration's")


def _unties(skeleton: Any, weights: dict[str, Parts]) -> bool:
    """Return whether a quantised output layer was tied. One setting unties it, and must change nothing else."""
    tied = skeleton.all_tied_weights_keys
    for name in weights.keys() & {*tied, *tied.values()}:
        if len(tied) > 1 or skeleton.config.is_encoder_decoder:
            raise refusal(f"{name} is quantised, and cannot be untied alone; skip that layer when quantising")
        return True
    return False


def _pieces(skeleton: Any, weights: dict[str, Parts]) -> Iterator[tuple[str, str, Tensor]]:
    """Yield the checkpoint's name for each piece of a weight, the model's name, and the numbers of the piece's rows.

    transformers splits stacks of experts by moving their rows, so it is given labels of rows to move.
    """
    names, labels = list(weights), {}
    for place, name in enumerate(names):
        rows = torch.arange(math.prod(shape := weights[name].codes.shape[:-1]), device="cpu").view(shape)
        labels[name] = torch.stack([torch.full_like(rows, place), rows], -1)
    for piece, label in _checkpoint_names.as_published(skeleton, labels).items():
        if label.size(-1) != 2 or len(places := torch.unique(label[..., 0])) != 1:
            raise refusal(f"the model is quantised, and transformers rearranges {piece} to save it")
        yield piece, names[int(places)], label[..., 1]


def _published(
    skeleton: Any, weights: dict[str, Parts], activations: dict[str, Any], dense: list[str]
) -> tuple[dict[str, Host], dict[str, Any]]:
    """Return the tensors of the quantised weights, and their quantization_config."""
    pieces = list(_pieces(skeleton, weights))
    if unsplit := [piece for piece, _, rows in pieces if rows.ndim > 1]:
        if len(unsplit) < len(pieces) or any(parts.format.name != "mxfp4" for parts in weights.values()):
            raise refusal(f"compressed-tensors has no layout for quantised experts that are stored as {unsplit[0]} is")
        tensors = {f"{piece}_blocks": floating.published_codes(weights[name]) for piece, name, _ in pieces}
        tensors |= {f"{piece}_scales": weights[name].scales for piece, name, _ in pieces}
        return tensors, {"quant_method": "mxfp4", "modules_to_not_convert": sorted(set(dense))}

    writer = _compressed_tensors.Writer()
    of_experts = _compressed_tensors.whole_group(parts for parts in weights.values() if parts.codes.ndim > 2)
    last = {name: piece for piece, name, _ in pieces}
    for piece, name, rows in pieces:
        parts = weights.pop(name) if last[name] == piece else weights[name]
        alias = None if parts.codes.ndim > 2 else name.removesuffix(".weight")
        group = of_experts if alias is None else _compressed_tensors.whole_group([parts])
        parts = regrouping.indexed(parts, np.unravel_index(rows.numpy(), parts.codes.shape[:-1]))
        writer.add(piece.removesuffix(".weight"), alias, parts, group, activations[name])
    if len(writer.schemes_of_experts) > 1:
        raise refusal("the model's experts are quantised in several ways, and transformers would read all in one")
    return writer.tensors, writer.config(dense)


@contextlib.contextmanager
def _staged(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yield an empty folder. Its files then replace those in `folder`: all of them, or on any error none."""
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    work = pathlib.Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old, moves = work / "new", work / "old", list[tuple[pathlib.Path, pathlib.Path]]()
    try:
        old.mkdir()
        yield new
        # The configuration leaves first and comes last, so that a process that is killed leaves no mixture that loads.
        coming = sorted(new.iterdir(), key=lambda path: path.name == _CONFIG)
        leaving = [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name) or (new / path.name).exists()]
        leaving.sort(key=lambda path: path.name != _CONFIG)
        for path, to in [(path, old) for path in leaving] + [(path, folder) for path in coming]:
            moves.append((path, to / path.name))
            path.rename(to / path.name)
    except BaseException:
        for path, moved in reversed(moves):
            if moved.is_symlink() or moved.exists():
                moved.rename(path)
        shutil.rmtree(work)
        for each in made:
            each.rmdir()
        raise
    shutil.rmtree(work)
