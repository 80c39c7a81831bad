"""Real weights, which are downloaded from Hugging Face."""

import pytest
import torch

import gokern as gk
from gokern.torch import patch
from support.models import transformers

from .models import jobs, padded

pytestmark = pytest.mark.slow_build

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_greedy_text_is_transformers_own():
    try:
        folder = pytest.importorskip("huggingface_hub").snapshot_download(
            NAME, allow_patterns=["*.json", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    question = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    rows = [tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]]
    rows.append(tokenizer("Once upon a time").input_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    wanted = model.generate(**padded(rows), max_new_tokens=12)

    patch(model, force=True)
    with jobs() as modes:
        assert torch.equal(model.generate(**padded(rows), max_new_tokens=12), wanted) and modes == ["device"]
    answer, story = gk.Decoder.load(folder, device="cpu", dtype="float32").generate(rows, 12)
    assert tokenizer.decode(answer).endswith("Paris.<|im_end|>")
    assert [answer, story] == [wanted[0, -12:][: len(answer)].tolist(), wanted[1, -12:].tolist()]
