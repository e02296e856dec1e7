"""`doctor --gpu`."""

from unittest import mock

import pytest
import torch

from fairseq_ext import cli
from fairseq_ext.evaluate import gpu_trials
from fairseq_ext.transformer.kernels import JoinedKernels
from tests.gpu.card import on_gpu
from tests.support import ext_error


def cells_of(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


@pytest.fixture
def doctor(monkeypatch, capsys):
    """The exit status and the table's rows, for tiny models."""
    tiny = gpu_trials.Sizes(layers=1, width=32, words=21, batch=1, time=16, rounds=1)
    monkeypatch.setattr(gpu_trials, "Sizes", lambda: tiny)

    def run():
        with on_gpu():
            status = cli.main(["doctor", "--gpu"])
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        headings = cells_of(lines[0])
        rows = [dict(zip(headings, cells_of(line), strict=True)) for line in lines[1:]]
        return status, rows

    return run


@pytest.mark.slow
def test_every_path_is_checked_in_every_precision(doctor):
    status, rows = doctor()
    assert status == 0
    assert {row["result"] for row in rows} == {"ok"}
    assert len(rows) == 3 * 9 + 1
    assert {row["precision"] for row in rows} == {"float32", "float16", "bfloat16"}


@pytest.mark.slow
def test_a_path_that_disagrees_is_an_error(doctor, fallbacks, monkeypatch):
    monkeypatch.setattr(gpu_trials, "TOLERANCES", {torch.float32: 5e-3})
    right = JoinedKernels.linear
    with mock.patch.object(JoinedKernels, "linear", lambda *args: 2 * right(*args)):
        status, rows = doctor()
    assert status == 1
    passed = [row["fast path"] for row in rows if row["result"] == "ok"]
    assert passed == ["token loss", "CTC posteriors"]
    fallbacks.clear()


def test_without_a_card_it_says_so():
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        assert "no GPU" in ext_error("doctor", "--gpu")
