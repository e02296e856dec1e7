from functools import partial
from unittest import mock

import pytest
import torch

from fairseq_ext import cli
from fairseq_ext.evaluate import gpu_trials
from fairseq_ext.transformer.frozen import JoinedKernels
from tests.gpu.card import on_gpu
from tests.support import ext_error


@pytest.fixture
def doctor(monkeypatch, capsys):
    """The exit status and the table's rows, for tiny models."""
    monkeypatch.setattr(gpu_trials, "Sizes", partial(gpu_trials.Sizes, 1, 32, 21, 1, 16, 1))

    def run():
        with on_gpu():
            status = cli.main(["doctor", "--gpu"])
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        return status, [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[1:]]

    return run


@pytest.mark.slow
def test_every_path_is_checked_in_every_precision(doctor):
    status, rows = doctor()
    assert status == 0 and {row[-1] for row in rows} == {"ok"}
    assert len(rows) == 3 * 9 + 1 and {row[1] for row in rows} == {"float32", "float16", "bfloat16"}


@pytest.mark.slow
def test_a_path_that_disagrees_is_an_error(doctor, fallbacks, monkeypatch):
    monkeypatch.setattr(gpu_trials, "TOLERANCES", {torch.float32: 5e-3})
    right = JoinedKernels.linear
    with mock.patch.object(JoinedKernels, "linear", lambda *args: 2 * right(*args)):
        status, rows = doctor()
    assert status == 1 and [row[0] for row in rows if row[-1] == "ok"] == [
        "token loss",
        "CTC posteriors",
    ]
    fallbacks.clear()


def test_without_a_card_it_says_so():
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        assert "no GPU" in ext_error("doctor", "--gpu")
