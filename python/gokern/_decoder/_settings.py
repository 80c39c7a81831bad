"""Reads the settings of a JSON file one by one, so that those that nothing has read can be refused."""

import json
import math
import pathlib
from collections.abc import Collection, Mapping
from typing import Any


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Decoder.load: {path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"Decoder.load: {path} holds a {type(content).__name__}, but must hold an object")
    return content


class Settings:
    """A JSON object. A setting that is null counts as absent, unless `defaults` has one that it turns off."""

    def __init__(self, values: Mapping[str, Any], where: str, defaults: Mapping[str, Any] | None = None) -> None:
        self.where, self._values, self._unread = where, {**(defaults or {}), **values}, dict.fromkeys(values)

    def wrong(self, name: str, must: str) -> ValueError:
        value = self._values.get(name)
        found = "is missing" if value is None else f"is {json.dumps(value)[:80]}"
        return ValueError(f"Decoder.load: {name} in {self.where} {found}, but must {must}")

    def has(self, name: str) -> bool:
        return self._values.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.pop(name, None)
        return self._values[name] if self.has(name) else default

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        if type(value := self.get(name, default)) is not int or value < least:
            raise self.wrong(name, f"be an integer, {least} or more")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        if not _is_positive(value := self.get(name, default)):
            raise self.wrong(name, "be a positive number")
        return float(value)

    def numbers(self, name: str, count: int) -> tuple[float, ...]:
        values = self.get(name)
        if not isinstance(values, list) or len(values) != count or not all(map(_is_positive, values)):
            raise self.wrong(name, f"be a list of {count} positive numbers")
        return tuple(map(float, values))

    def flag(self, name: str, default: bool = False) -> bool:
        if type(value := self.get(name, default)) is not bool:
            raise self.wrong(name, "be true or false")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        if not isinstance(value := self.get(name, default), str) or value not in choices:
            raise self.wrong(name, f"be one of {', '.join(choices)}")
        return value

    def section(self, name: str, defaults: Mapping[str, Any] | None = None) -> "Settings":
        if not isinstance(values := self.get(name, {}), dict):
            raise self.wrong(name, "be an object")
        return Settings(values, f"{name} of {self.where}", defaults)

    def finish(self, harmless: Collection[str] = ()) -> None:
        """Refuse the settings that have not been read."""
        if unknown := [name for name in self._unread if name not in harmless and self.has(name)]:
            raise ValueError(f"Decoder.load: {self.where} sets {', '.join(unknown)}, which gokern does not understand")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
