"""A patched model under peft's adapters and accelerate's offloading, whichever comes first."""

import pytest
import torch

from gokern.torch import patch, unpatch
from support.harness import each
from support.models import LAYERS, assert_same_gradients, assert_same_logits, logits, make, operations, prompts, twins

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

_ADAPTED = {"llama": ["q_proj", "v_proj", "up_proj", "down_proj"], "gpt2": ["c_attn", "c_fc"]}


def adapted(model, **options):
    family = model.config.model_type
    config = peft.LoraConfig(
        target_modules=_ADAPTED[family], init_lora_weights=False, fan_in_fan_out=family == "gpt2", **options
    )
    torch.manual_seed(1)
    return peft.get_peft_model(model, config).eval()


def patched_and_wrapped(family, wrap, patch_first):
    model = make(family) if patch_first else wrap(make(family))
    patch(model, force=True)
    return wrap(model) if patch_first else model


@each("family", list(_ADAPTED))
@each("patch_first", [True, False])
@each("dora", [False, True])
def test_adapters_apply_train_switch_off_and_merge(family, patch_first, dora):
    model = patched_and_wrapped(family, lambda model: adapted(model, use_dora=dora), patch_first)
    reference = adapted(make(family), use_dora=dora)
    assert_same_logits(model, reference)
    with operations() as ran:
        logits(model)
    assert ran["attention"] == LAYERS
    assert_same_gradients(model, reference)

    with model.disable_adapter():
        assert_same_logits(model, make(family))
    assert_same_logits(model.merge_and_unload(), reference)


@each("family", list(_ADAPTED))
@each("patch_first", [True, False])
def test_offloading(family, patch_first, tmp_path):
    model = patched_and_wrapped(family, lambda model: accelerate.disk_offload(model, tmp_path, "cpu"), patch_first)
    assert_same_logits(model, make(family), prompts())
    unpatch(model)
    assert_same_logits(model, make(family), prompts())


def test_accelerate_saves_and_restores_the_weights(tmp_path):
    model, reference = twins()
    patch(model, force=True)
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    for parameter in model.parameters():
        parameter.detach().zero_()
    accelerate.load_checkpoint_in_model(model, str(tmp_path))
    assert_same_logits(model, reference)
