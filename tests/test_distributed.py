"""Two real processes on loopback, and runs that are stopped and resumed."""

import json
import re
import shlex
import shutil
import socket
import sys

import pytest
import torch
from fairseq.distributed import ModuleProxyWrapper
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from tests.chat import CHAT
from tests.support import (
    EOS,
    LM,
    PLUGIN,
    STUDENT,
    TEACHER,
    batch,
    build,
    padded,
    random_rows,
    train,
    train_flags,
    used_parameters,
    weights,
    write_lines,
)

pytestmark = pytest.mark.slow

TOKEN = [*LM, "--tokens-per-sample", 60, "--criterion", "unlikelihood_token"]
SEQ = [*TOKEN, "--criterion", "unlikelihood_seq", "--ul-ngram", 1]
SEQ += ["--ul-prefix-length", 5, "--ul-continuation-length", 20]
TUNE = [*STUDENT, "--criterion", "nat_finetune"]
RUNS = {"token": TOKEN, "seq": SEQ, "nat": STUDENT, "tune": TUNE}
SGD = ["--optimizer", "sgd", "--lr", 0.1, "--required-batch-size-multiple", 1]


def data_and_flags(request, name):
    if RUNS[name] in (TOKEN, SEQ):
        return request.getfixturevalue("tales"), RUNS[name]
    flags = [*RUNS[name], "--teacher", request.getfixturevalue("teacher")]
    if name == "tune":
        flags += ["--finetune-from-model", request.getfixturevalue("student")]
    return request.getfixturevalue("aligned"), flags


def two_ranks(shell, data, out, *flags, program="fairseq-train"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program, *train_flags(data, out, 1000), "--user-dir", PLUGIN, "--num-workers", 1]
    command += [*flags, "--log-format", "json", "--log-file", f"{out}.log"]
    command += ["--cpu", "--ddp-backend", "legacy_ddp", "--distributed-backend", "gloo"]
    command += ["--distributed-world-size", 2, "--distributed-no-spawn"]
    command += ["--distributed-init-method", f"tcp://127.0.0.1:{port}", "--distributed-rank"]
    line = shlex.join(map(str, ["timeout", 240, *command]))
    shell(f"{line} 0 & {line} 1; wait $!", out.parent)
    return out / "checkpoint_last.pt"


