"""`from_pretrained` and `Decoder.load` on checkpoints as they are published."""

import json
import shutil

import pytest
import torch

import gokern as gk
from gokern._decoder import _quantization
from gokern.torch import from_pretrained
from support.harness import each
from support.models import transformers

from .published import (
    FORMATS,
    PROJECTIONS,
    TEXT,
    assert_same_values,
    awq,
    compressed,
    edit,
    gptq,
    logits,
    make,
    publish,
    publish_gpt_oss,
    quantized,
    shard,
)

UP = "model.layers.0.mlp.up_proj"
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])


def assert_loads(folder, reference, layers, device="cpu"):
    """Both loaders must hold the reference's very values, with so many modules left quantised."""
    model, wanted = from_pretrained(folder, device=device), logits(reference)
    assert len(quantized(model)) == layers and not model.training
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert_same_values(model, reference)
    torch.testing.assert_close(logits(model), wanted, atol=2e-4, rtol=0)
    decoded = gk.asnumpy(gk.Decoder.load(folder, device=device).logits(TEXT))
    torch.testing.assert_close(torch.from_numpy(decoded), wanted, atol=2e-4, rtol=0)
    return model


@DEVICES
@each("format", FORMATS)
def test_each_format(format, device, tmp_path):
    reference = publish(tmp_path, format)
    shard(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert_loads(tmp_path, reference, 7, device)


@DEVICES
@each(
    "family, format, layers",
    [
        ("qwen2", "gptq", 7),  # tied, and with biases
        ("phi3", "awq", 4),
        ("gemma3", "packed int4", 7),  # whose names differ from the model's
        ("mixtral", "awq", 6),
        ("mixtral", "fp8 by tensor", 6),
        ("qwen3_moe", "gptq symmetric", 6),
        ("qwen3_moe", "fp8 blocks", 6),
    ],
)
def test_each_family(family, format, layers, device, tmp_path):
    assert_loads(tmp_path, publish(tmp_path, format, family), layers, device)


@DEVICES
def test_mxfp4_as_gpt_oss_has_it(device, tmp_path):
    assert_loads(tmp_path, publish_gpt_oss(tmp_path), 2, device)


def test_layers_that_are_left_out_and_a_quantised_head(tmp_path):
    format = compressed("pack-quantized", ignore=[UP, "re:.*k_proj"], num_bits=4, group_size=32)
    assert_loads(tmp_path, publish(tmp_path, format, layers=r".*(q|v|o|gate|down)_proj|lm_head"), 6)


def test_a_quantised_router_is_dequantised(tmp_path):
    assert_loads(tmp_path, publish(tmp_path, "gptq", "mixtral", PROJECTIONS + r"|.*\.gate", num_local_experts=8), 6)


def test_gptq_with_other_bits_for_some_layers(tmp_path):
    (write, config), wide = gptq(), gptq(8, 32)[0]
    config["dynamic"] = {"+:.*down_proj": {"bits": 8, "group_size": 32}, "-:.*o_proj": {}}
    format = lambda weight: (wide if weight.size(1) == 256 else write)(weight), config
    assert_loads(tmp_path, publish(tmp_path, format, layers=r".*\.(q|k|v|gate|up|down)_proj"), 6)


def test_symmetric_awq_as_gptqmodel_and_autoround_write_it(tmp_path):
    write, config = awq(zero_point=False)
    config |= {"method": "awq", "dynamic": {"-:.*o_proj": {}}, "provider": "auto-round", "data_type": "int", "iters": 9}
    assert_loads(tmp_path, publish(tmp_path, (write, config), layers=r".*\.(q|k|v|gate|up|down)_proj"), 6)


@each(
    "format, settings",
    [
        ("fp8 blocks", {"fmt": "float8_e4m3fn"}),  # MiniMax's
        ("fp8 blocks", {"weight_per_tensor": False, "act_per_tensor": False, "modules_to_convert": []}),  # Qwen's
        ("gptq", {"autoround_version": "0.5.1", "act_bits": 16, "amp": True, "lr": 0.001, "seqlen": 2048}),
        ("packed int4", {"provider": "auto-round"}),
    ],
)
def test_published_settings_that_change_nothing(format, settings):
    plain = json.loads(json.dumps(FORMATS[format]()[1]))
    wanted, got = (_quantization.read({"quantization_config": each}) for each in (plain, plain | settings))
    assert got.scheme(UP) == wanted.scheme(UP) is not None


def test_a_download_takes_the_shards_that_the_index_names(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        for path in hub.iterdir():
            if any(path.match(pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    reference = publish(hub := tmp_path / "hub", "awq")
    (cache := tmp_path / "cache").mkdir()
    shutil.copy(hub / "model.safetensors", hub / "consolidated.safetensors")
    shard(hub, "layers-{}.safetensors")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same_values(from_pretrained("someone/model"), reference)
    assert not (cache / "consolidated.safetensors").exists()


@each(
    "format, declared",
    [
        ("fp8 blocks", ("fp8", (1, 128), None)),
        ("fp8 static", ("fp8", (None, None), 0.25)),
        ("fp8 by channel", ("fp8", (1, None), None)),
        ("awq", None),
        ("packed mxfp4", None),  # which declares 4 bits
    ],
)
def test_declared_activations_are_recorded(format, declared, tmp_path):
    publish(tmp_path, format)
    assert from_pretrained(tmp_path).get_submodule(UP).activations == declared


def test_options_a_bom_and_a_folder_with_spaces(tmp_path):
    reference = publish(folder := tmp_path / "my models" / "première", "gptq")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    model = from_pretrained(str(folder), dtype="bfloat16", device_map="cpu", attn_implementation="eager", force=True)
    assert_same_values(model, reference.bfloat16())
    assert model.generation_config.eos_token_id == [7, 9] and model.name_or_path == str(folder)
    assert model.generate(torch.tensor([TEXT]), min_new_tokens=2, max_new_tokens=2).shape == (1, len(TEXT) + 2)


def test_a_plain_checkpoint_is_patched_and_may_be_quantised(tmp_path):
    make().save_pretrained(tmp_path)
    assert type(assert_loads(tmp_path, make(), 0).lm_head) is not torch.nn.Linear
    gk.torch.patch(patched := make(), quantize="int4", skip="*.mlp")
    assert_same_values(from_pretrained(tmp_path, quantize="int4", skip="*.mlp"), patched)
    edit(tmp_path, lambda tensors: tensors.pop(f"{UP}.weight"))
    with pytest.raises(ValueError, match=f"{UP}.weight is missing"):
        from_pretrained(tmp_path)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")

    def copy(format, to, family="llama"):
        if not (folder := root / family / format).exists():
            publish(folder, format, family)
        return shutil.copytree(folder, to / "copy")

    return copy


def assert_refused(folder, words):
    for name, load in ("from_pretrained", from_pretrained), ("Decoder.load", gk.Decoder.load):
        with pytest.raises(ValueError, match=f"^{name}: .*({words})"):
            load(folder, device="cpu")


@each(
    "format, settings, words",
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("gptq", {"bits": 3}, "bits .* is 3"),
        ("gptq", {"bits": 8}, "scales .* has shape"),
        ("gptq", {"group_size": 32}, "scales .* has shape"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "format .* must be gptq_v2"),
        ("gptq", {"rotation": "hadamard"}, "sets rotation"),
        ("gptq", {"dynamic": {"+:(": {}}}, "regular expressions"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"dynamic": {"+:.*": {"bits": 8}}}, "bits .* must be 4"),
        ("gptq", {"data_type": "nv_fp"}, "nv_fp"),
        ("awq", {"quant_method": "fp8"}, "sets .*bits"),
        ("fp8 blocks", {"fmt": "e5m2"}, "e5m2"),
        ("fp8 blocks", {"weight_block_size": [64, 64]}, "weight_scale_inv .* has shape"),
        ("fp8 blocks", {"activation_scheme": "static"}, "input_scale is missing"),
        ("packed int4", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("packed int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("packed int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("packed int4", {"ignore": [UP]}, f"leaves {UP} out"),
    ],
)
def test_settings_that_are_not_understood_are_named(originals, format, settings, words, tmp_path):
    folder = originals(format, tmp_path)
    edit(folder, quantization_config=json.loads((folder / "config.json").read_text())["quantization_config"] | settings)
    assert_refused(folder, words)


def without(*endings):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.endswith(endings)]


@each(
    "format, change, words",
    [
        ("gptq v2 act-order", without(f"{UP}.g_idx"), f"{UP}.g_idx is missing"),
        ("gptq", lambda tensors: tensors[f"{UP}.bias"].add_(1), f"{UP}.bias, for which"),
        ("gptq", lambda tensors: tensors[f"{UP}.g_idx"].zero_(), f"{UP} .* g_idx has groups of other sizes"),
        ("awq", without(f"{UP}.qweight", f"{UP}.qzeros", f"{UP}.scales"), f"{UP}.weight is missing"),
        ("awq", without("model.norm.weight"), "model.norm.weight is missing"),
        ("awq", lambda tensors: tensors.update({"model.act.scales": torch.ones(2)}), "act.scales, for which"),
        ("fp8 blocks", without(f"{UP}.weight_scale_inv"), f"{UP}.weight_scale_inv is missing"),
        ("packed int4 zeros", without(f"{UP}.weight_zero_point"), f"{UP}.weight_zero_point is missing"),
    ],
)
def test_wrong_tensors_are_named(originals, format, change, words, tmp_path):
    edit(folder := originals(format, tmp_path), change)
    assert_refused(folder, words)


@each(
    "format, settings, words",
    [
        ("awq", {"intermediate_size": 128}, r"_proj.weight .* has shape"),
        ("awq", {"architectures": ["NoSuchModel"]}, "architectures"),
        ("fp8 blocks", {"quantization_config": None}, "_proj.weight .* has type F8_E4M3"),
        ("awq", {"quantization_config": None}, "_proj.weight is missing"),
    ],
)
def test_a_configuration_that_does_not_fit_is_named(originals, format, settings, words, tmp_path):
    edit(folder := originals(format, tmp_path), **settings)
    assert_refused(folder, words)


def test_experts_that_cannot_be_stacked_are_named(originals, tmp_path):
    assert_refused(originals("gptq v2 act-order", tmp_path / "a", "mixtral"), "experts.0.w1.* differ in act-order")
    edit(folder := originals("awq", tmp_path, "mixtral"), without("1.w3.qweight", "1.w3.qzeros", "1.w3.scales"))
    assert_refused(folder, "experts.1.w3.weight is missing")


def test_a_truncated_shard_and_wrong_options(originals, tmp_path):
    folder = originals("awq", tmp_path)
    for option in {"quantize": "int8"}, {"dtype": "int8"}, {"device_map": {"model": 0, "lm_head": 1}}, {"bits": 4}:
        with pytest.raises((TypeError, ValueError), match=f"from_pretrained: {next(iter(option))}"):
            from_pretrained(folder, **option)
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        from_pretrained(tmp_path)
    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-9])
    assert_refused(folder, "model.safetensors is truncated")


def test_no_quantised_weight_is_ever_held_in_floats(originals, tmp_path, monkeypatch):
    load, held = transformers.MixtralForCausalLM.from_pretrained, {}

    def watched(*args, **kwargs):
        model, report = load(*args, **kwargs)
        held.update(
            {name: each.untyped_storage().nbytes() for name, each in model.named_parameters() if "proj" in name}
        )
        return model, report

    folder = originals("awq", tmp_path, "mixtral")
    monkeypatch.setattr(transformers.MixtralForCausalLM, "from_pretrained", watched)
    from_pretrained(folder, dtype=torch.bfloat16)
    assert list(held.values()) == [2] * 6
