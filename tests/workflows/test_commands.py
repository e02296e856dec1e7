"""What `cure` and `make-student` share: the record of stages, and running a training."""

import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch

from fairseq_ext import InputError
from fairseq_ext.files.staging import staged
from fairseq_ext.hf.commands import ImportHfSettings
from fairseq_ext.shell import shell_line
from fairseq_ext.workflows import commands as pipeline
from fairseq_ext.workflows import training
from fairseq_ext.workflows.command_line import Place
from fairseq_ext.workflows.commands import Inputs
from fairseq_ext.workflows.training_flags import TrainingFlags
from tests.support import LM, PLUGIN, train, train_flags, weights, write_lines
from tests.workflows.stand_ins import do_nothing, settings_of


def test_what_the_user_puts_into_a_begun_folder_is_never_moved(tmp_path):
    def run(*names):
        with pipeline.working_in(tmp_path, "job", ("data", "model", "model.json")) as commands:
            for name in names:
                commands.create(name, do_nothing, settings_of(name), Inputs())

    run("data")
    write_lines(tmp_path / "model/mine.txt", ["Mine."])
    with pytest.raises(InputError, match="model already exists"):
        run()
    (tmp_path / "model").rename(tmp_path / "mine")
    run("model")
    write_lines(tmp_path / "model.json", ["Mine."])
    with pytest.raises(InputError, match=r"model\.json already exists"):
        run("model.json")


def test_a_stage_in_a_record_of_format_1_is_not_redone(tmp_path):
    """The key is the one that release 8532c1a stored for this command."""
    key = "4cf4b41b6f1d2bfeb1a9c9c5b955bdc984132b71a3d646ce46cbed6b48ec6321"
    write_lines(tmp_path / "job.json", [json.dumps({"data": {"key": key, "done": "1"}})])
    (tmp_path / "data").mkdir()
    for model in ("models/tiny", "./models/tiny/"):
        settings = ImportHfSettings(Place(model), out=tmp_path / "data")
        with pipeline.working_in(tmp_path, "job", ["data"]) as commands:
            commands.create("data", do_nothing, settings, Inputs(contents="abc"))
    assert not (tmp_path / "data.old1").exists()


def test_only_flags_that_can_change_the_last_checkpoint_count():
    def essentials(given):
        own = [*LM, "--finetune-from-model", Path(f"model{len(given)}.pt"), "--lr", 1]
        return TrainingFlags(own, given.split()).essentials()

    usual = essentials("--seed 1")
    for given in (
        "--log-interval 5",
        "--lr=1.0 --num-workers 3",
        "--save-interval-updates 5",
        "--cpu",
    ):
        assert essentials(given) == usual
    for given in ("--lr 2", "--seed 2", "--update-freq 2", "--decoder-layers 2"):
        assert essentials(given) != usual
    assert essentials("--patience 2") != essentials("--patience 2 --validate-interval 3")


def test_even_fairseqs_default_folder_cannot_replace_the_workflows():
    with pytest.raises(InputError, match="cannot set --save-dir"):
        TrainingFlags(LM, ["--save-dir", "checkpoints"])


def test_a_begun_training_does_not_go_on_with_another_batch(language_model):
    TrainingFlags([*LM, "--max-tokens", 600, "--distributed-world-size", 1], []).check_resuming(
        language_model
    )
    flags = TrainingFlags([*LM, "--max-tokens", 600, "--distributed-world-size", 8], [])
    with pytest.raises(InputError, match="began with --distributed-world-size 1"):
        flags.check_resuming(language_model)


@pytest.mark.parametrize(
    "word", ["a b", "it's", "\x1b]0;title\x07", "two\nlines\\", "é\x9b2J'", ""]
)
def test_a_printed_command_can_be_pasted_and_holds_no_control_character(word, tmp_path, capsys):
    line = shell_line(["printf", "%s", word])
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).decode() == word
    with pipeline.working_in(tmp_path, "job", ()) as commands:
        commands.create("out", do_nothing, settings_of("printf", "%s", word), Inputs())
    assert capsys.readouterr().err == f"\n$ fairseq-ext {line}\n"


def test_the_draft_of_a_killed_run_goes_when_the_file_is_written(tmp_path):
    for name in (".report.json-partial-0123abcd", ".other-partial-0123abcd"):
        write_lines(tmp_path / name, ["half"])
    with staged(tmp_path / "report.json") as draft:
        draft.write_text("whole")
    assert sorted(os.listdir(tmp_path)) == [".other-partial-0123abcd", "report.json"]


@pytest.mark.slow
def test_a_training_saves_by_time_and_at_ctrl_c_and_goes_on_unchanged(tales, tmp_path, monkeypatch):
    flags = [*LM, "--tokens-per-sample", 60, "--dropout", 0.1, "--save-interval", 10**6]
    flags += ["--disable-validation", "--criterion", "unlikelihood_token"]
    out = tmp_path / "stopped"
    log = tmp_path / "stopped/train.log"
    words = [*train_flags(tales, out, 10**6), *flags, "--user-dir", PLUGIN, "--cpu"]

    def interrupt_after_a_timed_save():
        while not (log.exists() and "Saved checkpoint" in log.read_text()):
            time.sleep(0.05)
        training.SAVE_SECONDS = 10**6
        seen = log.read_text().count("train_inner")
        while log.read_text().count("train_inner") < seen + 5:
            time.sleep(0.05)
        before_stopping.append(log.read_text().count("train_inner"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before_stopping = []
    monkeypatch.setattr(training, "SAVE_SECONDS", 0.5)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_after_a_timed_save, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            training.train([*map(str, words), *training.LOG_FLAGS], 10**6, log)
    finally:
        signal.signal(signal.SIGINT, handler)
    saved = torch.load(out / "checkpoint_last.pt")["optimizer_history"][-1]["num_updates"]
    assert saved >= before_stopping[0] and not (out / "save_now").exists()

    runs = [
        train(tales, tmp_path / name, *flags, updates=saved + 3) for name in ("stopped", "whole")
    ]
    torch.testing.assert_close(weights(runs[0].path), weights(runs[1].path))
