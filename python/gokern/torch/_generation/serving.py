"""Runs one model's calls of `generate` on the decoder, and keeps what the next call can use again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as all_modules
from torch.utils import _python_dispatch

from ..._decoder._description import Description, Encoded, Rotary
from ..._decoder._engine import Engine, Job
from ..._decoder._request import Request
from ..._decoder._rope import Rope
from .._patching.classes import original_class
from . import calls, loops
from .families import UnservedError, family_of
from .reading import Reader
from .verification import LOOP, verified_kinds

_FEWEST_POSITIONS = 4096


class Server:
    """It refers to no weight between calls, so those that are exchanged or moved are freed at once."""

    def __init__(self) -> None:
        self._engine = Engine()
        self._tables: dict[tuple[Rope, torch.device], Rotary] = {}
        self._last: tuple[list[Any], dict[int, Encoded]] = [], {}

    def describe(self, model: Any, force: bool, positions: int) -> tuple[Description, Reader]:
        """Read a model as it is now, with rotary tables for at least so many positions."""
        kind, tables = original_class(model), {}
        if (family := family_of(kind)) is None:
            raise UnservedError("its class has been extended")
        if replaced := vars(model).keys() & LOOP:
            raise UnservedError(f"its {min(replaced)} has been replaced")

        def rotary(rope: Rope, device: torch.device) -> Rotary:
            found = self._tables.get((rope, device))
            if found is None or len(found.cos) < positions:
                size = max(_FEWEST_POSITIONS, 1 << (positions - 1).bit_length())
                found = Rotary(*(torch.from_numpy(table).to(device) for table in rope.tables(size)))
            tables[rope, device] = found
            return found

        try:
            if not force and model.device.type == "cpu":
                raise UnservedError("it is not on a GPU")
            kinds = verified_kinds(kind, family, family.body(model).config._attn_implementation)
            reader = Reader(model, family, kinds, rotary)
            description = reader.read()
        except (AttributeError, LookupError) as error:
            raise UnservedError(f"a part is missing: {error}") from None
        self._tables = tables
        return description, reader

    def generate(self, model: Any, force: bool, call: calls.Call) -> Any:
        """Return what transformers' loop would. An `UnservedError` comes before anything has been done."""
        width = len(call.rows[0])
        description, reader = self.describe(model, force, width + loops.stretch(call, 0))
        _check(call, description, reader.limit)
        under_way = False

        def start(requests: list[Request], seed: int | None) -> Job:
            nonlocal under_way
            if not under_way:
                with _or_unserved():
                    job = self._start(description, reader, requests, seed)
                under_way = True
                return job
            try:
                positions = max(len(request.prompt) + request.max_new_tokens for request in requests)
                return self._start(*self.describe(model, force, positions), requests, seed)
            except UnservedError as error:
                raise RuntimeError(f"generate: the model has changed in the midst of a call: {error}") from None

        settings = calls.on_device(call, description.vocabulary)
        return loops.stepwise(call, start) if settings is None else loops.on_device(call, settings, start)

    def _start(self, description: Description, reader: Reader, requests: list[Request], seed: int | None) -> Job:
        """Encoding a description takes milliseconds, so an equal one takes over the last one's."""
        signature, encodings = self._last
        self._last = reader.signature, description.share_encodings(encodings if signature == reader.signature else {})
        if seed is None:
            return self._engine.start_stepwise(description, requests)
        return self._engine.start(description, requests, seed=seed)


def _check(call: calls.Call, description: Description, limit: int | None) -> None:
    if torch.is_autocast_enabled(description.embedding.device.type):
        raise UnservedError("autocast is on")
    if limit is not None and len(call.rows[0]) + call.new_tokens - 1 > limit:
        raise UnservedError(f"the text may outgrow {limit} tokens, where its rotary embedding or its cache changes")
    windows = [block.window for block in description.blocks]
    if call.cache is not None and [getattr(layer, "sliding_window", None) for layer in call.cache.layers] != windows:
        raise UnservedError("its cache has other windows than its attention")


def check_modes() -> None:
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        raise UnservedError("there is a hook on all modules")
    if torch.compiler.is_compiling() or _python_dispatch._get_current_dispatch_mode() is not None:
        raise UnservedError("torch is tracing or watching its operations")


@contextlib.contextmanager
def _or_unserved() -> Iterator[None]:
    """What the decoder refuses, transformers may take, and otherwise it has its own words for the mistake."""
    try:
        yield
    except (ValueError, TypeError, torch.OutOfMemoryError) as error:
        raise UnservedError(str(error)) from None
