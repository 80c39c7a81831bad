"""The binding of gokern/internal/decoder, which runs the token loop.

    with engine.start(description, [Request([1, 15, 7], 64)]) as job:
        while not job.done:
            for request, token in job.poll(): ...

A job runs where the model's arrays are, on their framework's current stream. Its memory comes from that framework's
allocator, and goes back when it is closed.
"""

import json
from collections.abc import Sequence
from typing import Any, Self

from .._arrays._array import ARRAYS
from .._arrays._execute import hold, locate
from .._runtime import _ahead, _dtypes, _library
from .._runtime._operand import CPU, Layout, Operand, device_name
from . import _request
from ._description import Description
from ._request import Request as Request

PAGE_SIZE = 64  # as in gokern/internal/decoder


class _Runner:
    """A Go engine, which serves one job at a time and keeps its graphs for the next."""

    def __init__(self, device: int) -> None:
        _ahead.switch(wanted=True)
        self.core, self.device = _library.core(), device
        self._resource = self.core.acquire("decoder_new", device)
        self.memory: dict[str, Operand] = {}

    def ask(self, service: str, *args: int | str) -> Any:
        return self.core.ask(f"decoder_{service}", self._resource.number, *args)


class Engine:
    """Starts jobs, and keeps their plans and graphs. It holds no weights, and may have several jobs open at once.

    `variant` sets knobs in every plan that has them, as in "default(stages=4, down.splits=2)". A prefix is an
    operation's name or a label of `explain`. A knob that no plan has is a ValueError.

    With `keep_memory`, a job's memory is kept for the next one.

    A step has at most `max_batch` sequences and `chunk_tokens` tokens, and up to `steps_ahead` steps are queued at
    once, at most 4. By default these suit the device.
    """

    def __init__(
        self,
        *,
        variant: str | None = None,
        keep_memory: bool = False,
        max_batch: int | None = None,
        chunk_tokens: int | None = None,
        steps_ahead: int | None = None,
    ) -> None:
        self._keep_memory = keep_memory
        limits = {"max_batch": max_batch, "chunk_tokens": chunk_tokens, "steps_ahead": steps_ahead}
        self._settings: dict[str, Any] = {"variant": variant}
        self._settings |= {name: _request.count(value, name, 1) for name, value in limits.items() if value is not None}
        self._idle: list[_Runner] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    def start(
        self,
        model: Description,
        requests: Sequence[Request],
        *,
        seed: int = 0,
        cache_tokens: int | None = None,
        keep_pages: bool = False,
    ) -> "Job":
        """Check the requests and allocate. The work is done by `Job.poll`.

        The cache is as large as the requests can use, up to `cache_tokens` rounded up to whole pages. A random number
        depends only on `seed`, the request's index and the position. With `keep_pages` a sequence that has ended stays
        in the cache, for `Job.pages`; `cache_tokens` then sets no limit.
        """
        limit = None if keep_pages else cache_tokens
        return Job(self, model, requests, limit, mode="generate", seed=seed % 2**64, keep_pages=keep_pages)

    def start_stepwise(self, model: Description, requests: Sequence[Request]) -> "Job":
        """Start a job whose tokens the caller chooses, by turns of `Job.logits` and `Job.supply`.

        Of a request only `prompt` and `max_new_tokens` count. All are in the cache at once, and their pages are kept.
        """
        return Job(self, model, requests, None, mode="stepwise", keep_pages=True)

    def logits(self, model: Description, tokens: Sequence[int]) -> Any:
        """Return every position's logits, as a float32 `(tokens, vocabulary)` array of the weights' kind."""
        with Job(self, model, [Request(tokens, 1)], None, mode="score") as job:
            return job.logits()

    def sizes(self, model: Description, requests: Sequence[Request]) -> dict[str, int]:
        """Return what `start` would allocate with no limit: `cache_tokens`, `bytes_per_token` and `other_bytes`.

        The operations' scratch comes on top. It is allocated when a step first needs it.
        """
        with Job(self, model, requests, None, allocate=False, mode="generate") as job:
            cache = job._layouts["cache"]
            tokens = cache.shape[2] * PAGE_SIZE
            other = sum(layout.nbytes for layout in job._layouts.values()) - cache.nbytes
            return {"cache_tokens": tokens, "bytes_per_token": cache.nbytes // tokens, "other_bytes": other}

    def explain(self, model: Description, batch: int = 1, length: int = 1) -> list[dict[str, Any]]:
        """Return the calls of a greedy decoding step for `batch` sequences of `length` tokens. Nothing is run.

        Each has a `label` such as "qkv", its `operation`, `knobs`, the least `bytes` that it moves, `flops`, and
        `launches`: a dict for each with `kernel`, `grid`, `block`, `shared_memory`, `dependent` and `cluster`.
        """
        batch, length = _request.count(batch, "batch", 1), _request.count(length, "length", 1)
        with Job(self, model, [Request([0], length)] * batch, None, allocate=False, mode="generate") as job:
            calls: list[dict[str, Any]] = job._ask("explain", batch, length)
            return calls

    def _take(self, device: int) -> _Runner:
        try:
            runner = self._idle.pop()
        except IndexError:
            return _Runner(device)
        return runner if runner.core is _library.core() and runner.device == device else _Runner(device)

    def _give_back(self, runner: _Runner) -> None:
        if not self._keep_memory:
            runner.memory.clear()
        self._idle = [runner]


class Job:
    """Requests under way. Close it, or use it as a context manager. After an exception it can only be closed.

    `tokens` has each request's new tokens so far, and `ended` whether it has all of them. `prefilled` counts the
    prompts' tokens that have been through the model.
    """

    def __init__(
        self,
        engine: Engine,
        model: Description,
        requests: Sequence[Request],
        cache_tokens: int | None,
        allocate: bool = True,
        **settings: Any,
    ) -> None:
        text, arrays = model.encoded()
        self._weights = [array for _, array in arrays]
        self._model: Description | None = model  # which holds the arrays, where a shared encoding does not
        first = self._weights[0]
        _, self._device, self._stream = locate("decoder", arrays, device_name(first.device))
        self._framework = first.framework if first.device == CPU or first.framework.has_stream else ARRAYS
        self._engine, self._vocabulary = engine, model.vocabulary

        limits = {"the model's positions are": model.positions}
        if cache_tokens is not None:
            limits["the cache holds"] = settings["cache_tokens"] = _request.count(cache_tokens, "cache_tokens", 1)
        plain = [request.checked(f"prompt {i}", self._vocabulary, limits) for i, request in enumerate(requests)]
        self.tokens: list[list[int]] = [[] for _ in plain]
        self.ended: list[bool] = [request["max_new_tokens"] == 0 for request in plain]
        self.prefilled = 0
        self._left = self.ended.count(False)

        self._runner: _Runner | None = engine._take(self._device)
        self._memory = self._runner.memory
        wanted = self._ask("begin", text, json.dumps({"requests": plain} | engine._settings | settings), self._stream)
        self._layouts = {name: Layout.row_major(each["type"], tuple(each["shape"])) for name, each in wanted.items()}
        if allocate:
            for array in self._weights:
                array.framework.claim(array, False)
            for stream in {array.stream for array in self._weights} - {self._stream}:
                _library.ask("order", self._device, self._stream, stream)
            self._allocate(self._layouts)

    def _ask(self, service: str, *args: int | str) -> Any:
        if self._runner is None:
            raise ValueError("the job has been closed")
        return self._runner.ask(service, *args)

    def _allocate(self, layouts: dict[str, Layout]) -> None:
        """Give Go its arrays. Those that do not serve again are freed before any is allocated."""
        memory, place = self._memory, (self._framework, self._stream)
        for name in layouts.keys() & memory.keys():
            if memory[name].layout != layouts[name] or (memory[name].framework, memory[name].stream) != place:
                del memory[name]
        for name, layout in layouts.items():
            if name not in memory:
                memory[name] = self._framework.allocate(layout, self._device, self._stream)
                memory[name] = memory[name]._replace(stream=self._stream)
            self._framework.claim(memory[name], True)
        self._ask("bind", *(memory[name].address for name in ("cache", "workspace", "scores", "scratch")))

    @property
    def done(self) -> bool:
        return self._left == 0

    def _advance(self) -> Any:
        while (news := self._ask("poll"))["scratch"]:
            self._allocate({"scratch": Layout.row_major(_dtypes.UINT8, (news["scratch"],))})
        self.prefilled = news["prefilled"]
        for request, token in zip(news["requests"], news["tokens"], strict=True):
            self.tokens[request].append(token)
        for request in news["ended"]:
            self._note_end(request)
        return news

    def _note_end(self, request: int) -> None:
        self._left -= not self.ended[request]
        self.ended[request] = True

    def poll(self) -> list[tuple[int, int]]:
        """Queue steps ahead, and return the next one's (request, token) pairs, or none after 50 ms.

        The GIL is released meanwhile. Logits that hold NaN are a ValueError.
        """
        news = self._advance()
        return list(zip(news["requests"], news["tokens"], strict=True))

    def end(self, request: int) -> None:
        """End a request early. It gets no more tokens."""
        self._ask("end", range(len(self.ended))[request])
        self._note_end(request)

    def logits(self) -> Any:
        """Return a stepwise job's next logits, as a float32 `(requests, vocabulary)` array of the weights' kind.

        They are queued on the stream, after any softcap. The next step writes the same array, except for the rows of
        requests that have ended.
        """
        while not self._advance()["idle"]:
            pass
        return self._memory["scores"].owner

    def supply(self, tokens: Sequence[int]) -> None:
        """Give each request of a stepwise job its next token. Those of requests that have ended are ignored."""
        live = [0 if ended else token for token, ended in zip(tokens, self.ended, strict=True)]
        live = _request.tokens(live, "the choice of tokens", self._vocabulary)
        ended = self._ask("supply", json.dumps(live))
        for request, token in enumerate(live):
            if not self.ended[request]:
                self.tokens[request].append(token)
        for request in ended:
            self._note_end(request)

    @property
    def cache(self) -> Any:
        """Return the keys and values, as `(layers, 2, pages, PAGE_SIZE, kv_heads, head_dim)` of the weights' kind."""
        return self._memory["cache"].owner

    def pages(self, request: int) -> list[int]:
        """Return the kept pages of a request, in order. They hold its prompt and all its new tokens but the last."""
        pages: list[int] = self._ask("pages", range(len(self.ended))[request])
        return pages

    def close(self) -> None:
        """Give the memory back, behind the steps that are still queued. It does not wait for them."""
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.ask("close")
            if self._device != CPU:
                hold([*self._weights, *self._memory.values()], self._device, self._stream)
            self._memory.pop("scores", None)  # which may be the caller's now
            self._model, self._weights, self._memory = None, [], {}
            self._engine._give_back(runner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
