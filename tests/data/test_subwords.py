"""Text comes out of the subwords as it went in, or the user is told."""

import os
import random
import shutil
import signal
import threading
import time
import unicodedata

import pytest
import sentencepiece
from fairseq.data import Dictionary
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE, SentencepieceConfig

from fairseq_ext import InputError, Translator, cli
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.tokenization.subwords import MergeCodes, SentencePieces
from fairseq_ext.tokenization.tokenizer import Tokenizer
from tests.support import ext, ext_error, prepare, stock, write_lines

AWKWARD = ["3 m² und ½ l …", "你好，世界！", "ﬁn ｶﾞ ™ ①", "می\u200cخواهم 👨\u200d👩", "한국어 Café"]


def learn(path, lines, size, **settings):
    with path.open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=size,
            **{"model_type": "bpe", "hard_vocab_limit": False, "minloglevel": 2} | settings,
        )
    return path


def targets(path):
    folder = PreparedFolder(path)
    return [folder.target_text(row) for row in folder.targets("train", "references")]


def test_a_new_model_changes_no_character_and_cleans_as_our_reader_does(tmp_path, caplog):
    ext(*prepare(tmp_path, AWKWARD, AWKWARD))
    assert targets(tmp_path / "out") == AWKWARD and "rewrites" not in caplog.text
    model = sentencepiece.SentencePieceProcessor(str(tmp_path / "out" / "sentencepiece.model"))
    for line in AWKWARD:  # As the stock commands hand it over.
        saved = "\ufeff" + unicodedata.normalize("NFD", line).replace(" ", "\t\xa0") + "\r"
        assert model.encode(saved) == model.encode(line)


def test_a_given_model_that_normalises_keeps_doing_so_with_a_warning(tmp_path, caplog):
    model = learn(tmp_path / "nfkc", AWKWARD, 100)
    ext(*prepare(tmp_path, ["a", "b"], ["plain", "3 m²"]), "--sentencepiece", model)
    assert targets(tmp_path / "out") == ["plain", "3 m2"]
    assert "rewrites characters of" in caplog.text and "t.de at line 2" in caplog.text


def test_too_many_characters_name_the_flag(tmp_path):
    lines = ["".join(map(chr, range(0x4E00 + i, 0x4E0A + i))) for i in range(0, 200, 10)]
    message = ext_error(*prepare(tmp_path, lines, lines), "--vocab-size", 100)
    assert "--vocab-size 100" in message and "need 204" in message


def test_bytes_become_characters_everywhere(tmp_path):
    model = learn(tmp_path / "bytes", ["cafe au lait"], 300, byte_fallback=True)
    lines = ["café", "é 你好 au lait 🙂"]
    ext(*prepare(tmp_path, lines, lines), "--sentencepiece", model)
    folder = PreparedFolder(tmp_path / "out")
    words = folder.target_dictionary
    tokenizer = folder.tokenizer()
    rows = [row.tolist() for row in folder.targets("train", "references")]
    assert "<0xC3> <0xA9>" in words.string(rows[0])
    assert [*map(tokenizer.text, rows)] == targets(folder.path) == lines

    bpe = SentencepieceBPE(SentencepieceConfig(sentencepiece_model=str(model)))
    assert [bpe.decode(words.string(row)) for row in rows] == lines
    assert [words.string(row, "sentencepiece") for row in rows] == lines
    shutil.copy(folder.path / "dict.de.txt", tmp_path / "dict.txt")
    assert TextFolder(tmp_path).text(rows[0]) == " café\n"


def test_stray_bytes_neither_fail_nor_split_a_line(prepared):
    symbols = [*Dictionary().symbols, "▁a", "<0x0A>", "<0xC3>", "<0x", "41>"]
    tokenizer = Tokenizer(
        SentencePieces(prepared / "sentencepiece.model"), [], symbols, ("en", "de")
    )
    assert tokenizer.text([4, 5, 6, 4, 7, 8]) == "a \ufffd a<0x41>"


def test_a_subword_model_of_another_dictionary_is_refused(aligned, student, text, tmp_path):
    data = shutil.copytree(aligned, tmp_path / "data")
    model = learn(data / "sentencepiece.model", (text / "train.txt").open(), 60)
    given = ["--sentencepiece", model, "--dict", data / "dict.en.txt"]
    for command in (
        ["translate", data, "--path", student, "--input", text / "test.en"],
        ["explain", data, "--path", student, "--text", "the fox"],
        ["export", data, "--path", student, "--out", tmp_path / "model"],
        ["distill", data, "--from", text / "train.xx"],
        [*prepare(tmp_path, ["the fox"], ["libe"]), *given],
    ):
        assert f"of the dictionary's words are unknown to {model}" in ext_error(*command)


