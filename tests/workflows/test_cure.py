import json
import re
import shutil
from unittest import mock

import pytest
import torch
import transformers
from filelock import FileLock

from fairseq_ext import InputError, cli
from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.evaluate.formats import RowRecord, TableRecord
from fairseq_ext.workflows import commands as pipeline
from fairseq_ext.workflows.cure.prompts import hold_out
from fairseq_ext.workflows.cure.summary import RIVALS, SERVING, CureTables, summarize_cure
from tests.chat import PAIRS, tiny_network, tiny_tokenizer, write_prompts
from tests.support import ext, ext_error, snapshot, stock, write_lines
from tests.workflows.stand_ins import printed_commands


def in_this_process(flags, *_):
    stock("train", *flags, "--num-workers", 0)


@pytest.fixture
def command(tiny_llama, tmp_path):
    sentences = write_lines(tmp_path / "sentences.txt", ["An owl sat."])
    flags = ["--max-update", 2, "--continuation-length", 10, "--sentences", sentences, "--cpu"]
    prompts = write_prompts(tmp_path / "log.jsonl")
    return ["cure", tiny_llama, prompts, "--out", tmp_path / "my cure", *flags]


@pytest.mark.slow
def test_a_cure_that_is_stopped_goes_on_and_redoes_only_what_has_changed(
    command, tmp_path, capsys, caplog
):
    caplog.set_level("INFO")

    def commands():
        return printed_commands(capsys)

    out = tmp_path / "my cure"
    with mock.patch.object(pipeline, "train", side_effect=KeyboardInterrupt):
        assert cli.main(list(map(str, command))) == 130
    assert commands()[0][1] == "import-hf"
    assert "Training will need about" in caplog.text and "This will take about" in caplog.text
    with mock.patch.object(pipeline, "train", in_this_process):
        output = ext(*command)
    assert [words[0] for words in commands()] == ["fairseq-train", *["fairseq-ext"] * 5]
    assert all(text in output for text in ("Answers that loop", "Perplexity", "Passages copied"))
    assert max(len(line) for line in output.splitlines() if str(out) not in line) <= 100
    cured = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    blocks = zip(cured.model.layers, tiny_network().model.layers, strict=True)
    are_kept = [torch.equal(new.mlp.up_proj.weight, old.mlp.up_proj.weight) for new, old in blocks]
    assert are_kept == [True, False]
    assert (out / "adapter/adapter_config.json").is_file() and (out / "report.html").is_file()

    stored = json.loads((out / "report.json").read_text())
    assert json.loads(json.dumps(TableRecord.from_json(stored).to_json())) == stored

    moved = shutil.move(out, tmp_path / "moved")
    command[4] = moved
    caplog.clear()
    assert ext(*command) == output.replace(str(out), str(moved)) and not commands()
    assert "This will take" not in caplog.text
    respelt = [f"{command[1]}/", *command[2:-1], "--train-flags=--log-interval 5 --batch-size=4"]
    ext("cure", *respelt)
    assert not commands()
    write_lines(tmp_path / "sentences.txt", ["A jay sat."])
    ext(*command)
    assert len(commands()) == 2 and "An owl" in (moved / "sentences.old1.html").read_text()


@pytest.mark.slow
def test_new_test_prompts_and_a_new_model_card_are_measured_without_training(command, tmp_path):
    model = command[1] = shutil.copytree(command[1], tmp_path / "model")
    test = write_lines(tmp_path / "test.txt", ["Why?"])
    with mock.patch.object(pipeline, "train", in_this_process):
        ext(*command, "--test", test)
    write_lines(test, ["How so?"])
    write_lines(model / "README.md", ["A tiny model."])
    with mock.patch.object(pipeline, "train", side_effect=AssertionError):
        ext(*command, "--test", test)
    assert "How so?" in (command[4] / "report.html").read_text()


@pytest.mark.slow
def test_a_labs_rule_reaches_the_training_which_is_redone_when_it_changes(
    command, tmp_path, capsys
):
    rule = [
        "from fairseq_ext.api import register_candidates",
        "register_candidates('cure-lab')(lambda found: found.tokens >= 0)",
    ]
    source = write_lines(tmp_path / "cure_lab" / "__init__.py", rule)
    command += ["--user-dir", source.parent, "--train-flags=--ul-candidates cure-lab"]
    with (
        mock.patch.object(pipeline.user_dir, "check_imports_plugin"),
        mock.patch.object(pipeline, "train", side_effect=in_this_process) as train,
    ):
        ext(*command)
        printed = [line for line in capsys.readouterr().err.splitlines() if line.startswith("$ ")]
        assert all(f"--user-dir {source.parent}" in line for line in printed[1:])
        ext(*command)
        assert train.call_count == 1
        write_lines(source, [*rule, "STRENGTH = 2"])
        train.side_effect = KeyboardInterrupt
        assert cli.main(list(map(str, command))) == 130


