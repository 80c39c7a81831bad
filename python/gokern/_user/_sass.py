"""A kernel's machine code as text, beside the lines of its source."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile

from ._programs import system_toolkit
from ._whole.extraction import read_source

_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_CODE = re.compile(r"\s*(?:/\*([0-9a-f]{4,})\*/\s+(.*;)|([.$][\w$.]+:))")


def _nvdisasm() -> str:
    wheels = importlib.util.find_spec("nvidia")
    roots = [os.path.join(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]
    folders = [os.path.join(root, "bin") for root in (*roots, system_toolkit())]
    found = shutil.which("nvdisasm", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        raise ModuleNotFoundError("Kernel.sass needs NVIDIA's nvdisasm: pip install nvidia-cuda-nvdisasm")
    return found


def listing(cubin: bytes, symbol: str, file: str, source: str) -> str:
    """Return a kernel's instructions, each run of them under its line. Inlined code goes under the outermost call."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as saved:
        saved.write(cubin)
        saved.flush()
        command = [_nvdisasm(), "--print-code", "--print-line-info-inline", saved.name]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"Kernel.sass: {command[0]} has failed: {done.stderr.strip()}")
    section = done.stdout.partition(f"\n.text.{symbol}:\n")[2].partition("\n//-----")[0]
    texts = {file: source.split("\n")}
    lines: list[str] = []
    place = shown = None
    for line in section.splitlines():
        if match := _PLACE.match(line):
            place = match[1], int(match[2])
        elif (match := _CODE.match(line)) and match[3]:
            lines.append(match[3])
        elif match:
            if place is not None and place != shown:
                path, number = shown = place
                path = file if os.path.basename(path) == file else path
                if path not in texts:
                    texts[path] = read_source(path).split("\n") if os.path.isfile(path) else []
                lines.append(
                    f"// {os.path.basename(path)}:{number}  {''.join(texts[path][number - 1 : number]).strip()}"
                )
            lines.append(f"    {match[1]}  {match[2]}")
    return "\n".join(lines)
