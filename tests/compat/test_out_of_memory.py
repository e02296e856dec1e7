"""A card on which only a few rows fit. The error is mocked; all else is a real training."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from fairseq.tasks import FairseqTask

from fairseq_ext import InputError
from fairseq_ext.generate import generation, scoring
from fairseq_ext.memory import in_halves
from fairseq_ext.runtime.batching import in_batches
from fairseq_ext.training.criterion import BaseCriterion
from tests.chat import CHAT
from tests.support import LM, STUDENT, TEACHER, ext_error, ext_json, train, weights

SGD = ["--optimizer", "sgd", "--lr", 0.1]


def shortage():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@contextmanager
def room_for(rows):
    """In training the error comes in the backward pass, and leaves a part of the gradient."""
    stock = BaseCriterion.forward

    def forward(self, model, sample, reduce=True):
        loss, size, log = stock(self, model, sample, reduce)
        if len(sample["target"]) > rows:
            if loss.requires_grad:
                loss.backward()
            raise shortage()
        return loss, size, log

    with mock.patch.object(BaseCriterion, "forward", forward):
        yield


def setting(request, name):
    get = request.getfixturevalue
    if name == "language model":
        return get("tales"), [*LM, "--tokens-per-sample", 60, "--criterion", "unlikelihood_token"]
    if name == "translator":
        return get("prepared"), [*TEACHER, "--criterion", "unlikelihood_token"]
    if name == "student":
        bleu = ["--eval-bleu", "--nat-spare-copies", 0.5]
        return get("aligned"), [*STUDENT, "--teacher", get("teacher"), *bleu]
    return get("chat"), [*CHAT, "--lora-rank", 2, "--batch-size", 5]


@pytest.mark.parametrize("name", ["language model", "translator", "student", "chat"])
def test_micro_batches_learn_and_validate_as_the_whole_batch_does(request, tmp_path, name):
    data, flags = setting(request, name)
    whole = train(data, tmp_path / "whole", *flags, *SGD, updates=3)
    with room_for(rows=2):
        split = train(data, tmp_path / "split", *flags, *SGD, updates=3)
    torch.testing.assert_close(weights(split.path), weights(whole.path), atol=1e-5, rtol=1e-4)
    for key in ("num_updates", "bsz", "wpb", "loss"):
        assert split.train[-1][key] == pytest.approx(whole.train[-1][key], abs=2e-3)
    for key in ("loss", "wpb", "bleu"):
        assert split.valid[-1].get(key) == pytest.approx(whole.valid[-1].get(key), abs=2e-3)


@pytest.mark.parametrize("name", ["student", "chat"])
def test_training_stops_if_not_even_one_row_fits(request, tmp_path, name):
    data, flags = setting(request, name)
    with room_for(rows=0), pytest.raises(InputError, match="not even one row"):
        train(data, tmp_path, *flags, "--max-epoch", 3)


def test_a_failed_optimizer_step_is_not_taken_again(request, tmp_path):
    data, flags = setting(request, "language model")
    with (
        mock.patch.object(FairseqTask, "optimizer_step", side_effect=shortage()) as step,
        pytest.raises(torch.OutOfMemoryError),
    ):
        train(data, tmp_path, *flags)
    assert step.call_count == 1


def test_answers_and_scores_are_the_same_in_smaller_batches(chat):
    command = ["evaluate-lm", chat, "--path", chat / "model.pt", "--continuation-length", 9]
    command += ["--frames", 0, "--cpu"]

    def limited(module, rows):
        stock = module.padded

        def padded(batch, *args, **kwargs):
            if len(batch) > rows:
                raise shortage()
            return stock(batch, *args, **kwargs)

        return mock.patch.object(module, "padded", padded)

    whole = ext_json(*command)["rows"][-1]
    with limited(generation, 2), limited(scoring, 2):
        split = ext_json(*command)["rows"][-1]
    assert split["continuations"] == whole["continuations"]
    assert split["ppl"] == pytest.approx(whole["ppl"], rel=1e-4)
    with limited(generation, 0):
        assert "ran out of memory" in ext_error(*command)


def test_a_teachers_search_goes_on_in_smaller_batches():
    def translate(rows):
        if len(rows) > 2:
            raise RuntimeError("CUDA failed with error out of memory")
        return [sum(row) for row in rows]

    assert in_batches(translate, [[n, 2] for n in range(7)], 100) == list(range(2, 9))


def test_another_error_is_not_tried_again():
    work = mock.Mock(side_effect=RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError, match="shapes differ"):
        in_halves(work, [1, 2, 3])
    assert work.call_count == 1
