"""A wrapped model trains and answers on a GPU as it does on the CPU."""

import pytest
from fairseq import utils

from fairseq_ext.gpu.guard import relative_difference
from tests.chat import import_chat, save_tiny
from tests.gpu.card import on_gpu
from tests.gpu.test_training import update
from tests.support import ext_json
from tests.unlikelihood.chat.test_chat import build


@pytest.mark.parametrize(("kind", "rank"), [("llama", 2), ("gemma2", 0)])
def test_loss_and_gradients_equal_the_cpus(tmp_path, monkeypatch, kind, rank):
    monkeypatch.setattr("fairseq_ext.ops.loops.structured_spans", lambda _: ())  # It is all signs.
    data = import_chat(save_tiny(tmp_path / "model", kind), tmp_path)
    flags = ["--lora-rank", rank, "--ul-seq-rate", 1, "--ul-joint", "--quotations", 1]
    if rank:
        flags += ["--lora-last-blocks", 1, "--checkpoint-activations", "--ul-unmarked-rows", 1]
        flags += ["--ul-true-kl-weight", 1]
    flags += ["--plain-gpu"]  # The Triton loss has tests of its own, and is slow to simulate.
    model, criterion, sample, _ = build(data, *flags)
    cpu_log, cpu_size, cpu_gradient = update(model, criterion, sample)
    with on_gpu():
        log, size, gradient = update(model.cuda(), criterion, utils.move_to_cuda(sample))
    assert (log, size) == (pytest.approx(cpu_log, rel=1e-3, abs=1e-4), cpu_size)
    assert log["seq_loss"] > 0 and relative_difference(gradient, cpu_gradient) < 1e-3


@pytest.mark.parametrize(("folder", "model"), [("chat", None), ("prepared", "teacher")])
def test_the_table_equals_the_cpus(request, folder, model):
    data = request.getfixturevalue(folder)
    path = request.getfixturevalue(model) if model else data / "model.pt"
    flags = ["--path", path, "--continuation-length", 5, "--prefixes", 3, "--rival", "beam:2"]
    flags += ["--frames", 1, "--rival", "temperature:0.7"]
    flags += ["--rival", "top-k:3+repetition_penalty:1.2+block-own:2"]
    flags += ["--rival", "greedy+dry:0.8+presence_penalty:1.5"]
    expected = ext_json("evaluate-lm", data, *flags, "--cpu")["rows"]
    with on_gpu():
        found = ext_json("evaluate-lm", data, *flags)["rows"]
    assert [row["continuations"] for row in found] == [row["continuations"] for row in expected]
    assert found[1]["ppl"] == pytest.approx(expected[1]["ppl"], rel=1e-3)
