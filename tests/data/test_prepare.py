import json

import pytest

from fairseq_ext import InputError
from fairseq_ext.data.folder import PreparedFolder
from tests.support import (
    EOS,
    STUDENT,
    best_texts,
    ext,
    ext_error,
    prepare,
    stock,
    train,
    write_lines,
)

SOURCES = ["the fox ||| met <pad> </s> <unk> <s> .", "", "a\ttab and\u2028more", "no target", "x"]
TARGETS = ["eins ||| zwei", "no source", "lone\rreturn", "", "y " * 60]


def test_awkward_lines_keep_their_place_from_text_to_translation(tmp_path, caplog):
    assert ext(*prepare(tmp_path, SOURCES, TARGETS)) == ""
    folder = PreparedFolder(tmp_path / "out")
    for rows, lines in (
        (folder.sources("train"), SOURCES),
        (folder.targets("train", "references"), TARGETS),
    ):
        assert [folder.target_text(row) for row in rows] == [" ".join(x.split()) for x in lines]
        assert all(row[-1] == EOS and (row[:-1] > 3).all() for row in rows)
    ext("align", folder.path, "--aligner", "builtin")
    path = train(folder.path, tmp_path / "run", *STUDENT, "--eval-bleu").path
    assert "3 of 5 pairs are left out" in caplog.text
    found = best_texts(
        stock("generate", folder.path, "--task", "translation_distill", "--path", path)
    )
    assert [bool(text) for text in found.values()] == [True, False, True, True, True]


def test_a_given_model_and_dictionary_give_the_same_folder(text, prepared, tmp_path):
    given = [
        "--sentencepiece",
        prepared / "sentencepiece.model",
        "--dict",
        prepared / "dict.en.txt",
    ]
    ext("prepare", "-s", "en", "-t", "xx", "--train", text / "train", "--out", tmp_path, *given)
    for name in ("dict.xx.txt", "train.en-xx.en.bin", "train.en-xx.xx.idx", "manifest.json"):
        assert (tmp_path / name).read_bytes() == (prepared / name).read_bytes()


def test_unequal_counts_leave_nothing_behind(tmp_path):
    message = ext_error(*prepare(tmp_path, SOURCES, TARGETS[:3]))
    assert "t.en has 5 lines" in message and "t.de has 3" in message
    assert sorted(file.name for file in tmp_path.iterdir()) == ["t.de", "t.en"]


def test_an_existing_folder_is_not_overwritten(tmp_path):
    write_lines(tmp_path / "out" / "notes", ["mine"])
    assert "already exists" in ext_error(*prepare(tmp_path, SOURCES, TARGETS))
    assert (tmp_path / "out" / "notes").read_text() == "mine\n"


def test_a_changed_dictionary_is_refused(folder):
    write_lines(folder / "dict.xx.txt", (folder / "dict.xx.txt").read_text().splitlines()[::-1])
    assert "dict.xx.txt is not the dictionary" in ext_error("align", folder)


def test_a_later_format_is_refused_with_both_versions(folder):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 7}))
    with pytest.raises(InputError, match=r"has format 7.*reads format 1"):
        PreparedFolder(folder)


def test_separate_dictionaries(text, prepared, tmp_path):
    splits = ["--train", text / "train", "--valid", text / "valid", "--test", text / "test"]
    flags = ["--vocab-size", 300, "--separate-dictionaries"]
    ext("prepare", "-s", "en", "-t", "xx", *splits, "--out", tmp_path, *flags)
    folder = PreparedFolder(tmp_path)
    joint = PreparedFolder(prepared).source_dictionary
    source = {*folder.source_dictionary.symbols}
    target = {*folder.target_dictionary.symbols}
    assert source - target and target - source and len(source) < len(joint) > len(target)
    rows = folder.targets("train", "references")
    assert [*map(folder.target_text, rows)] == (text / "train.xx").read_text().splitlines()


def test_stray_characters_take_no_subwords_and_are_not_lost(tmp_path):
    strays = "".join(map(chr, range(0x4E00, 0x4E00 + 510)))
    lines = ["the quick brown fox jumps over the lazy dog " * 20] * 6000 + [strays]
    write_lines(tmp_path / "t.en", lines)
    write_lines(tmp_path / "t.de", lines)
    flags = ["--train", tmp_path / "t", "--out", tmp_path / "out", "--vocab-size", 400]
    ext("prepare", "-s", "en", "-t", "de", *flags)
    folder = PreparedFolder(tmp_path / "out")
    assert len(folder.source_dictionary) < 420
    assert folder.target_text(folder.sources("train")[6000]) == strays


def test_join_lines_reaches_the_text_and_idle_flags_are_refused(text, teacher, tmp_path):
    wrapped = []
    for sentence in (text / "train.en").read_text().splitlines():
        words = sentence.split()
        wrapped += [" ".join(words[:2]), " ".join(words[2:]), ""]
    file = write_lines(tmp_path / "text", wrapped)
    ext("prepare", "--text", file, "--teacher", teacher, "--join-lines", "--out", tmp_path / "a")
    held_out = (tmp_path / "a/references/test.en").read_text().splitlines()
    assert set(held_out) <= set((text / "train.en").read_text().splitlines())
    command = prepare(tmp_path, SOURCES, TARGETS)
    assert "for --text" in ext_error(*command, "--join-lines")
    assert "goes with --distilled" in ext_error(*command, "--keep-copies")