@pytest.mark.slow
def test_a_cure_of_all_the_weights_ends_with_its_report(command):
    with mock.patch.object(pipeline, "train", side_effect=in_this_process) as train:
        output = ext(*command, "--train-flags=--lora-rank 0")
    assert "Answers that loop" in output and "adapter" not in output
    assert (command[4] / "model/config.json").is_file() and not (command[4] / "adapter").exists()
    assert "--lr 2e-05" in " ".join(train.call_args.args[0])


@pytest.mark.parametrize("content", ['[{"prompt": "Why?"}]', '{"prompt": "Why?"}', "{}", "Why?"])
def test_a_users_file_with_the_records_name_stays_as_it_is(command, content):
    out = command[4]
    write_lines(out / "cure.json", [content])
    write_lines(out / "data/mine.txt", ["Mine."])
    before = snapshot(out)
    assert "is no record of an earlier run" in ext_error(*command)
    assert snapshot(out) == before


def test_an_input_is_never_among_the_outputs(command, monkeypatch):
    out = command[4]
    write_prompts(out / "cure.json")
    shutil.copytree(command[1], out / "model")
    monkeypatch.chdir(out)
    before = snapshot(out)
    assert "is an input" in ext_error("cure", command[1], "cure.json", "--out", ".")
    assert "is an input" in ext_error("cure", "model", command[2], "--out", ".")
    assert snapshot(out) == before


def test_wrong_flags_and_models_are_named_before_the_folder_is_made(command, tmp_path):
    for flags, message in (
        ("--lora-rnak 4", "unrecognized arguments: --lora-rnak"),
        ("--no-save", "cannot set --no-save"),
        ("--fp16", "needs a GPU"),
    ):
        assert message in ext_error(*command, f"--train-flags={flags}")
    for kind, message in (
        ("whisper", "has an encoder"),
        ("t5", "has an encoder"),
        ("vit", "is a vit model, not a causal language model"),
    ):
        transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
        assert message in ext_error("cure", tmp_path / kind, *command[2:])
    assert "no such folder" in ext_error("cure", "./none", *command[2:])
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 324}
    config = transformers.BertConfig(initializer_range=0.5, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    tiny_tokenizer().save_pretrained(tmp_path / "bert")
    assert "sees later tokens" in ext_error("cure", tmp_path / "bert", *command[2:])
    assert not command[4].exists()


@pytest.mark.parametrize(
    "flags", ["--lora-modules nothing", "--ul-alpha -1", "--arch transformer_lm"]
)
def test_a_wrong_value_among_the_flags_shows_before_the_training(command, flags):
    assert "flags" in ext_error(*command, f"--train-flags={flags}")
    assert not (command[4] / "checkpoints").exists()


def test_training_shows_its_progress_and_the_cause_of_a_failure(tmp_path, monkeypatch, capsys):
    lines = ["Loaded checkpoint a.pt (epoch 1 @ 3 updates)"]
    lines += ['| train_inner | {"fresh_loop": "0.25", "num_updates": "4"}', "Out of luck"]
    program = write_lines(
        tmp_path / "python", ["#!/bin/sh", *map("echo '{}'".format, lines), "false"]
    )
    program.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(program))
    with pytest.raises(InputError, match=r"failed \(Out of luck\). Its log is"):
        pipeline.train([], 9, tmp_path / "train.log")
    assert re.search(r"4/9 .*25% of the latest answers loop", capsys.readouterr().err)
    assert (tmp_path / "train.log").read_text().splitlines() == lines


def test_mistakes_leave_the_folder_as_it_was(command, tmp_path):
    out = tmp_path / "my cure"
    for lines, message in (
        (["Why?", "why? "], "no prompt is left to train on"),
        (["Why?", "How?", "z" * 500], "line 3: needs 5"),
    ):
        file = write_lines(tmp_path / "bad.txt", lines)
        assert message in ext_error(*command[:2], file, *command[3:]) and not out.exists()
    write_lines(out / "model/notes.txt", ["Mine."])
    assert "model already exists" in ext_error(*command)
    assert {str(name) for name in snapshot(out)} == {"model/notes.txt"}
    shutil.rmtree(out / "model")
    with FileLock(out / ".cure.lock"):
        assert "another cure is at work" in ext_error(*command)


