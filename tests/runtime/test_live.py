"""`translate` in a pipe, and on input that goes wrong halfway."""

import json
import os
import select
import subprocess
import sys
from unittest import mock

import pytest

from fairseq_ext import InputError, Translator, cli
from tests.mock_translator import mock_translator
from tests.support import ext, lines_of, stock, write_lines

COMMAND = [sys.executable, "-c", "import sys, fairseq_ext.cli as cli; sys.exit(cli.main())"]


@pytest.mark.parametrize("flags", [[], ["--input", "/dev/stdin"]])
def test_each_line_of_an_open_pipe_is_answered_in_utf8(exported, flags):
    lines = ["the fox met Zoë 🐕 .", "the owl fed the cat ."]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(
        [*COMMAND, "translate", exported, *flags], env=ascii_only, **pipes
    ) as run:
        for line, expected in zip(lines, Translator(exported).translate(lines), strict=True):
            run.stdin.write(f"{line}\n".encode())
            assert select.select([run.stdout], [], [], 60)[0], "it waits for more lines"
            assert run.stdout.readline().decode() == f"{expected}\n"
    assert run.returncode == 0


def test_lines_that_wait_in_a_pipe_share_a_batch(monkeypatch):
    translator = mock_translator()
    student = translator._search.student
    encode = mock.Mock(wraps=student.encode_source)
    monkeypatch.setattr(student, "encode_source", encode)
    reading, writing = os.pipe()
    os.write(writing, b"a dog\n" * 50)
    os.close(writing)
    with open(reading) as pipe:
        assert translator.translate(pipe) == ["a dog"] * 50
    assert [len(call.args[0]) for call in encode.call_args_list] == [50]


def test_the_lines_before_a_bad_byte_are_written(exported, tmp_path, capsys):
    (tmp_path / "text").write_bytes(b"the fox\nthe owl\ncaf\xe9\nthe cat\n")
    assert cli.main(["translate", str(exported), "--input", str(tmp_path / "text")]) == 1
    output, log = capsys.readouterr()
    assert output.splitlines() == Translator(exported).translate(["the fox", "the owl"])
    assert "line 3: not UTF-8" in log


@pytest.mark.parametrize(("bad", "message"), [("a \ud83d", "half a surrogate"), (None, "NoneType")])
def test_what_is_no_text_is_named_after_the_lines_before_it(bad, message):
    stream = mock_translator().stream(["a dog", bad, "a cat"])
    assert next(stream) == "a dog"
    with pytest.raises(InputError, match=f"line 2 .*{message}"):
        next(stream)


@pytest.mark.parametrize("samples", [0, 3])
def test_json_has_the_scores_of_fairseq_generate(
    aligned, student, teacher, exported, text, samples
):
    flags = ["--fertility-decoding", "running", "--nat-extra-copies", 0.2, "--nat-remove-repeats"]
    model = [aligned, "--path", student, "--teacher", teacher, *flags, "--npd-samples", samples]
    generated = lines_of(stock("generate", *model, "--task", "translation_distill"))
    expected = [0.693147 * float(lines[0][0]) for lines in generated.values()]  # They are in bits.
    for given in ([*model, "--cpu"], [exported, "--npd-samples", samples]):
        command = ["translate", *given, "--input", text / "test.en"]
        found = list(map(json.loads, ext(*command, "--json").splitlines()))
        assert [line["translation"] for line in found] == ext(*command).splitlines()
        assert [line["sentences"][0]["score"] for line in found] == pytest.approx(
            expected, abs=1e-3
        )
    with (text / "test.en").open() as lines:
        assert list(Translator(exported, npd_samples=samples).details(lines)) == found


def test_no_split(exported, tmp_path):
    command = ["translate", exported, "--input", write_lines(tmp_path / "t", ["The fox. The owl."])]
    found = (json.loads(ext(*command, "--json", *flags)) for flags in ([], ["--no-split"]))
    assert [len(line["sentences"]) for line in found] == [2, 1]
