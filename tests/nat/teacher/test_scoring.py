"""BLEU is sacreBLEU's, on the real references, or the table says what else it is."""

import importlib.util
import math
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import sacrebleu
from fairseq.tasks.translation import TranslationTask

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.evaluate.quality import TranslationTest
from fairseq_ext.runtime.text.numbers import count_numbers
from tests.support import (
    SPLITS,
    STUDENT,
    TEACHER,
    ext,
    ext_error,
    ext_json,
    lines_of,
    prepare,
    stock,
    train,
    write_lines,
)

HAS_MECAB = {"ja": importlib.util.find_spec("ipadic"), "ko": importlib.util.find_spec("mecab_ko")}
TEXTS = {
    "zh": ["一只狗在草地上奔跑。", "两个孩子在公园里玩球。"],
    "zh-TW": ["一隻狗在草地上奔跑。", "兩個孩子在公園裡玩球。"],
    "ja": ["犬が草の上を走っている。", "二人の子供が公園で遊んでいる。"],
    "ko": ["개가 풀밭에서 달립니다", "아이들이 공원에서 놉니다"],
}


def echoing_references():
    """In validation, every model translates perfectly."""

    def step(_, __, ___, sample, **____):
        return [[{"tokens": row[row != 1]}] for row in sample["target"]]

    return mock.patch.object(TranslationTask, "inference_step", step)


def small_run(tmp_path, lang, lines, *flags):
    ext(*prepare(tmp_path, ["a dog runs", "two children play"], lines, lang))
    ext("align", tmp_path / "out", "--aligner", "builtin")
    with echoing_references():
        return train(tmp_path / "out", tmp_path / "run", *STUDENT, "--eval-bleu", *flags, updates=1)


def rows(data, student, *flags):
    table = ext_json("evaluate-mt", data, "--path", student, "--cpu", *flags)
    return SimpleNamespace(**table, ours=table["rows"][0], last=table["rows"][-1])


@pytest.mark.parametrize("lang", TEXTS)
def test_references_score_100_in_any_script(tmp_path, lang):
    run = small_run(tmp_path, lang, TEXTS[lang])
    with echoing_references():
        bleu = ["--eval-bleu", "--eval-bleu-remove-bpe", "--no-save"]
        teacher = train(tmp_path / "out", tmp_path / "teacher", *TEACHER, *bleu, updates=1)
    assert run.valid[0]["bleu"] == teacher.valid[0]["bleu"] == 100

    near = write_lines(tmp_path / "near", [line[:-2] for line in TEXTS[lang]])
    given = ["--compare", near, "--compare", tmp_path / f"t.{lang}", "--tokenized-bleu"]
    table = rows(tmp_path / "out", run.path, *given)
    name = "zh"
    if lang in HAS_MECAB:
        name = f"{lang}-mecab" if HAS_MECAB[lang] else "char"
    expected = sacrebleu.corpus_bleu(near.read_text().splitlines(), [TEXTS[lang]], tokenize=name)
    assert [row["bleu"] for row in table.rows[1:]] == pytest.approx([expected.score, 100])
    assert f"tok:{name}" in table.signature and table.last["tokenized_bleu"] is None


def test_a_flag_chooses_the_tokeniser_where_the_code_says_nothing(tmp_path):
    run = small_run(tmp_path, "tgt", TEXTS["zh"], "--eval-bleu-tokenizer", "zh")
    assert run.valid[0]["bleu"] == 100
    given = [tmp_path / "out", run.path, "--compare", tmp_path / "t.tgt"]
    assert "give --bleu-tokenizer" in rows(*given).notes[0]
    table = rows(*given, "--bleu-tokenizer", "zh")
    assert table.last["bleu"] == pytest.approx(100) and table.notes == []
    if not HAS_MECAB["ja"]:
        flags = ["--path", run.path, "--bleu-tokenizer", "ja-mecab"]
        assert "sacrebleu[ja]" in ext_error("evaluate-mt", tmp_path / "out", *flags)


@pytest.mark.parametrize("kind", ["teacher", "student"])
def test_a_bare_remove_bpe_scores_sentencepiece_data_on_text(aligned, request, tmp_path, kind):
    flags = {"teacher": [*TEACHER, "--share-all-embeddings"], "student": STUDENT}[kind]
    flags = [*flags, "--finetune-from-model", request.getfixturevalue(kind), "--lr", 0, "--no-save"]
    flags += ["--eval-bleu", "--eval-bleu-args", '{"beam": 1}', "--eval-bleu-remove-bpe"]
    bare, named = (
        train(aligned, tmp_path, *flags, *value, updates=1).valid[0]["bleu"]
        for value in ([], ["sentencepiece"])
    )
    assert bare == named > 10


def test_another_systems_text_is_scored_as_it_is(folder, student):
    references = folder / "references" / "test.xx"
    lines = [f"Жук 1999 ½ {line} ha ha" for line in references.read_text().splitlines()]
    write_lines(references, lines)
    table = rows(folder, student, "--compare", references, "--nat-remove-repeats")
    assert table.last["translations"] == lines
    assert (table.last["bleu"], table.last["chrf"]) == pytest.approx((100, 100))


def test_another_systems_subwords_are_joined(aligned, student, tmp_path):
    output = stock("generate", aligned, "--task", "translation_distill", "--path", student)
    file = write_lines(tmp_path / "output", output.splitlines())
    for flags in ([], ["--nat-remove-repeats"]):
        table = rows(aligned, student, "--compare", file, *flags)
        for key in ("translations", "adjacent_repeats"):
            assert table.last[key] == table.ours[key]
        assert len(table.last["notes"]) == len(flags)