@pytest.mark.parametrize(("answers", "weights"), [(True, (3.5, 3.5)), (False, (3, 0))])
def test_a_log_without_answers_gets_the_gentler_penalty(command, tmp_path, answers, weights):
    write_prompts(tmp_path / "log.jsonl", answers=answers)
    with mock.patch("fairseq_ext.workflows.cure.workflow._Cure") as cure:
        cure.return_value.run_stages.side_effect = KeyboardInterrupt
        assert cli.main(list(map(str, command))) == 130
    args = cure.call_args.args[3].flags.args
    assert (args.ul_seq_weight, args.ul_true_kl_weight) == weights


def test_no_held_out_prompt_is_trained_on():
    given = [Conversation("", prompt + space) for space in ("", " ") for prompt, _ in PAIRS]
    train, test = hold_out(given, None)
    assert (len(train), len(test)) == (14, 2)
    assert not {one.prompt.strip() for one in train} & {one.prompt.strip() for one in test}
    assert len(hold_out([Conversation("", str(n)) for n in range(900)], None)[1]) == 100


def summary(before, after, rivals=(), rivals_copy=0.9, answers=50):
    """Summarise made-up figures. The rivals that are not given change nothing."""

    def row(search, figures):
        return RowRecord("model", search, figures, {}, dict.fromkeys(figures, 0.01), [], [])

    def table(before, after, rivals):
        rows = [row("greedy", before), row(SERVING, {"loop": 0.123})]
        rows += [row(search, before | rivals.get(search, {})) for search in RIVALS]
        rows += [row("greedy", after), row(SERVING, {"loop": 0.045})]
        return TableRecord("", rows, prefixes=[""] * answers)

    copying_rivals = {search: {"holds": rivals_copy} for search in RIVALS}
    copies = table({"holds": 0.9}, {"holds": 0.9}, copying_rivals)
    return summarize_cure(CureTables(table(before, after, dict(rivals)), copies, copies))


def test_the_summary_names_what_got_worse_and_a_model_that_hardly_loops():
    before = {"loop": 0.4, "frames": 0.02, "end": 0.5, "length": 200}
    text = summary(before, after={"loop": 0, "frames": 0.2, "end": 0.9, "length": 300})
    assert text.partition("these got worse:\n")[2].startswith(
        "- Wrong in structured text: from 2.0% to 20"
    )
    assert text.count("\n- ") == 1 and "20 of 50" in text and "hardly" not in text
    shares = {line[:6]: re.findall(r"[\d.]+%", line) for line in text.splitlines()}
    assert len(shares["Wrong "]) == len(shares["Answer"]) == 6
    assert shares["The sa"] == ["12.3%", "4.5%"]
    healthy = {"loop": 0.02, "end": 1, "length": 30}
    text = summary(healthy, healthy)
    assert "hardly loops" in text and "none of these figures got worse" in text
    assert "too few" in summary(healthy, healthy, answers=5)
    assert "Most were cut off" in summary(healthy | {"end": 0}, healthy)


def test_the_summary_says_when_a_free_fix_ends_the_loops_and_what_it_harms():
    before = {"loop": 0.4, "frames": 0.02}
    after = {"loop": 0.04, "frames": 0.02}
    dry, presence, repetition, _ = RIVALS
    assert "No free fix does as much" in summary(before, after, {dry: {"loop": 0.06}})
    rivals = {dry: {"loop": 0.04}, presence: {"loop": 0, "frames": 0.5}, repetition: {"loop": 0.3}}
    lines = summary(before, after, rivals).splitlines()
    harmless, harmful = (line for line in lines if line.startswith("- With"))
    assert harmless.startswith("- With DRY 0.8, window 1024, no figure gets worse")
    assert harmful == "- With presence penalty 1.5, these get worse: wrong in structured text."
    unseen = {"unseen-frames": 0.0}
    worse = {dry: {"loop": 0, "unseen-frames": 0.5}}
    assert "worse: wrong in YAML and LaTeX." in summary(before | unseen, after | unseen, worse)
    text = summary(before, after, rivals, rivals_copy=0.1)
    assert "window 1024, these get worse: sentences copied, passages copied." in text
