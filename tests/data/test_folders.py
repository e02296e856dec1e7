"""Folders as other people make, copy and damage them."""

import bz2
import lzma
import pickle
import random
import re
import shutil
import subprocess

import pytest

from fairseq_ext import InputError
from fairseq_ext.data.folder import PreparedFolder
from tests.support import (
    LM,
    STUDENT,
    TEACHER,
    best_texts,
    ext,
    ext_error,
    ext_json,
    prepare,
    snapshot,
    stock,
    train,
    write_lines,
)


def preprocess(text, out, *flags):
    splits = []
    for split in ("train", "valid", "test"):
        splits += [f"--{split}pref", text / split]
    stock("preprocess", "-s", "en", "-t", "xx", *splits, "--destdir", out, *flags)
    return out


def test_blank_lines_at_the_end_and_compression_change_nothing(prepared, tmp_path):
    model = ["--sentencepiece", prepared / "sentencepiece.model"]
    sources = ["the fox", "", "met"]
    targets = ["libe", "padi", "ha"]
    ext(*prepare(tmp_path / "clean", sources, targets), *model)
    for one, other in ((0, 2), (1, 0), (1, 3)):
        place = tmp_path / f"{one} {other}"
        command = prepare(place, sources + [" "] * one, targets + [""] * other)
        for name, library, suffix in (("t.en", bz2, "bz2"), ("t.de", lzma, "xz")):
            (place / f"{name}.{suffix}").write_bytes(library.compress((place / name).read_bytes()))
            (place / name).unlink()
        ext(*command, *model)
        assert snapshot(place / "out") == snapshot(tmp_path / "clean" / "out")
    message = ext_error(*prepare(tmp_path, sources, ["libe", "ha", "", ""]))
    assert "t.de has 2 lines and then 2 blank" in message
    assert "t.de is empty" in ext_error(*prepare(tmp_path, sources, [""] * 3))


def test_translations_and_links_may_end_in_blank_lines(folder, text, tmp_path):
    lines = (text / "train.xx").read_text().splitlines()
    ext("distill", folder, "--from", write_lines(tmp_path / "d", [*lines, "", ""]))
    ext("align", folder, "--from", write_lines(tmp_path / "l", ["0-0"] * 520 + [""]))
    assert len(PreparedFolder(folder).fertilities("train", "distilled")) == 520


def test_blank_translations_are_refused_or_named(folder, text, tmp_path, caplog):
    blank = write_lines(tmp_path / "d", [""] * 520)
    assert "is blank for 520 of 520 sources" in ext_error("distill", folder, "--from", blank)
    lines = (text / "train.xx").read_text().splitlines()
    ext("distill", folder, "--from", write_lines(blank, [*lines[:6], "", *lines[7:]]))
    assert "at line 7; training leaves those out" in caplog.text


@pytest.mark.parametrize("order", ["right", "shuffled", "sorted", "shifted", "briefly"])
def test_translations_out_of_order_are_refused(folder, text, tmp_path, order):
    lines = (text / "train.xx").read_text().splitlines()
    lines = {
        "right": ["libe " * 200, *lines[1:]],  # One output that loops proves nothing.
        "shuffled": random.Random(0).sample(lines, 520),
        "sorted": sorted(lines, key=len),
        "shifted": [*lines[:260], *lines[261:], lines[260]],
        "briefly": [*lines[:100], *lines[101:160], lines[100], *lines[160:]],
    }[order]
    command = "distill", folder, "--from", write_lines(tmp_path / "d", lines)
    if order == "right":
        ext(*command)
    else:
        message = ext_error(*command)
        assert ("a line is out" in message) == (order in ("shifted", "briefly"))
        assert re.search(r"in lines \d+ to \d+", message)
    assert bool(PreparedFolder(folder).distilled_origin("train")) == (order == "right")


@pytest.mark.parametrize("command", ['cp -rs "$0" "$1"', 'mkdir "$1"; ln -s "$0"/* "$1"'])
def test_a_folder_of_links_leaves_its_original_whole(aligned, text, tmp_path, command):
    original = shutil.copytree(aligned, tmp_path / "original")
    copy = tmp_path / "copy"
    subprocess.run(["sh", "-ec", command, original, copy], check=True)
    before = snapshot(original)
    ext("distill", copy, "--from", text / "train.xx")
    ext("align", copy, "--aligner", "builtin")
    after = snapshot(original)
    assert before.items() <= after.items() and (before == after or "ln" in command)
    assert PreparedFolder(copy).distilled_origin("train") == "text from train.xx"
    assert len(PreparedFolder(original).fertilities("train", "distilled")) == 520


