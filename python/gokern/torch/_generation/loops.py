"""The two loops that stand in for transformers': one runs wholly in Go, and one returns to Python at each step.

A job's cache has room for all its tokens, and a call may allow far more than it will use. So a long call goes in
stretches, each of which is a job that first reads the text so far.
"""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._decoder._engine import PAGE_SIZE, Job
from ..._decoder._request import Request
from .calls import Call

_STRETCH = 2048  # tokens. A stretch may also double the text, so reading it again costs a bounded share.

#: Starts a job. With no seed it is stepwise.
Start = Callable[[list[Request], int | None], Job]


def stretch(call: Call, made: int) -> int:
    return min(call.new_tokens - made, max(_STRETCH, len(call.rows[0]) + made))


def on_device(call: Call, settings: Request, start: Start) -> Tensor:
    ids, streamer = call.input_ids, call.streamer
    pad = int(call.config._pad_token_tensor) if settings.stop else 0
    new: list[list[int]] = [[] for _ in call.rows]
    live, made, streamed = list(range(len(new))), 0, 0
    while live and made < call.new_tokens:
        count, least = stretch(call, made), max(settings.min_new_tokens - made, 0)
        common = dataclasses.replace(settings, max_new_tokens=count, min_new_tokens=least)
        requests = [  # transformers' repetition penalty counts the padding too
            dataclasses.replace(common, prompt=call.rows[i][call.pads[i] :] + new[i], seen=call.rows[i][: call.pads[i]])
            for i in live
        ]
        seed = int(torch.randint(2**63 - 1, (), device=ids.device)) if settings.temperature else 0
        with start(requests, seed) as job:
            while not job.done:
                for request, token in job.poll():
                    new[live[request]].append(token)
                if streamer is not None:
                    waiting = [len(new[i]) for i, ended in zip(live, job.ended, strict=True) if not ended]
                    for step in range(streamed, streamed := min(waiting, default=max(map(len, new)))):
                        streamer.put(torch.tensor([row[step] if step < len(row) else pad for row in new], device="cpu"))
        live, made = [i for i in live if new[i][-1] not in settings.stop], made + count
    if streamer is not None:
        streamer.end()
    longest = max(map(len, new))
    return torch.cat((ids, torch.tensor([row + [pad] * (longest - len(row)) for row in new], device=ids.device)), 1)


def stepwise(call: Call, start: Start) -> Any:
    """As in transformers' loop, a sequence that has ended goes on being computed, since processors see every row."""
    ids, config, streamer = call.input_ids, call.config, call.streamer
    as_dict, pads_ended = config.return_dict_in_generate, any(hasattr(each, "eos_token_id") for each in call.criteria)
    scores: Any = () if as_dict and config.output_scores else None
    raw: Any = () if as_dict and config.output_logits else None
    ended, done, made = torch.zeros(len(ids), dtype=torch.bool, device=ids.device), False, 0
    while not done:
        count = stretch(call, made)
        with start([Request(row[pad:], count) for row, pad in zip(ids.tolist(), call.pads, strict=True)], None) as job:
            for step in range(1, count + 1):
                logits = job.logits().to(ids.device, copy=True)
                processed = call.processors(ids, logits)
                scores, raw = scores if scores is None else (*scores, processed), raw if raw is None else (*raw, logits)
                chosen = torch.multinomial(processed.softmax(-1), 1)[:, 0] if config.do_sample else processed.argmax(-1)
                if pads_ended:
                    chosen = torch.where(ended, config._pad_token_tensor.to(ids.device), chosen)
                ids = torch.cat((ids, chosen[:, None]), 1)
                ended = ended | call.criteria(ids, scores)
                tokens, flags = torch.stack((chosen, ended)).tolist()
                if not (done := all(flags)) and step < count:
                    job.supply(tokens)
                if streamer is not None:
                    streamer.put(torch.tensor(tokens, device="cpu"))
                if done:
                    break
            if done and as_dict and call.cache is not None:
                _fill(call, job, ids.size(1) - 1)
        made += count
    if streamer is not None:
        streamer.end()
    if not as_dict:
        return ids
    output = importlib.import_module("transformers.generation").GenerateDecoderOnlyOutput
    return output(sequences=ids, scores=scores, logits=raw, past_key_values=call.cache)


def _fill(call: Call, job: Job, length: int) -> None:
    """Copy the keys and values to transformers' cache, which is returned. Those of the padding are zeros."""
    slots = torch.full((len(call.pads), length), -1, device="cpu")
    for request, pad in enumerate(call.pads):
        pages = torch.tensor(job.pages(request), device="cpu")
        slots[request, pad:] = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device="cpu")).flatten()[
            : length - pad
        ]
    slots = slots.to(job.cache.device)
    for index, layer in enumerate(job.cache):
        keys, values = layer.flatten(1, 2)[:, slots].masked_fill_(slots[..., None, None] < 0, 0).transpose(2, 3)
        call.cache.update(keys, values, index)
