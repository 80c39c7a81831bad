"""What a patched model spends on its first prompts, each of a new length, in a new process."""

import importlib
import importlib.util
import json
import random
import tempfile

from ..._runtime._operand import device_name
from .._tables import align, figure
from . import forward, model, startup
from .harness import Bench, Job, Section

_TITLE = "a model's first prompts, each of a new length, s"


def jobs(bench: Bench) -> list[Job]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return []
    device = device_name(bench.device) if "torch" in bench.frameworks else "cpu"

    def run() -> Section:
        def seconds(patched: bool) -> list[float]:
            script = f"from {__name__} import report; report({device!r}, {bench.setup.full_size}, {patched})"
            return list(startup.in_new_process(script, folder, bench))

        with tempfile.TemporaryDirectory() as folder:
            runs = {"torch": seconds(False), "patched, empty cache": seconds(True)}
            runs["patched, filled cache"] = seconds(True)
        lines = [["", "prompts", "in all", "the first", "the longest other"]]
        for name, each in runs.items():
            lines.append([name, str(len(each)), *map(figure, (sum(each), each[0], max(each[1:])))])
        return Section("\n  ".join([_TITLE, *align(lines)]), {"seconds_by_prompt": runs}, True, [])

    return [Job(_TITLE, run)]


def report(device: str, full_size: bool, patched: bool) -> None:
    """Print each prompt's seconds."""
    torch = importlib.import_module("torch")
    full_size &= device != "cpu"
    settings, longest, count = (forward.LLAMA_1B, 2048, 40) if full_size else (forward.TINY_TEXT, 16, 3)
    plain, _ = forward.build(forward.Shape(_TITLE, "llama", settings, (1, 1)), device)
    if patched:
        importlib.import_module("gokern.torch").patch(plain, force=device == "cpu")
    seconds = []
    with torch.no_grad():
        for length in random.Random(0).sample(range(1, longest + 1), count):
            tokens = torch.ones(1, length, dtype=torch.int64, device=device)
            began = model.now(torch, plain)
            plain(tokens)
            seconds.append(model.now(torch, plain) - began)
    print(json.dumps(seconds))