@pytest.mark.parametrize("impl", ["lazy", "cached", "raw"])
def test_the_older_dataset_formats_give_the_same(text, tmp_path, impl):
    found = []
    for kind in ("mmap", impl):
        flag = ["--dataset-impl", kind]
        data = preprocess(text, tmp_path / kind, *flag)
        ext("distill", data, "--from", text / "train.xx")
        ext("align", data, "--aligner", "builtin")
        path = train(data, data / "run", *STUDENT, *flag, "--disable-validation").path
        rows = pickle.loads(pickle.dumps(PreparedFolder(data).sources("test")))
        (row,) = ext_json("evaluate-mt", data, "--path", path, "--cpu")["rows"]
        found.append((row["translations"], [rows[i].tolist() for i in range(13)]))
    assert found[0] == found[1]


def test_a_language_model_is_measured_on_the_older_format(text, tales, language_model, tmp_path):
    flags = ["--testpref", text / "test.txt", "--srcdict", tales / "dict.txt"]
    stock("preprocess", "--only-source", *flags, "--destdir", tmp_path, "--dataset-impl", "lazy")
    given = ["--path", language_model, "--prefixes", 2, "--cpu"]
    new, old = (ext_json("evaluate-lm", data, *given)["rows"] for data in (tales, tmp_path))
    assert new == old


@pytest.mark.parametrize(("source", "target"), [("en", "pt-BR"), ("pt-BR", "pt")])
def test_language_codes_with_hyphens(prepared, text, tmp_path, source, target):
    for old, new in (("en", source), ("xx", target)):
        shutil.copy(text / f"test.{old}", tmp_path / f"t.{new}")
    splits = ["--train", tmp_path / "t", "--valid", tmp_path / "t", "--test", tmp_path / "t"]
    data = tmp_path / "data"
    model = prepared / "sentencepiece.model"
    ext("prepare", "-s", source, "-t", target, *splits, "--out", data, "--sentencepiece", model)
    (data / "manifest.json").unlink()  # So the direction must come from the names.
    teacher = train(data, tmp_path / "teacher", *TEACHER).path
    ext("align", data, "--aligner", "builtin")
    path = train(data, tmp_path / "student", *STUDENT, "--teacher", teacher, "--eval-bleu").path
    output = stock("generate", data, "--task", "translation_distill", "--path", path)
    assert len(best_texts(output)) == 13
    assert "tokenised" in ext("evaluate-mt", data, "--path", path, "--tokenized-bleu", "--cpu")


DAMAGE = {
    "empty": lambda content: b"",
    "half": lambda content: content[: len(content) // 4 * 2],
    "longer": lambda content: content + bytes(8),
    "zeros": lambda content: bytes(len(content)),
    "a high bit": lambda content: content[:63] + bytes([content[63] ^ 0x40]) + content[64:],
}


@pytest.fixture(scope="module", params=["mmap", "lazy"])
def data_bin(request, text, tmp_path_factory):
    return preprocess(text, tmp_path_factory.mktemp("bin"), "--dataset-impl", request.param)


@pytest.mark.parametrize("suffix", ["bin", "idx"])
@pytest.mark.parametrize("damage", [*DAMAGE, "missing"])
def test_a_damaged_file_is_named(data_bin, tmp_path, suffix, damage):
    file = shutil.copytree(data_bin, tmp_path / "data") / f"train.en-xx.xx.{suffix}"
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert ext_error("align", file.parent).startswith(str(file))


def test_stock_tasks_and_added_parts_name_a_damaged_file_too(tales, aligned, tmp_path):
    file = shutil.copytree(tales, tmp_path / "tales") / "valid.bin"
    whole = file.read_bytes()
    for damage in ("half", "a high bit"):
        file.write_bytes(DAMAGE[damage](whole))
        with pytest.raises(InputError, match=r"valid\.bin"):
            train(file.parent, tmp_path / "run", *LM)

    data = shutil.copytree(aligned, tmp_path / "data")
    (part,) = data.glob("parts/valid*/rows.bin")
    for file in (part, data / "valid.en-xx.en.bin"):  # One low bit, which only a digest shows.
        file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
        with pytest.raises(InputError, match=re.escape(str(file))):
            PreparedFolder(data).fertilities("valid", "references")


def test_folders_that_are_trained_on_together_need_the_same_dictionaries(aligned, tales, tmp_path):
    for data, model_flags, name in (
        (aligned, STUDENT, "dict.xx.txt"),
        (tales, [*LM, "--criterion", "unlikelihood_token"], "dict.txt"),
    ):
        other = shutil.copytree(data, tmp_path / name)
        flags = [*model_flags, "--disable-validation", "--no-save"]
        assert train(f"{data}:{other}", tmp_path / "run", *flags, updates=1).train
        write_lines(other / name, (other / name).read_text().splitlines()[::-1])
        with pytest.raises(InputError, match=f"{name} differs from"):
            train(f"{data}:{other}", tmp_path / "run", *flags, updates=1)


def test_a_later_folder_without_fertilities_fails_before_the_first_epoch(
    aligned, prepared, tmp_path
):
    with pytest.raises(InputError, match=re.escape(f"fairseq-ext align {prepared}")):
        train(f"{aligned}:{prepared}", tmp_path, *STUDENT, updates=1)
