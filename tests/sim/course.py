"""A launch of each kernel of the course. Run as a program, it makes them on the GPU, for Nsight Compute to count."""

import functools
import json
import re
from pathlib import Path

import numpy as np

import gokern as gk

NOTEBOOKS = sorted((Path(__file__).parents[2] / "docs" / "notebooks").glob("*.ipynb"))
WRONG = {"unguarded", "reverse_racing"}  # on purpose


@functools.cache
def sources():
    """Return, by each kernel's name, the cell that defines it."""
    cells = ["".join(cell["source"]) for path in NOTEBOOKS for cell in json.loads(path.read_text("utf-8"))["cells"]]
    cells = [cell.removeprefix("%%cuda") for cell in cells if cell.startswith("%%cuda")]
    return {name: cell for cell in cells for name in re.findall(r"__global__ void (\w+)", cell)}


def launches():
    """Return the grid, block, arguments and shared memory, by kernel. The last argument is the result."""
    rng, n = np.random.default_rng(0), 65_539
    x, y = 1 + rng.random((2, n), np.float32)
    row = -(-n // 256), 256, (n, x, np.zeros_like(x))
    square = (8, 8), (32, 32), (256, x[: 256**2], np.zeros(256**2, np.float32))
    image = rng.integers(0, 256, (203, 301, 3), np.uint8)
    product = 64, 64, 64, *rng.integers(0, 8, (2, 64**2)).astype(np.float32), np.zeros(64**2, np.float32)
    return {
        "saxpy": (*row[:2], (n, 1.7, x, y, np.zeros_like(x))),
        "gray": ((10, 26), (32, 8), (203, 301, image, np.zeros((203, 301), np.uint8))),
        "blur_naive": row,
        "blur_shared": (*row, 4 * 258),
        "blur_wide": (-(-n // 1024), *row[1:]),
        "newton": row,
        "guarded": row,
        "reverse": (1, 256, (x, np.zeros_like(x))),
        "transpose_strided": square,
        "transpose_tiled<32>": square,
        "transpose_tiled<33>": square,
        "naive": ((4, 4), (16, 16), product),
        "tiled": ((2, 2), 256, product),
    }


def kernel(name, *options):
    return gk.Kernel(sources()[name.partition("<")[0]], name, options)


if __name__ == "__main__":
    for name, launch in launches().items():
        kernel(name)(*launch, device="cuda")