def test_a_larger_model_than_the_dictionarys_is_refused_by_its_text(text, tmp_path):
    lines = (text / "train.en").read_text().splitlines()
    small = sentencepiece.SentencePieceProcessor(str(learn(tmp_path / "small", lines, 35)))
    symbols = [small.id_to_piece(i) for i in range(len(small))]
    large = SentencePieces(learn(tmp_path / "large", lines, 300))
    tokenizer = Tokenizer(large, symbols, symbols, ("en", "de"))
    with pytest.raises(InputError, match="large does not belong to that dictionary"):
        tokenizer.check_unknown_share([tokenizer.cut(line) for line in lines], "the text")


def test_unknown_subwords_are_reported_with_their_share(aligned, student, caplog, tmp_path):
    assert Translator(aligned, student).translate(["Ж Ю"] * 30) == ["Ж Ю"] * 30  # No mismatch.
    assert "not in the dictionary" not in caplog.text
    ext("explain", aligned, "--path", student, "--text", "Ж Ю", "--cpu")
    assert "2 of the 4 tokens (50%) in the sentence" in caplog.text
    raw = ["--bpe", "sentencepiece", "--sentencepiece-model", aligned / "sentencepiece.model"]
    typed = ["--input", write_lines(tmp_path / "typed", ["Ж Ю"]), "--path", student]
    stock("interactive", aligned, "--task", "translation_distill", *raw, *typed)
    assert "2 of the 4 tokens (50%) in this input" in caplog.text


@pytest.mark.parametrize("flags", [[], ["--separate-dictionaries"]])
def test_a_new_dictionary_has_every_subword_of_its_characters(tmp_path, flags):
    ext(*prepare(tmp_path, ["microscope chips"], ["Überall"]), *flags)
    tokenizer = PreparedFolder(tmp_path / "out").tokenizer()
    assert set(tokenizer.cut("microchip is ships")) <= set(tokenizer.source)
    assert (set(tokenizer.subwords.vocabulary()) <= set(tokenizer.source)) == (not flags)


def test_a_given_dictionary_gets_words_in_the_subwords_that_it_has(
    prepared, text, tmp_path, caplog
):
    lines = (prepared / "dict.en.txt").read_text().splitlines()
    given = write_lines(tmp_path / "dict.txt", [x for x in lines if not x.startswith("▁near ")])
    sources = ["the fox met the owl near the river ."]
    model = prepared / "sentencepiece.model"
    ext(*prepare(tmp_path, sources, sources), "--sentencepiece", model, "--dict", given)
    assert len(given.read_text().splitlines()) == len(lines) - 1
    assert targets(tmp_path / "out") == sources and "not in the dictionary" not in caplog.text


def test_merge_codes_are_cut_further_too(tmp_path):
    codes = MergeCodes(write_lines(tmp_path / "codes", ["#version: 0.2", "a b", "ab c</w>"]))
    known = {"a@@", "b@@", "ab@@", "c"}
    assert codes.split_unknown([*codes.cut("abc"), "aba@@", "x"], known) == [
        "ab@@",
        "c",
        "ab@@",
        "a@@",
        "x",
    ]


def test_a_dictionary_that_overwrites_symbols_stays_usable(prepared, text, tmp_path):
    lines = (prepared / "dict.en.txt").read_text().splitlines()
    marked = [f"{line} #fairseq:overwrite" for line in ("<unk> 1", "</s> 1", lines[0])]
    given = write_lines(tmp_path / "dict.txt", [*marked[:2], *lines, marked[2]])
    sides = [(text / f"test.{lang}").read_text().splitlines() for lang in ("en", "xx")]
    model = prepared / "sentencepiece.model"
    ext(*prepare(tmp_path, *sides), "--sentencepiece", model, "--dict", given)
    assert targets(tmp_path / "out") == sides[1]
    saved = Dictionary.load(str(tmp_path / "out" / "dict.de.txt"))
    assert saved.symbols == Dictionary.load(str(given)).symbols


@pytest.mark.slow
def test_an_interrupt_stops_the_learning_and_leaves_nothing(tmp_path):
    generator = random.Random(0)
    lines = [generator.randbytes(600).hex(" ", 12) for _ in range(4000)]  # Minutes of learning.
    command = [*prepare(tmp_path, lines, lines[::-1]), "--vocab-size", 900_000]
    timer = threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT))
    # A shell starts its background jobs with this signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    start = time.monotonic()
    try:
        assert cli.main([*map(str, command)]) == 130
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < 20 and sorted(os.listdir(tmp_path)) == ["t.de", "t.en"]
