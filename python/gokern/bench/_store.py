"""What tuning has found, kept in the cache's folder. Whatever cannot be read or written is only measured again."""

import contextlib
import json
import os
import pathlib
import tempfile
from typing import Any

from .._runtime._devices import cache_folder

_MOST_FILES = 4096


def _path(key: str) -> pathlib.Path:
    return pathlib.Path(cache_folder(), "tuning", f"{key}.json")


def load(key: str) -> dict[str, Any]:
    try:
        found = json.loads(_path(key).read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def update(key: str, entries: dict[str, Any]) -> None:
    """Add entries to a file, which is replaced whole."""
    path = _path(key)
    with contextlib.suppress(OSError):
        for folder in path.parent.parent, path.parent:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists() and len(files := list(path.parent.glob("?" * 64 + ".json"))) >= _MOST_FILES:
            min(files, key=os.path.getmtime).unlink()
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = pathlib.Path(scratch, path.name)
            draft.write_text(json.dumps(load(key) | entries), "utf-8")
            draft.replace(path)
