"""`gokern.Decoder`: a language model that needs no framework."""

import os
import pathlib
import re
import secrets
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self

from .._runtime import _devices, _dtypes, _library
from .._runtime._operand import CPU, device_name, is_simulated
from .._runtime._progress import Progress
from . import _config, _request, _rounding
from ._checkpoint import Checkpoint
from ._description import Description
from ._engine import Engine, Job
from ._explanation import Step
from ._loading import Loader
from ._request import Request
from ._settings import Settings, read_json

_FILTERS = "top_k", "top_p", "min_p"
_SHARE = 0.75  # of the free memory, for the cache. The rest is for activations and for others.


class Decoder:
    """A language model whose token loop runs in Go. `Decoder.load` makes one. Token numbers go in and out.

    Each call has a cache of its own, which it gives back. So several threads may use one decoder at once.
    """

    def __init__(self, *_: Any, _model: Description | None = None) -> None:
        if _model is None:
            raise TypeError("a Decoder is made by Decoder.load(folder)")
        self._model, self._engine = _model, Engine()
        self._stop: tuple[int, ...] = ()
        self._cache_tokens: int | None = None
        self._limits: dict[str, int] = {}  # the most tokens of a sequence, by what sets them
        arrays = [array for _, array in _model.encoded().arrays]
        self._first, device = arrays[0], arrays[0].device
        self._gpu = None if device == CPU or is_simulated(device) else _devices.devices()[device]
        self._weight_bytes = sum({array.address: array.layout.nbytes for array in arrays}.values())

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        quantize: str | None = None,
        fp8_activations: str = "auto",
        device: Any = None,
        dtype: Any = None,
        cache_tokens: int | None = None,
    ) -> Self:
        """Read a folder with config.json and safetensors, as transformers saves them, or quantised.

        `quantize` is "int8", "int4" or "fp8", and `fp8_activations` is "auto", "always" or "never", as for
        `gokern.torch.patch`. `dtype` is by default the checkpoint's. `cache_tokens` limits the keys and values that a
        call keeps, by default to what fits in memory.
        """
        _rounding.check("Decoder.load", quantize)
        _rounding.check_fp8_activations("Decoder.load", fp8_activations)
        if dtype is not None and (dtype := _dtypes.name_of(dtype)) not in _config.DTYPES:
            raise ValueError(f"Decoder.load: dtype is {dtype}, but must be one of {', '.join(_config.DTYPES)}")
        if cache_tokens is not None:
            cache_tokens = _request.count(cache_tokens, "Decoder.load: cache_tokens", 1)
        place = _devices.resolve(None if device is None else _devices.parse(device, "Decoder.load: device"))
        if not (path := pathlib.Path(folder).expanduser() / "config.json").is_file():
            raise FileNotFoundError(
                f"Decoder.load: there is no {path}; folder must be a model's folder on this machine"
            )
        config = _config.read(read_json(path), str(path))
        stop = config.stop
        if (generation := path.with_name("generation_config.json")).exists():
            stop = _config.end_tokens(Settings(read_json(generation), str(generation)), stop)

        limits = {"the model's positions are": config.positions}
        for rope in config.ropes:
            if rope.limit is not None and rope.limit < config.positions:
                limits["longrope's long factors are not served, and its short ones end at"] = rope.limit
        if cache_tokens is not None:
            limits["the cache holds"] = cache_tokens
        loader = Loader(config, Checkpoint(path.parent), place, dtype, quantize, fp8_activations)
        decoder = cls(_model=loader.load(min(limits.values())))
        decoder._stop = tuple(token for token in stop if token < config.vocabulary)
        decoder._cache_tokens, decoder._limits = cache_tokens, limits
        return decoder

    @property
    def device(self) -> str:
        return device_name(self._first.device)

    @property
    def dtype(self) -> str:
        return _dtypes.NAMES[self._first.dtype]

    @property
    def stop(self) -> tuple[int, ...]:
        """The folder's end tokens."""
        return self._stop

    def __repr__(self) -> str:
        size = f"{len(self._model.blocks)} layers, {self._weight_bytes / 1e9:.3g} GB"
        return f"Decoder({size}, {self.dtype}, on {self.device})"

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        max_new_tokens: int | Sequence[int],
        *,
        min_new_tokens: int | Sequence[int] = 0,
        stop: int | Iterable[int] | None = None,
        temperature: float | Sequence[float] | None = None,
        top_k: int | Sequence[int] | None = None,
        top_p: float | Sequence[float] | None = None,
        min_p: float | Sequence[float] | None = None,
        repetition_penalty: float | Sequence[float] = 1.0,
        seed: int | None = None,
    ) -> list[list[int]]:
        """Return each prompt's new tokens. A sequence ends with a token of `stop`, by default the folder's end tokens.

        It is greedy, unless it is given a temperature or one of `sample`'s filters. Each setting but `stop` and `seed`
        is a number, or one for each prompt. Without a seed, each call draws anew.
        """
        if not isinstance(prompts, Iterable) or isinstance(prompts, str | bytes):
            raise TypeError(f"generate: prompts is of type {type(prompts).__name__}, but must hold lists of tokens")
        settings = {"max_new_tokens": max_new_tokens, "min_new_tokens": min_new_tokens, "temperature": temperature}
        settings |= {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
        if not (requests := self._requests(list(prompts), stop, settings)):
            return []
        total = sum(request.max_new_tokens for request in requests)
        with self._start(requests, seed) as job, Progress(total) as progress:
            made = 0
            while not job.done:
                made += len(job.poll())
                progress.show(made, f"tokens at most; {job.ended.count(True)}/{len(requests)} sequences")
            return job.tokens

    def stream(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        stop: int | Iterable[int] | None = None,
        seed: int | None = None,
        **settings: float | None,
    ) -> Generator[int, None, None]:
        """Yield one prompt's new tokens as they come. It takes `generate`'s settings, and may be abandoned."""
        if unknown := settings.keys() - {"min_new_tokens", "temperature", "repetition_penalty", *_FILTERS}:
            raise TypeError(f"stream: {min(unknown)} is not one of its settings")
        requests = self._requests([prompt], stop, {"max_new_tokens": max_new_tokens, **settings})
        seed = _seed(seed)

        def tokens() -> Generator[int, None, None]:
            with self._start(requests, seed) as job:
                while not job.done:
                    yield from (token for _, token in job.poll())

        return tokens()

    def logits(self, tokens: Sequence[int]) -> Any:
        """Return every position's logits, float32 `(tokens, vocabulary)`: an `Array`, or on the CPU a NumPy array."""
        checked = Request(tokens, 1).checked("tokens", self._model.vocabulary, self._limits)
        return self._engine.logits(self._model, checked["prompt"])

    def explain(self, batch: int = 1, length: int = 1) -> Step:
        """Return a greedy step's launches, its bytes and the least time they allow, after `length` tokens."""
        peak = None if self._gpu is None else self._gpu.peak_bytes_per_second
        return Step(self._engine.explain(self._model, batch, length), peak)

    def _requests(self, prompts: list[Any], stop: Any, settings: dict[str, Any]) -> list[Request]:
        if stop is None:
            stop = self._stop
        stop = _request.tokens(stop if isinstance(stop, Iterable) else [stop], "stop", self._model.vocabulary)
        columns = {name: _for_each(name, value, len(prompts)) for name, value in settings.items()}
        requests = []
        for i, prompt in enumerate(prompts):
            given = {name: column[i] for name, column in columns.items() if column[i] is not None}
            given.setdefault("max_new_tokens", None)  # which is then refused by name
            given.setdefault("temperature", float(not given.keys().isdisjoint(_FILTERS)))
            checked = Request(prompt, stop=stop, **given).checked(f"prompt {i}", self._model.vocabulary, self._limits)
            requests.append(Request(**checked))
        return requests

    def _start(self, requests: list[Request], seed: int | None) -> Job:
        """Start a job. If others hold the memory that its cache was to have, it makes do with less."""
        seed, model = _seed(seed), self._model
        if self._cache_tokens is not None:
            return self._engine.start(model, requests, seed=seed, cache_tokens=self._cache_tokens)
        lengths = [len(request.prompt) + request.max_new_tokens for request in requests]
        token_bytes = 2 * len(model.blocks) * model.kv_heads * model.head_dim * _dtypes.SIZES[self._first.dtype]
        tokens = int(_SHARE * self._free_bytes() / token_bytes)
        while True:
            try:
                return self._engine.start(model, requests, seed=seed, cache_tokens=max(tokens, *lengths))
            except MemoryError:
                if (tokens := min(tokens, sum(lengths))) <= max(lengths):
                    raise
            tokens //= 2

    def _free_bytes(self) -> int:
        if self._gpu is not None:
            return int(_library.ask("available", self._first.device))
        return 1024 * int(re.findall(r"MemAvailable: *(\d+)", pathlib.Path("/proc/meminfo").read_text())[0])


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, list | tuple | range) else [value] * count
    if len(values) != count:
        raise ValueError(
            f"{name} has {len(values)} values, but must be a number or have one for each of {count} prompts"
        )
    return values


def _seed(seed: Any) -> int:
    return secrets.randbits(64) if seed is None else _request.count(seed, "seed")