def test_a_tokenised_data_bin_says_so_or_is_detokenised(tmp_path):
    raw = ['He said: "It\'s a dog, I think."', "Two children play in the park."]
    cut = ["He said : &quot; It &apos;s a do@@ g , I think . &quot;", raw[1][:-1] + " ."]
    write_lines(tmp_path / "t.de", ["ein Hund", "zwei Kinder"])
    write_lines(tmp_path / "t.en", cut)
    splits = []
    for split in SPLITS:
        splits += [f"--{split}pref", tmp_path / "t"]
    data = tmp_path / "bin"
    stock("preprocess", "-s", "de", "-t", "en", *splits, "--destdir", data)
    ext("align", data, "--aligner", "builtin")
    path = train(data, tmp_path / "run", *STUDENT, updates=1).path
    printed = ext("evaluate-mt", data, "--path", path, "--cpu").splitlines()
    assert printed[-1].startswith("note: the references are tokenised")

    original = write_lines(tmp_path / "raw", raw)
    for flags in (
        ["--compare", original],
        ["--compare", tmp_path / "t.en", "--references", original],
    ):
        table = rows(data, path, "--detokenize", *flags)
        assert table.last["translations"] == raw and table.last["bleu"] == pytest.approx(100)


def test_references_that_lost_words_to_the_dictionary_are_named(folder, student, text, tmp_path):
    shutil.rmtree(folder / "references")
    write_lines(tmp_path / "t.en", ["▁the", "▁the"])
    write_lines(tmp_path / "t.xx", ["▁ha", "▁Жук"])
    words = ["--srcdict", folder / "dict.en.txt", "--tgtdict", folder / "dict.xx.txt"]
    given = ["-s", "en", "-t", "xx", "--testpref", tmp_path / "t", "--destdir", folder, *words]
    stock("preprocess", *given)
    assert rows(folder, student).notes[0].startswith("line 2: the reference has unknown words")


@pytest.mark.parametrize("end", [[], [""], None], ids=["short", "filled up", "empty"])
def test_a_reference_file_that_lacks_a_line_stops_the_scoring(aligned, student, tmp_path, end):
    data = shutil.copytree(aligned, tmp_path / "data")
    for split in ("valid", "test"):
        file = data / "references" / f"{split}.xx"
        write_lines(file, [] if end is None else file.read_text().splitlines()[1:] + end)
    assert "test.xx has " in ext_error("evaluate-mt", data, "--path", student, "--cpu")
    with pytest.raises(ValueError, match=r"valid\.xx has .* the valid split has 13"):
        train(data, tmp_path / "run", *STUDENT, "--eval-bleu")


def test_a_source_that_is_too_long_is_named_and_no_line_shifts(prepared, student, text, tmp_path):
    sources, targets = ((text / f"test.{x}").read_text().splitlines() for x in ("en", "xx"))
    words = [
        "--sentencepiece",
        prepared / "sentencepiece.model",
        "--dict",
        prepared / "dict.en.txt",
    ]
    ext(*prepare(tmp_path, [sources[0], "the " * 1100, *sources[2:]], targets, "xx"), *words)
    expected = rows(prepared, student).ours["translations"]
    assert rows(tmp_path / "out", student).ours["translations"] == [expected[0], "", *expected[2:]]
    printed = ext("evaluate-mt", tmp_path / "out", "--path", student, "--cpu")
    assert "note: one pass, argmax, line 2: the source is too long" in printed


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("$1,000,000.50 or 1.000.000,50 € or 1 000 000,50", ["1000000.50"] * 3),
        ("1'250 in 1999 300 times, 3.5.", ["1250", "1999", "300", "3.5"]),
        ("A4-0027/99 at 10:30", ["4", "0027", "99", "10", "30"]),
        ("\uff12\uff10年 and \u0662\u0660 m²", ["20", "20"]),
    ],
)
def test_a_number_has_one_form_in_any_language(text, numbers):
    assert sorted(count_numbers(text).elements()) == sorted(numbers)


def test_numbers_that_are_lost_or_changed_do_not_come_through(prepared, student, tmp_path):
    sources = ["in 1999 and 1999", "$1,000,000 or 2.5", "the fox"]
    words = ["--sentencepiece", prepared / "sentencepiece.model"]
    ext(*prepare(tmp_path, sources, sources, "xx"), *words)
    test = TranslationTest(PreparedFolder(tmp_path / "out"), "test", 100)
    other = write_lines(tmp_path / "other", ["1999 19", "1 000 2,5 $", "the fox"])
    score = test.score_file(other, remove_repeats=False)
    assert (test.source_numbers, score.numbers, score.exact) == (4, 0.5, 1 / 3)


def test_the_teachers_score_is_fairseqs_for_every_row(aligned, student, teacher):
    given = ["--path", student, "--teacher", teacher, "--compare", aligned / "references/test.xx"]
    beam, ours, references = ext_json("evaluate-mt", aligned, *given, "--cpu")["rows"]
    output = stock("generate", aligned, "--path", teacher, "--score-reference")
    bits = []
    for (fields,) in lines_of(output, "P").values():
        bits += map(float, fields[0].split())
    expected = math.log(2) * sum(bits) / len(bits)
    assert references["teacher_score"] == pytest.approx(expected, abs=1e-3)
    assert ours["teacher_score"] < beam["teacher_score"] < 0 and ours["numbers"] is None
    assert "teacher's score" in ext("evaluate-mt", aligned, *given, "--cpu")
