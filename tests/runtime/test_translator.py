import io
import itertools
import shutil
import sys

import pytest
import torch

from fairseq_ext import InputError, Translator
from tests.support import best_texts, ext, ext_error, ext_json, stock, write_lines


@pytest.fixture(scope="module")
def lines(text):
    return (text / "test.en").read_text().splitlines()


@pytest.fixture(scope="module")
def translator(aligned, student):
    return Translator(aligned, student)


@pytest.mark.parametrize("samples", [0, 4])
def test_three_files_give_the_tables_translations(
    aligned, teacher, student, lines, tmp_path, monkeypatch, samples
):
    shutil.copy(aligned / "sentencepiece.model", tmp_path)
    shutil.copy(aligned / "dict.en.txt", tmp_path / "dict.txt")
    flags = ["--path", student, "--teacher", teacher, "--npd-samples", samples, "--cpu"]
    expected = ext_json("evaluate-mt", aligned, *flags)["rows"][-1]["translations"]
    translator = Translator(str(tmp_path), str(student), teacher=teacher, npd_samples=samples)
    assert translator.translate(lines) == expected
    assert list(translator.stream(lines, max_tokens=1, buffer_size=5)) == expected
    assert translator.translate(lines, max_tokens=20, workers=3) == expected

    typed = "\ufeff" + "\r\n".join(["", *lines[:2], " ", lines[2].replace(" ", "\u2028")])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    printed = ext("translate", tmp_path, *flags).split("\n")
    assert printed == ["", *expected[:2], "", expected[2], ""]


def test_onnx_gives_the_plain_translations(aligned, teacher, student, lines, tmp_path):
    flags = [aligned, "--path", student, "--teacher", teacher, "--npd-samples", 4]
    onnx = [*flags, "--nat-onnx", "float32"]
    plain, fast = (
        best_texts(stock("generate", *given, "--task", "translation_distill"))
        for given in (flags, onnx)
    )
    assert fast == plain and len(plain) == 13
    text = ["--input", write_lines(tmp_path / "text", lines), "--cpu"]
    assert ext("translate", *onnx, *text, "--workers", 2) == ext("translate", *flags, *text)
    assert "leave out --fp16" in ext_error("translate", *onnx, *text, "--fp16")
    assert "leave out --nat-bf16" in ext_error("translate", *onnx, *text, "--nat-bf16")
    with pytest.raises(InputError, match="one of float32, int8"):
        Translator(aligned, student, nat_onnx="int4")


def test_it_reads_no_further_than_its_buffer(translator, lines):
    endless = itertools.count()
    stream = translator.stream((lines[i % 13] for i in endless), buffer_size=4)
    assert list(itertools.islice(stream, 6)) == translator.translate(lines[:6])
    assert next(endless) == 8


def test_an_overlong_line_is_translated_in_parts(translator, lines):
    found = translator.translate([lines[0], f"{lines[1][:-1]}and " * 200, lines[0]])
    assert found[0] == found[2] and len(found[1].split()) > 100 * len(lines[1].split())


def test_explain_draws_the_translation_and_the_candidates(aligned, teacher, student, lines):
    flags = ["--path", student, "--teacher", teacher, "--npd-samples", 8, "--npd-k-best", "--cpu"]
    copies, candidates = ext("explain", aligned, *flags, "--text", lines[0]).split("\n\n")
    rows = [row.split() for row in copies.splitlines()[2:]]
    assert all(row[2 : 2 + int(row[1])] == [row[0]] * int(row[1]) for row in rows)
    output = ""
    for _, fertility, *subwords in rows[:-1]:
        output += "".join(subwords[int(fertility) :])  # They follow the copies.
    ranked = Translator(aligned, student, teacher=teacher, npd_samples=8, npd_k_best=True)
    (expected,) = ranked.translate(lines[:1])
    assert output.replace("▁", " ").strip() == expected
    assert candidates.splitlines()[2].endswith(expected) and len(candidates.splitlines()) > 3


def test_a_student_that_names_no_languages_takes_the_folders(aligned, student, lines, tmp_path):
    state = torch.load(student, weights_only=True)
    del state["cfg"]["model"].nat_languages
    torch.save(state, tmp_path / "hydra.pt")
    expected = Translator(aligned, student).translate(lines)
    assert Translator(aligned, tmp_path / "hydra.pt").translate(lines) == expected


def test_mistakes(aligned, teacher, student, translator, tmp_path):
    with pytest.raises(InputError, match="not one string"):
        translator.translate("a sentence")
    assert "takes a student" in ext_error("translate", aligned, "--path", teacher)
    backwards = ["--path", student, "-s", "xx", "-t", "en"]
    assert "other direction" in ext_error("evaluate-mt", aligned, *backwards)
    assert "--teacher" in ext_error("translate", aligned, "--path", student, "--npd-samples", 2)
    assert "not 0" in ext_error("explain", aligned, "--path", student, "--text", " ")
    assert "dict.txt" in ext_error("translate", tmp_path, "--path", student)
    write_lines(tmp_path / "dict.txt", (aligned / "dict.en.txt").read_text().splitlines()[::-1])
    assert "sentencepiece.model" in ext_error("translate", tmp_path, "--path", student)
    shutil.copy(aligned / "sentencepiece.model", tmp_path)
    assert "other dictionaries" in ext_error("translate", tmp_path, "--path", student)
