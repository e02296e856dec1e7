"""Source text alone: its sentences, its splits, and a folder that is scored by agreement."""

import gzip
import random
import shutil
import textwrap
from itertools import chain

import pytest

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.source_text import sample_fragment
from tests.support import STUDENT, ext, ext_error, ext_json, snapshot, train, write_lines

DRAW = random.Random(0)
WORDS = ["council", "river", "Mr. Smith", "Brussels", "slowly", "3.5", "the", "of", "agreed,"]
SENTENCES = [
    f"Item {n} {' '.join(DRAW.choices(WORDS, k=DRAW.randint(3, 25)))} ends{DRAW.choice('.?!')}"
    for n in range(200)
]
PARAGRAPHS = [" ".join(SENTENCES[start : start + 8]) for start in range(0, 200, 8)]


def split(tmp_path, content, name="text.txt", lang="en"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    out = tmp_path / "out"
    shutil.rmtree(out, ignore_errors=True)
    ext("split-text", tmp_path / name, "-s", lang, "--out", out)
    return {file.stem: file.read_text("utf-8").splitlines() for file in out.iterdir()}


def all_lines(splits):
    return list(chain.from_iterable(splits.values()))


def test_held_out_sentences_are_distinct_and_give_no_fragments(tmp_path):
    found = split(tmp_path, "\n".join([*SENTENCES, *SENTENCES, SENTENCES[0].upper()]))
    every = all_lines(found)
    assert len({line.casefold() for line in every}) == len(every)
    assert {*SENTENCES} < {*every} and len(found["valid"]) == len(found["test"]) == 10
    whole = [line.casefold() for line in found["train"] if line in SENTENCES]
    fragments = [line for line in found["train"] if line not in SENTENCES]
    assert len(whole) == 180 and 10 < len(fragments) < 40
    assert all(any(part.casefold() in line for line in whole) for part in fragments)
    assert not any(part[-1] in ".?!" for part in fragments)
    assert {1, 2} <= {len(part.split()) for part in fragments}


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(PARAGRAPHS),
        "\ufeff" + "\r\n\r\n".join(f"  {text} " for text in PARAGRAPHS),
        "\n\n".join(textwrap.fill(text, 72) for text in PARAGRAPHS),
        "\n".join(f"<p>{text}</p>" for text in PARAGRAPHS),
        "\t".join(SENTENCES),
    ],
    ids=["paragraphs", "windows", "wrapped", "html", "tabs"],
)
def test_any_layout_gives_the_same_splits(tmp_path, content):
    expected = split(tmp_path, gzip.compress("\n".join(SENTENCES).encode()), "text.gz")
    assert split(tmp_path, content) == expected


def test_lines_without_full_stops_are_not_taken_for_wrapped_text(tmp_path):
    lines = [f"open the settings of account number {n} in a new window" for n in range(100, 200)]
    for more in [], ["Done."]:
        found = split(tmp_path, "\n".join(lines + more))
        assert set(lines) <= set(all_lines(found))


def test_chinese_is_split_and_an_endless_sentence_is_halved(tmp_path):
    lines = [f"第{n}只狐狸在河边看见了猫头鹰。" for n in range(40)]
    endless = "，".join(f"狐狸{n}号" for n in range(400))
    found = split(tmp_path, "".join(lines) + "\n" + endless, lang="zh")
    every = all_lines(found)
    assert {*lines} < {*every} and max(map(len, every)) <= 500
    assert all(any(f"狸{n}号" in line for line in every) for n in range(400))


def test_fragments_are_balanced_and_keep_a_caseless_text_so():
    draw = random.Random(0)
    cased = {sample_fragment("We saw (the old) mill by the river.", draw) for _ in range(500)}
    assert {"Mill by the River", "mill", "We saw", None} <= cased
    assert not any("(" in text or ")" in text for text in cased - {None})
    assert all(sample_fragment("we saw the mill .", draw).islower() for _ in range(50))
    assert sample_fragment("12 – 13 …", draw) is sample_fragment("…", draw) is None


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "0 distinct"), ("Yes. No. Yes.\n" * 9, "2 distinct"), ("Hi.".encode("utf-16"), "UTF-8")],
)
def test_unusable_text_is_refused(tmp_path, content, message):
    (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in ext_error("split-text", tmp_path / "t", "-s", "en", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_source_text_is_validated_and_scored_by_agreement(
    text, teacher, tmp_path, caplog
):
    data = tmp_path / "data"
    ext("prepare", "--text", text / "train.en", "--teacher", teacher, "--out", data)
    assert {str(name).partition(".")[0] for name in snapshot(data)} == {
        *("train", "valid", "test", "references/valid", "references/test"),
        *("dict", "manifest", "sentencepiece"),
    }
    assert "source text alone; run `fairseq-ext distill" in ext_error("align", data)
    ext("distill", data, "--teacher", teacher, "--cpu")
    ext("align", data, "--aligner", "builtin")
    with caplog.at_level("INFO"):
        run = train(data, tmp_path, *STUDENT, "--eval-bleu", updates=1)
    assert "valid has no references, so its scores measure agreement" in caplog.text
    assert float(run.valid[0]["loss"]) > 0 and "bleu" in run.valid[0]
    table = ext_json(
        "evaluate-mt", data, "--path", run.path, "--teacher", teacher, "--beam", 1, "--cpu"
    )
    assert table["rows"][0]["exact"] == 1 > table["rows"][1]["exact"]
    assert "measure agreement" in table["notes"][0]
    ext("export-data", data, "--out", tmp_path / "plain")
    plain = PreparedFolder(tmp_path / "plain")
    ours = PreparedFolder(data)
    assert plain.targets("valid", "references")[0].equal(ours.targets("valid", "distilled")[0])


def test_flags_that_contradict_each_other(text, teacher, prepared, tmp_path):
    alone = ["--text", text / "train.en"]
    languages = ["-s", "en", "-t", "xx"]
    for flags, message in (
        ([*alone, *languages], "give the --teacher"),
        ([*alone, "--teacher", teacher, "--valid", text / "valid"], "makes its own splits"),
        ([*alone, "--teacher", teacher, "--dict", prepared / "dict.en.txt"], "its own subwords"),
        ([*alone, "--teacher", teacher, "-s", "xx"], "the other direction"),
        (["--train", text / "train"], "give the two languages"),
        (["--train", text / "train", *languages, "--tokenizer", "moses"], "none is given"),
        (
            [
                "--text",
                write_lines(tmp_path / "ru", [f"Лиса номер {n}." for n in "абвгдежзиклм"]),
                "--teacher",
                teacher,
            ],
            "not in the dictionary",
        ),
    ):
        assert message in ext_error("prepare", *flags, "--out", tmp_path / "out")
        assert not (tmp_path / "out").exists()
