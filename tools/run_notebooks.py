"""Runs notebooks, each in a process of its own, and stores their outputs in place. One that fails is left as it was.

    python tools/run_notebooks.py                                  # all of docs/notebooks
    python tools/run_notebooks.py docs/notebooks/1_*.ipynb --to DIR  # leaves the original alone

The cells go through IPython's shell, which unlike a Jupyter kernel needs no compiled package.
"""

import argparse
import base64
import contextlib
import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

NOTEBOOKS = sorted((pathlib.Path(__file__).resolve().parents[1] / "docs" / "notebooks").glob("*.ipynb"))
SKIPPED = "needs a GPU"  # what a cell prints in place of a timing
_TIMEOUT = 240  # seconds; only a hang should reach it

Json = dict[str, Any]


class Failed(Exception):
    """A notebook did not run to its end."""


def code_cells(notebook: Json) -> list[Json]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def text_of(cell: Json) -> str:
    """Return what a cell printed and showed, as plain text."""
    parts = (
        each["text"] if "text" in each else [*each["data"].get("text/plain", ()), "\n"] for each in cell["outputs"]
    )
    return "".join("".join(part) for part in parts)


class _Stream(io.TextIOBase):
    def __init__(self, name: str, outputs: list[Json]) -> None:
        self._name, self._outputs = name, outputs

    def write(self, text: str) -> int:
        if text:
            if not self._outputs or self._outputs[-1].get("name") != self._name:
                self._outputs.append({"name": self._name, "output_type": "stream", "text": []})
            lines = self._outputs[-1]["text"]
            lines[-1:] = "".join([*lines[-1:], text]).splitlines(keepends=True)
        return len(text)


def _stored(kind: str, value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.splitlines(keepends=True) if kind.startswith("text/") else value


def _execute(notebook: Json) -> None:
    """Give each cell its outputs, in this process."""
    from IPython.core.displayhook import DisplayHook
    from IPython.core.displaypub import DisplayPublisher
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    def show(data: Json, metadata: Json | None, **fields: Any) -> None:
        bundle = {kind: _stored(kind, value) for kind, value in data.items()}
        cell["outputs"].append({"data": bundle, "metadata": metadata or {}, **fields})

    class Hook(DisplayHook):  # type: ignore[misc]
        def write_output_prompt(self) -> None:
            pass

        def write_format_data(self, format_dict: Json, md_dict: Json | None = None) -> None:
            show(format_dict, md_dict, output_type="execute_result", execution_count=cell["execution_count"])

    class Publisher(DisplayPublisher):  # type: ignore[misc]
        def publish(self, data: Json, metadata: Json | None = None, *args: Any, **kwargs: Any) -> None:
            show(data, metadata, output_type="display_data")

    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(
        config=config, displayhook_class=Hook, display_pub_class=Publisher, colors="nocolor"
    )
    for number, cell in enumerate(code_cells(notebook), 1):
        cell.update(execution_count=number, outputs=[])
        out: Any = _Stream("stdout", cell["outputs"])
        err: Any = _Stream("stderr", cell["outputs"])
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            success = shell.run_cell("".join(cell["source"]), store_history=True).success
        if not success:
            sys.exit(f"cell {number} failed:\n{text_of(cell)}")


def run(path: pathlib.Path, *, hide_gpu: bool = False) -> Json:
    """Return a notebook with the outputs of a new run."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"IPYTHONDIR": folder, "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
        environment.pop("GOKERN_DEVICE", None)
        if hide_gpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        result = pathlib.Path(folder, "result.json")
        command = [sys.executable, "-P", __file__, str(path), "--here", str(result)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT)
        if process.returncode:
            raise Failed(process.stderr)
        executed: Json = json.loads(result.read_bytes())
        return executed


def _write(notebook: Json, path: pathlib.Path) -> None:
    """Write it as Jupyter does, and all at once."""
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
    draft.replace(path)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=pathlib.Path, default=NOTEBOOKS)
    parser.add_argument("--to", type=pathlib.Path, help="a folder for the results")
    parser.add_argument("--here", type=pathlib.Path, help=argparse.SUPPRESS)
    args, failures = parser.parse_args(argv), 0
    if args.here:
        _execute(notebook := json.loads(args.notebooks[0].read_bytes()))
        _write(notebook, args.here)
        return 0
    if args.to:
        args.to.mkdir(parents=True, exist_ok=True)
    for path in args.notebooks:
        began = time.monotonic()
        try:
            _write(run(path), args.to / path.name if args.to else path)
            print(f"{path.name}: {time.monotonic() - began:.0f} s", flush=True)
        except (Failed, subprocess.TimeoutExpired) as error:
            print(f"{path.name}: {error}", file=sys.stderr, flush=True)
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
