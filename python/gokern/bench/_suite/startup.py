"""What a new process waits for before its first result, with an empty kernel cache and with a filled one."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from ..._runtime._operand import device_name
from .._tables import align, figure
from .harness import Bench, Job, Section

_TITLE = "start-up of a new process, ms"
_SCRIPT = """
import json, time
import numpy as np

laps, last = {}, time.perf_counter()

def lap(name):
    global last
    laps[name], last = (time.perf_counter() - last) * 1e3, time.perf_counter()

import gokern as gk
lap("import")
a = np.ones(1 << 16, np.float32)
if gk.default_device() != "cpu":
    a = gk.asarray(a)
    gk.synchronize()
lap("open the device")
for name in ("first add", "second add"):
    result = gk.asnumpy(gk.add(a, a))
    lap(name)
assert (result == 2).all()
print(json.dumps(laps))
"""


def jobs(bench: Bench) -> list[Job]:
    def run() -> Section:
        with tempfile.TemporaryDirectory() as folder:
            names = ("empty cache", "filled cache") if bench.on_gpu else ("CPU",)
            runs = {name: in_new_process(_SCRIPT, folder, bench) for name in names}
        lines = [["", *runs[names[0]]], *([name, *map(figure, laps.values())] for name, laps in runs.items())]
        return Section("\n  ".join([_TITLE, *align(lines)]), {"milliseconds": runs}, True, [])

    return [Job(_TITLE, run)]


def in_new_process(script: str, cache: str, bench: Bench) -> Any:
    """Return the JSON that a script prints, with a given kernel cache."""
    # NVRTC keeps a cache of its own in the driver's, which would hide the compilation.
    settings = {"GOKERN_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1", "GOKERN_DEVICE": device_name(bench.device)}
    # -P keeps a folder named gokern in the working directory from hiding the package.
    command = [sys.executable, "-P", "-c", script]
    child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    if child.returncode:
        raise RuntimeError(f"the new process failed:\n{child.stderr}")
    return json.loads(child.stdout)
