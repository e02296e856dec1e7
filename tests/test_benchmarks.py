"""The benchmarks run and print their tables. No time is asserted."""

import shlex
import sys

import pytest

from tests.support import ROOT, write_lines

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc"),
]


@pytest.fixture
def run(shell, tmp_path):
    def benchmark(name, *arguments, **variables):
        command = ["python", ROOT / "benchmarks" / f"{name}.py", *arguments]
        return shell(shlex.join(map(str, command)), tmp_path, **variables)

    return benchmark


def test_token_loss(run):
    assert "dense mask" in run("token_loss", "--shape", 2, 30, 50, 8, "--rounds", 1)


def test_sequence_step(run):
    output = run("sequence_step", "--layers", 1, "--width", 16, "--words", 30, "--rounds", 1)
    ours, stepping = (float(part.split()[-1]) for part in output.splitlines()[0].split(","))
    assert 0 < ours == pytest.approx(stepping, rel=1e-3)


def test_answers(run, tiny_llama, chat):
    assert run("answers", tiny_llama, chat / "test.jsonl", "--length", 5).count("9 of 9") == 3


def test_chat_memory(run, tiny_llama, chat):
    sizes = [
        "--width",
        16,
        "--inner-width",
        32,
        "--heads",
        4,
        "--key-heads",
        2,
        "--vocabulary",
        324,
    ]
    output = run("chat_memory", tiny_llama, chat / "train.jsonl", "--length", 20, *sizes)
    assert "32 blocks, from those" in output and "checkpointing: False" in output


def test_translation(run, aligned, teacher, student):
    output = run(
        "translation", aligned, teacher, student, "--rounds", 1, "--max-tokens", 512, "--npd", 3
    )
    assert "CTranslate2, greedy, float32" in output and "cold start" in output


def test_the_gpu_script_rehearses_on_a_cpu(run, aligned, teacher, student):
    output = run(
        "gpu", aligned, teacher, student, "--device", "cpu", "--rehearse", "--only", "greedy|_"
    )
    assert output.count("$ python") == output.count(" threads, torch ") == 9


def test_aligner(run, text, tmp_path):
    program = write_lines(tmp_path / "fast_align", ["#!/bin/sh", 'sed "s/.*/0-0 1-1/" "$2"'])
    program.chmod(0o755)
    pairs = write_lines(tmp_path / "p", ["a b ||| c d"])
    gold = write_lines(tmp_path / "g", ["1p1 1-2"])
    more = (text / "test.en", text / "test.xx")
    output = run("aligner", pairs, gold, *more, "--rounds", 1, FAST_ALIGN=str(program))
    assert "66.67" in output.splitlines()[3]  # 1 - (0 sure + 1 possible) / (2 found + 1 sure)


def test_scale(run, text):
    assert "projected for WMT14" in run("scale", text / "test.en", text / "test.xx", "--copies", 2)


def test_vocabulary(run, tiny_llama, text):
    files = ["--text", text / "train.en", "--held-out", text / "test.xx"]
    rows = run("vocabulary", tiny_llama, *files, "--lines", 1).splitlines()[2:4]
    assert [float(row.split()[-1]) > 0 for row in rows] == [True, False]


def test_student_size(run, text):
    assert "with teacher" in run(
        "student_size", text / "test.en", text / "test.xx", "--shapes", "tiny"
    )


def test_make_student(run, teacher, text):
    output = run("make_student", teacher, text / "test.en", "--copies", 2, "--cpu")
    assert output.splitlines()[2].split()[0] == "26"


def test_files(run, exported, text):
    output = run("files", exported, text / "test.en", "--rounds", 1)
    assert "android" in output and "20,000 nested tags" in output


def test_names_and_tags(run, exported, text, tmp_path):
    side = write_lines(tmp_path / "side", ["the fox met Otto", "the owl met Anna", "the Fox"])
    names = ["--training-text", text / "train.en", "--names-from", side, side]
    output = run("names_and_tags", exported, text / "test.en", *names, "--rounds", 1)
    assert output.splitlines()[2].split()[0] == "2" and "batches with a tag" in output
