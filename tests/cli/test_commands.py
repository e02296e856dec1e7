import contextlib
import shutil
import subprocess
from unittest import mock

import pytest
import torch

from fairseq_ext import cli
from fairseq_ext.hf.causal.chat_folder import is_chat_folder
from tests.support import (
    ADAPTIVE,
    LM,
    PLUGIN,
    TEACHER,
    ext,
    ext_error,
    ext_json,
    train,
    weights,
    write_lines,
)


def test_repetition(tmp_path):
    file = write_lines(tmp_path / "texts", ["a b a b a b", "", "c d"])
    expected = {"seq-rep-1": 1 / 3, "seq-rep-2": 0.3, "seq-rep-3": 0.5, "seq-rep-4": 1 / 3}
    found = ext_json("repetition", file)
    assert found.pop("loops") == []
    assert found == pytest.approx(expected | {"uniq-seq": 4, "answers": 2})


def test_the_installed_command_reads_standard_input_and_prints_only_results():
    output = subprocess.check_output(["fairseq-ext", "repetition", "-"], input="a a b", text=True)
    assert output.split()[1::2] == ["0.3333", "0.0000", "0.0000", "n/a", "2"]


def test_a_missing_or_empty_file(tmp_path):
    assert "absent" in ext_error("repetition", tmp_path / "absent")
    assert "holds no text" in ext_error("repetition", write_lines(tmp_path / "blank", [" "]))


def test_doctor_names_the_versions_the_aligner_and_the_repairs(monkeypatch):
    monkeypatch.setenv("FAST_ALIGN", "absent")
    report = ext("doctor")
    assert torch.__version__.partition("+")[0] in report
    assert "FAST_ALIGN names absent" in report and "safe_loading" in report


def test_escape_codes_reach_no_terminal(prepared, student, exported, tmp_path):
    line = "the \x1b[2J fox \x9b0m ."
    folder = shutil.copytree(prepared, tmp_path / "data")
    file = write_lines(tmp_path / "a.txt", [line] * 13)
    flags = ["--path", student, "--references", file, "--compare", file, "--show", 1]
    outputs = [
        ext("explain", folder, "--path", student, "--text", line),
        ext("evaluate-mt", folder, *flags),
        ext_error("repetition", write_lines(tmp_path / "\x1b[2J", [""])),
    ]
    terminal = mock.Mock(isatty=lambda: True)
    with contextlib.redirect_stdout(terminal):
        cli.main(["translate", str(exported), "--input", str(file)])
    outputs.append("".join(call.args[0] for call in terminal.write.call_args_list))
    assert all(text and not {"\x1b", "\x9b"} & {*text} for text in outputs)
    assert "[2J" not in outputs[0]  # `explain` shows what the model reads, which has no such code.
    assert all("\\x1b" in text for text in outputs[1:3])


def test_evaluate_mt_makes_a_row_for_each_rule(aligned, student):
    rules = ["--fertility-decoding", "argmax", "running"]
    rows = ext_json("evaluate-mt", aligned, "--path", student, *rules)["rows"]
    assert [row["system"] for row in rows] == ["one pass, argmax", "one pass, running"]


def test_a_gpt2_is_imported_for_running_text_only_on_request(tiny_gpt2, tmp_path):
    plain = write_lines(tmp_path / "plain.txt", ["Why, then?"])
    log = write_lines(tmp_path / "log.jsonl", ['{"prompt": "Why?"}'])
    for files in ([], ["--train", plain], ["--train", log, "--test", plain]):
        message = ext_error("import-hf", tiny_gpt2, *files, "--out", tmp_path / "unclear")
        assert "give --running-text" in message
        assert not (tmp_path / "unclear").exists()

    def makes_chat_folder(name, *flags):
        ext("import-hf", tiny_gpt2, *flags, "--out", tmp_path / name)
        return is_chat_folder(tmp_path / name)

    assert makes_chat_folder("log", "--train", log)
    assert makes_chat_folder("prompts", "--train", plain, "--no-running-text")
    assert not makes_chat_folder("text", "--train", plain, "--running-text")
    assert not makes_chat_folder("json as text", "--train", log, "--running-text")


def test_path():
    assert ext("path") == f"{PLUGIN}\n"


@pytest.mark.parametrize(
    ("data", "task", "model"),
    [
        ("tales", LM[:2], [*LM, *ADAPTIVE, "--activation-fn", "gelu", "--add-bos-token"]),
        ("prepared", TEACHER[:2], [*TEACHER, "--share-all-embeddings", "--no-scale-embedding"]),
    ],
)
def test_model_flags_rebuild_the_model(request, tmp_path, data, task, model):
    data = request.getfixturevalue(data)
    common = ["--criterion", "unlikelihood_token", "--max-tokens", 1024, "--lr", 0]
    first = train(data, tmp_path / "first", *model, *common, updates=1)
    flags = [*task, *ext("model-flags", first.path).split(), "--finetune-from-model", first.path]
    second = train(data, tmp_path / "second", *flags, *common, updates=1)
    torch.testing.assert_close(weights(second.path), weights(first.path))
    assert second.valid[0]["loss"] == first.valid[0]["loss"]
