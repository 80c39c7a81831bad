"""Kernels that are compiled before a call needs them: in the background, and by the command line."""

import contextlib
import os
import pathlib
from unittest import mock

import numpy as np
import pytest

import gokern as gk
from gokern.__main__ import main
from gokern._runtime import _ahead, _library
from support.standin import Child, isolated, on_both


def linear_of(rows):
    x, weight = (gk.asarray(np.zeros((each, 1024), "float16"), device="cuda") for each in (rows, 1024))
    gk.linear(x, weight)


def entries():
    return len(list(pathlib.Path(os.environ["GOKERN_CACHE_DIR"]).glob("*.bin")))


@isolated(GOKERN_COMPILE_AHEAD=1)
def test_after_one_length_no_other_compiles(driver):
    linear_of(7)
    _ahead.wait()
    compiled = driver.compilations
    assert compiled == entries() > 10  # and so none twice
    for rows in range(1, 2048, 37):
        linear_of(rows)
    _ahead.wait()
    assert driver.compilations == compiled


@isolated(GOKERN_COMPILE_AHEAD="")
def test_a_plain_call_compiles_only_its_own_kernel(driver):
    linear_of(7)
    _ahead.wait()
    assert driver.compilations <= 2


@isolated(GOKERN_COMPILE_AHEAD=1)
def test_nothing_is_compiled_ahead_during_a_benchmark(driver):
    with _ahead.suspended():
        _ahead.switch(wanted=True)
        linear_of(7)
        _ahead.wait()
    assert driver.compilations <= 2


def test_ctrl_c_does_not_end_the_wait_at_exit(monkeypatch):
    waits = mock.Mock(side_effect=[KeyboardInterrupt, None])
    monkeypatch.setattr(_ahead, "wait", waits)
    _library.core()
    _ahead._stop()
    assert waits.call_count == 2


def leave_at_once(driver):
    linear_of(7)


@on_both
def test_a_process_may_end_while_it_compiles_ahead(request, tmp_path, real):
    Child(request, leave_at_once, real=real, env={"GOKERN_COMPILE_AHEAD": 1, "GOKERN_CACHE_DIR": tmp_path}).result()
    assert {path.suffix for path in tmp_path.iterdir()} == {".bin"}


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("GOKERN_COMPILE_AHEAD", "yes")
    with pytest.raises(ValueError, match="GOKERN_COMPILE_AHEAD is 'yes', but must be 0, 1 or empty"):
        _ahead.switch(wanted=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from decoder.models import make  # which the children need not import

    path = tmp_path_factory.mktemp("a model")
    make(max_position_embeddings=2048).half().save_pretrained(path)
    return str(path)


def compilations_of_generating(driver, folder, fill):
    if fill:
        with contextlib.redirect_stdout(None):
            assert main(["cache", "--fill", folder, "--gpu", "H100"]) == 0
    decoder = gk.Decoder.load(folder, device="cuda")
    if not fill:
        decoder.generate([[1]], max_new_tokens=2)
        _ahead.wait()
    before = driver.compilations
    for lengths in [5], [300], [1500], [9, 40, 7], [20] * 70:
        decoder.generate([np.ones(length, int).tolist() for length in lengths], max_new_tokens=2)
    return before, driver.compilations - before


@pytest.mark.parametrize("fill", [False, True])
def test_the_decoder_finds_its_kernels_compiled(request, folder, fill):
    env = {"GOKERN_COMPILE_AHEAD": "0" if fill else ""}
    before, during = Child(request, compilations_of_generating, env=env, folder=folder, fill=fill).result()
    assert before > 20
    assert during == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--fill", "nowhere", "--gpu", "H100"], "there is no nowhere/config.json"), (["--gpu", "T4"], "go with --fill")],
)
def test_filling_refuses_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(["cache", *arguments])
    assert message in capsys.readouterr().err
