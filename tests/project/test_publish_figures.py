"""The tool that writes the manual's figures."""

import re

import pytest

from gokern.bench._suite import FAMILIES
from tools.publish_figures import PAGE, published

TEXT = """Before
<!-- measured: cases matmul /linear/ -->
old
<!-- end -->
<!-- measured: mean matmul conv -->
kept
<!-- end -->
<!-- measured: worst matmul -->
<!-- end -->
"""


def run(gpu="NVIDIA H100 80GB HBM3", correct=True):
    def result(title, ratio, **more):
        ratios = [{"case": title, "gokern_us": 1458.2, "peer": "torch", "ratio": ratio}]
        return {"family": "matmul", "title": title, "correct": correct, "ratios": ratios} | more

    report = {"rows": [{}, {"limited_by": "arithmetic", "tflop_per_s": 754.04}]}
    return {"machine": {"gpus": [{"name": gpu}]}, "results": [result("linear", 2.0, report=report), result("dot", 0.5)]}


def test_only_the_families_of_the_run_are_rewritten():
    page = published(TEXT, run())
    cases, mean, worst = page.split("<!-- end -->")[:3]
    assert cases.endswith("|---|\n| linear | 1,458 | 754 TFLOP/s | torch | 2.00 |\n") and "old" not in cases
    assert mean.endswith("kept\n")
    assert "Over 2 cases, the geometric mean is 1.00×" in worst and worst.index("| dot") < worst.index("| linear")
    assert published(page, run()) == page


@pytest.mark.parametrize(("bad", "message"), [(run(gpu="H200"), "not from an H100"), (run(correct=False), "wrong")])
def test_a_run_that_is_not_fit_is_refused(bad, message):
    with pytest.raises(ValueError, match=message):
        published(TEXT, bad)


def test_the_page_names_families_that_exist():
    named = re.findall(r"<!-- measured: (?:cases|mean|worst) ([\w -]+?)(?: /.*/)? -->", PAGE.read_text("utf-8"))
    assert len(named) == PAGE.read_text("utf-8").count("<!-- measured") > 0
    assert set(" ".join(named).split()) <= set(FAMILIES)