def assert_same_epochs(two, one):
    """The two ranks logged the updates, the batch and the loss of the one process."""
    log = two.parent.with_suffix(".log").read_text()
    epochs = [json.loads(line) for line in re.findall(r'\{.*"train_loss".*\}', log)]
    for ours, theirs in zip(epochs, one.train, strict=True):
        for key in ("num_updates", "bsz", "wpb", "loss"):
            assert float(ours[f"train_{key}"]) == pytest.approx(float(theirs[key]), abs=2e-3), key


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_resume_and_match_one_process(request, shell, tmp_path, name):
    data, flags = data_and_flags(request, name)
    if name == "tune":  # The ranks draw samples as usual, but those do not move the weights.
        flags = [*flags, "--nat-rl-scale", 0]
    # 7 batches an epoch, so in every second update one rank ends on a dummy batch.
    batch_size = 30 if name in ("token", "seq") else 80
    flags = [*flags, *SGD, "--max-tokens", 99999, "--batch-size", batch_size]
    out = tmp_path / "two"
    two_ranks(shell, data, out, *flags, "--update-freq", 2, "--max-epoch", 1)
    # Once, the ranks start cold and so get the plugin from --user-dir alone.
    program = shutil.which("fairseq-train") if name == "nat" else "fairseq-train"
    two = two_ranks(shell, data, out, *flags, "--update-freq", 2, "--max-epoch", 2, program=program)
    one = train(data, tmp_path / "one", *flags, "--update-freq", 4, updates=4)
    assert [log["num_updates"] for log in one.train] == [2, 4]
    assert_same_epochs(two, one)
    torch.testing.assert_close(weights(two), weights(one.path), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_that_share_each_batch_match_one_process(request, shell, tmp_path, name):
    data, flags = data_and_flags(request, name)
    if name == "tune":
        flags = [*flags, "--nat-rl-scale", 0]
    flags = [*flags, *SGD, "--max-tokens", 2000, "--max-epoch", 1, "--num-workers", 0]
    two = two_ranks(shell, data, tmp_path / "two", *flags, "--share-batches")
    one = train(data, tmp_path / "one", *flags, updates=1000)
    assert one.train[0]["num_updates"] > 2
    assert_same_epochs(two, one)
    torch.testing.assert_close(weights(two), weights(one.path), atol=1e-5, rtol=1e-4)


def test_a_rank_without_a_row_of_a_shared_batch_adds_nothing(shell, tales, tmp_path):
    flags = [*TOKEN, *SGD, "--batch-size", 1, "--max-update", 3, "--num-workers", 0]
    two = two_ranks(shell, tales, tmp_path / "two", *flags, "--share-batches")
    one = train(tales, tmp_path / "one", *flags)
    assert_same_epochs(two, one)
    torch.testing.assert_close(weights(two), weights(one.path), atol=1e-5, rtol=1e-4)


def test_a_run_goes_on_within_an_epoch_on_another_number_of_ranks(shell, tales, tmp_path):
    flags = [*TOKEN, *SGD, "--batch-size", 8, "--disable-validation", "--num-workers", 0]
    out = tmp_path / "moved"
    train(tales, out, *flags, "--update-freq", 2, updates=2)
    two_ranks(shell, tales, out, *flags, "--max-update", 4)
    two_ranks(shell, tales, out, *flags, "--max-update", 6, "--update-freq", 2, "--share-batches")
    moved = train(tales, out, *flags, "--update-freq", 2, updates=8)
    whole = train(tales, tmp_path / "whole", *flags, "--update-freq", 2, updates=8)
    assert len(whole.train) == 1
    torch.testing.assert_close(weights(moved.path), weights(whole.path), atol=1e-5, rtol=1e-4)


SHORT_OF_MEMORY = """
import torch
from fairseq_ext.training.criterion import BaseCriterion
from fairseq_cli.train import cli_main

def forward(self, model, sample, reduce=True, stock=BaseCriterion.forward):
    if torch.distributed.get_rank() == 1 and len(sample["target"]) > 9:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return stock(self, model, sample, reduce)

BaseCriterion.forward = forward
cli_main()
"""


def test_one_rank_that_is_short_of_memory_changes_nothing(shell, tales, tmp_path):
    program = write_lines(tmp_path / "train", [f"#!{sys.executable}", SHORT_OF_MEMORY])
    program.chmod(0o755)
    # 7 batches, so that the rank that is short of memory ends on a dummy batch.
    flags = [*TOKEN, *SGD, "--max-tokens", 99999, "--batch-size", 30, "--max-epoch", 1]
    two = two_ranks(shell, tales, tmp_path / "two", *flags, program=program)
    one = train(tales, tmp_path / "one", *flags, "--update-freq", 2, updates=4)
    torch.testing.assert_close(weights(two), weights(one.path), atol=1e-5, rtol=1e-4)


def test_two_ranks_answer_their_own_prompts_and_match_one_process(shell, chat, tmp_path):
    # Three batches, so that one rank has a dummy batch in every second update.
    flags = [*CHAT, *SGD, "--lora-rank", 2, "--quotations", 1, "--sampled-opening", 0]
    flags += ["--lora-last-blocks", 1, "--checkpoint-activations"]
    two = two_ranks(shell, chat, tmp_path / "two", *flags, "--update-freq", 2, "--max-epoch", 1)
    one = train(chat, tmp_path / "one", *flags, "--update-freq", 3, updates=2)
    assert one.train[-1]["seq_loss"] > 0
    torch.testing.assert_close(weights(two), weights(one.path), atol=1e-5, rtol=1e-4)


def test_two_ranks_stop_together_when_answers_have_no_loop(shell, chat, tmp_path):
    # Neither rank has so many answers alone. They are too short to loop.
    flags = [*CHAT, *SGD, "--lora-rank", 2, "--stop-after-clean", 9, "--quotations", 0.5]
    saved = torch.load(two_ranks(shell, chat, tmp_path, *flags))
    assert saved["optimizer_history"][-1]["num_updates"] == 1


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_matches_an_unbroken_one(request, tmp_path, name):
    data, flags = data_and_flags(request, name)
    flags = [*flags, "--dropout", 0.1, "--fast-cpu"]
    flags += ["--max-tokens", 99999, "--batch-size", 96]  # The break is within epoch 2 or 3.
    train(data, tmp_path / "broken", *flags, updates=8)
    runs = (train(data, tmp_path / run, *flags, updates=14) for run in ("broken", "whole"))
    torch.testing.assert_close(*(weights(run.path) for run in runs), atol=0, rtol=0)


@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize(
    "flags",
    [
        TOKEN,
        [*SEQ, "--ul-seq-rate", 1, "--ul-joint"],
        SEQ,
        STUDENT,
        [*STUDENT, "--nat-glancing", 0.5, "--nat-rich-inputs", "--nat-spare-copies", 0.5],
        TUNE,
        [*TUNE, "--nat-no-kd", "--nat-no-bp"],
        [*TUNE, "--nat-no-kd", "--nat-no-rl"],
    ],
)
def test_torch_ddp_reduces_every_gradient(tmp_path, flags, find_unused):
    model, criterion = build(*flags, teacher=build(*TEACHER)[0].eval().requires_grad_(False))
    rows = random_rows([9, 7], end=[EOS])
    sample = batch(rows, rows if "translation_distill" in flags else None)
    sample["fertilities"] = padded([[1] * len(row) for row in rows], left=True, value=0)
    reduced = []

    def count(_, bucket):
        reduced.extend(bucket.parameters())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        wrapped = DistributedDataParallel(model, find_unused_parameters=find_unused)
        wrapped.register_comm_hook(None, count)
        for seed in range(4):
            torch.manual_seed(seed)
            criterion(ModuleProxyWrapper(wrapped), sample)[0].backward()
    finally:
        distributed.destroy_process_group()
    assert len(reduced) == 4 * len(used_parameters(model))
