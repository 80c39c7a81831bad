"""A report's forms, and the progress bar."""

import csv
import dataclasses
import json
import subprocess
import sys
import types

import numpy as np
import pytest

from gokern import bench
from gokern._runtime import _progress

pytestmark = pytest.mark.usefixtures("brief")

HOSTILE = "_<b>$x_{$ & co</b>"
FNS = {"numpy": np.negative, HOSTILE: np.abs}


@pytest.fixture(scope="module")
def report():
    return bench.compare(FNS, np.ones(100), bytes=np.int64(1600), flops=100)


@pytest.fixture(scope="module")
def swept():
    return bench.sweep(FNS, np.ones, 2 ** np.arange(4, 12, 4), out=np.empty, bytes=lambda n: 16 * n, flops=lambda n: n)


def test_text(report):
    text = str(report)
    assert text.splitlines()[0].split()[:2] == ["name", "check"]
    assert "WRONG" in text
    assert f"[wrong] {HOSTILE}: 100 of 100 elements differ" in text
    assert "arithmetic not measured" in text


def test_a_name_with_a_comma_is_quoted_in_remarks():
    report = bench.compare({"first": np.negative, "add, then norm": np.abs, "fused": np.abs}, np.ones(4))
    assert '[wrong] "add, then norm", fused: ' in str(report)


def test_only_compare_asks_for_the_work():
    assert "bytes=" in str(bench.compare({"ones": lambda: np.ones(4)}))
    assert "bytes=" not in str(bench.gpu_time(lambda: np.ones(4)))


def test_html_escapes_labels(report):
    markup = dataclasses.replace(report, title=HOSTILE)._repr_html_()
    assert "_<b>" not in markup
    assert markup.count("_&lt;b&gt;$x_{$ &amp; co&lt;/b&gt;") >= 3


def test_json_and_csv(swept, tmp_path):
    assert swept.to_json(tmp_path / "report") == (tmp_path / "report").read_text()
    rows = json.loads(swept.to_json())["rows"]
    assert [(row["size"], row["bytes"], row["correct"]) for row in rows] == [
        (size, 16 * size, correct) for size in (16, 256) for correct in (True, False)
    ]
    assert rows[0]["gb_per_s"] == pytest.approx(256 / rows[0]["device_us"] / 1e3)
    table = list(csv.DictReader(swept.to_csv().splitlines()))
    assert [(row["name"], float(row["call_us"])) for row in table] == [(row["name"], row["call_us"]) for row in rows]


def test_pictures_draw(report, swept):
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    shapes = bench.sweep(FNS, np.ones, [(2, 3), (4, 5)])
    for picture in report.plot, report.roofline, swept.plot, swept.roofline, shapes.plot:
        figure = picture().figure
        figure.canvas.draw()
        pyplot.close(figure)
    with pytest.raises(ValueError, match="bytes= and flops="):
        shapes.roofline()


def test_a_missing_matplotlib_names_the_package(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        report.plot()


def test_progress_shows_on_a_terminal_only_and_is_wiped(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    bench.sweep(FNS, np.ones, [3, 4])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bench.sweep(FNS, np.ones, [3, 4])
    drawn = capsys.readouterr().err
    assert "] 1/2 4" in drawn
    assert drawn.endswith("\r\x1b[K")


def test_progress_in_a_notebook(monkeypatch):
    shown = []

    def display(bundle, **_):
        shown.append(bundle["text/html"])
        return types.SimpleNamespace(update=display)

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    bench.sweep(FNS, lambda size: np.ones(3), ["<"])
    assert shown == ['<progress value="0" max="1"></progress> 0/1 &lt;', ""]


def test_importing_is_cheap():
    script = "import sys, gokern.bench; print({'torch', 'matplotlib', 'IPython'} & set(sys.modules))"
    script += "; print(gokern._runtime._library._module)"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "set()\nNone\n"
