"""Runs each notebook of docs/notebooks in a process of its own, with the GPU hidden and with it.

If GOKERN_TEST_OUTPUTS names a folder, each notebook's text, tables and pictures are written there.
"""

import base64
import importlib.util
import json
import os
import pathlib

import pytest

from tools import run_notebooks
from tools.run_notebooks import NOTEBOOKS, SKIPPED

each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


def transcript(cells):
    return "".join(f"--- cell {number}\n{run_notebooks.text_of(cell)}" for number, cell in enumerate(cells, 1))


def shown(cell):
    return [output["data"] for output in cell["outputs"] if "data" in output]


def save(cells, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "output.txt").write_text(transcript(cells), "utf-8")
    for number, cell in enumerate(cells, 1):
        for index, data in enumerate(shown(cell), 1):
            path = folder / f"cell-{number:02}-{index}"
            if "image/png" in data:
                path.with_suffix(".png").write_bytes(base64.b64decode(data["image/png"]))
            if html := "".join(data.get("text/html", ())):
                path.with_suffix(".html").write_text(f'<meta charset="utf-8">\n{html}', "utf-8")


def test_there_are_notebooks():
    assert NOTEBOOKS


@each_notebook
def test_stored_outputs_are_of_one_whole_run_on_a_gpu(notebook):
    cells = run_notebooks.code_cells(json.loads(notebook.read_text("utf-8")))
    counts = [cell["execution_count"] for cell in cells]
    assert counts == list(range(1, len(cells) + 1)) or not any(counts + [cell["outputs"] for cell in cells])
    assert SKIPPED not in transcript(cells)


def test_outputs_are_stored_in_place_unless_a_cell_fails(tmp_path):
    pytest.importorskip("IPython")
    good, bad = tmp_path / "good one.ipynb", tmp_path / "bad.ipynb"
    for path, source in (good, "print('µ')\nprint(2)\n6 * 7"), (bad, "1 / 0"):
        path.write_text(json.dumps({"cells": [{"cell_type": "code", "source": [source], "outputs": []}]}))
    before = bad.read_text()
    assert run_notebooks.main([str(good), str(bad)]) == 1
    assert bad.read_text() == before
    assert json.loads(good.read_text("utf-8"))["cells"][0]["outputs"] == [
        {"name": "stdout", "output_type": "stream", "text": ["µ\n", "2\n"]},
        {"data": {"text/plain": ["42"]}, "execution_count": 1, "metadata": {}, "output_type": "execute_result"},
    ]


@each_notebook
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
def test_runs_to_the_end(request, notebook, device):
    for name in ("IPython", "matplotlib", "torch"):
        if importlib.util.find_spec(name) is None:
            (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(f"needs {name}")
    cells = run_notebooks.code_cells(run_notebooks.run(notebook, hide_gpu=device == "cpu"))
    if folder := os.environ.get("GOKERN_TEST_OUTPUTS"):
        save(cells, pathlib.Path(folder, device, notebook.stem))
    skipped = [line for line in transcript(cells).split("\n") if SKIPPED in line]
    assert all(device == "cpu" and line.startswith("Timing") for line in skipped), transcript(cells)
    for cell in cells:
        source = "".join(cell["source"])
        pictures, wanted = sum("image/png" in data for data in shown(cell)), source.count("plt.show()")
        assert pictures == wanted or (pictures == 0 and SKIPPED in run_notebooks.text_of(cell)), source
