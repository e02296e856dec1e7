"""The order of a vocabulary's ids changes neither the spelling nor the calibration of int8."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq.data import Dictionary

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.nat.engines import tracing
from fairseq_ext.nat.engines.stages import StudentStages, TeacherStages
from fairseq_ext.nat.student.shortlist import Shortlist
from fairseq_ext.runtime.onnx.exported import load_export
from fairseq_ext.runtime.text.source import SourceReader
from fairseq_ext.tokenization.frequency import frequency_order
from fairseq_ext.tokenization.subwords import SentencePieces, TokenizerJson
from fairseq_ext.tokenization.tokenizer import Tokenizer
from tests.data.test_subwords import learn
from tests.support import STUDENT, TEACHER, build, ext, prepare
from tests.translators import save_translator, tokenizer_of

SPECIAL = Dictionary().symbols
GERMAN = [
    *["Der Weg führt zum Essen , und wir leben gut ."] * 9,
    *["Das Leben geht weg , und wir essen gut ."] * 3,
]
SHOUTED = "DER WEG UND ESSEN UND LEBEN ."
ORDINARY = "Der Weg und Essen und leben ."


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


def dictionary_of(counts):
    dictionary = Dictionary()
    for symbol, count in counts:
        dictionary.add_symbol(symbol, count)
    return dictionary


@pytest.mark.parametrize("seed", range(4))
def test_counts_give_the_same_spelling_in_any_order(seed, tmp_path):
    ext(*prepare(tmp_path, ["Yes ."] * len(GERMAN), GERMAN))
    folder = PreparedFolder(tmp_path / "out")
    lines = (folder.path / "dict.de.txt").read_text().splitlines()
    (folder.path / "dict.de.txt").write_text("\n".join(shuffled(lines, seed)))
    tokenizer = Vocabularies(folder.path, "de", "en").tokenizer()
    assert SourceReader(tokenizer).read_sentence(SHOUTED).spelled == ORDINARY


@pytest.mark.parametrize("order", [sorted, lambda symbols: sorted(symbols, key=str.swapcase)])
def test_without_counts_the_subword_models_scores_give_the_spelling(order, tmp_path):
    others = [f"wort{number}" for number in shuffled(range(100), 0)]
    lines = [*GERMAN, "der", *(" ".join(others[:count]) for count in range(100))]
    subwords = SentencePieces(learn(tmp_path / "model", lines, 200, model_type="word"))
    symbols = [*SPECIAL, *order(subwords.vocabulary())]
    tokenizer = Tokenizer(subwords, symbols, symbols, ("de", "en"))
    assert SourceReader(tokenizer).read_sentence(SHOUTED).spelled == ORDINARY


@pytest.mark.parametrize(("family", "common", "rare"), [("t5", "e", "▁c"), ("bart", "he", "▁the")])
def test_a_tokenizer_file_has_scores_too(family, common, rare, tmp_path):
    tokenizer_of(family, tmp_path).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    subwords = TokenizerJson(tmp_path / "tokenizer.json")
    assert subwords.score(common) > subwords.score(rare) > subwords.score("Ж")


@pytest.mark.parametrize("counts", [[], [1] * 8, [1] * 7 + [0], list(range(8))])
def test_an_order_stands_where_nothing_speaks_against_it(counts):
    symbols = [*SPECIAL, "of", "in", "by", "at"]
    scores = {"of": -2, "in": -1, "by": -3, "at": -4}
    assert frequency_order(symbols, counts, mock.Mock(score=scores.get)).tolist() == [*range(8)]


@pytest.mark.parametrize("flags", [[], ["--separate-dictionaries"]])
def test_a_learnt_dictionary_keeps_its_order_in_an_export_without_counts(flags, text, tmp_path):
    languages = ["-s", "en", "-t", "xx", "--vocab-size", 300]
    ext("prepare", *languages, "--train", text / "train", *flags, "--out", tmp_path / "out")
    tokenizer = PreparedFolder(tmp_path / "out").tokenizer()
    order = frequency_order(tokenizer.source, (), tokenizer.subwords)
    assert order.tolist() == list(range(len(tokenizer.source)))


def test_an_alphabetical_translator_is_imported_with_counts_of_its_frequencies(tmp_path):
    ext("import-hf", save_translator("marian", tmp_path / "hub"), "--out", tmp_path / "teacher")
    words = Vocabularies(tmp_path / "teacher", "en", "de")
    for tokenizer in words.tokenizer(), words.target_tokenizer():
        order = frequency_order(tokenizer.source, tokenizer.source_counts)[len(SPECIAL) :]
        scores = [tokenizer.subwords.score(tokenizer.source[token]) for token in order]
        assert scores == sorted(scores, reverse=True) and len(set(scores)) > 10


@pytest.mark.parametrize(
    ("flags", "kind", "stage", "names"),
    [
        (STUDENT, StudentStages, "encode", ["tokens"]),
        (TEACHER, TeacherStages, "rank", ["tokens", "outputs"]),
    ],
)
def test_int8_is_calibrated_on_the_same_sentences_in_any_order(flags, kind, stage, names):
    counts = [(f"w{rank}", 100 - rank) for rank in range(12)]

    def sentences(dictionary):
        with mock.patch("tests.support.dictionary", return_value=dictionary):
            model = build(*flags)[0].eval().requires_grad_(False)
        with mock.patch.object(tracing, "quantize", lambda _, inputs: list(inputs)):
            batches = tracing.trace_graph(kind(model), stage, "int8")
        symbols = np.array(dictionary.symbols)
        return [symbols[batch[name]].tolist() for batch in batches for name in names]

    expected = sentences(dictionary_of(counts))
    assert sentences(dictionary_of(shuffled(counts, 0))) == expected
    assert str(expected).count("'w0'") > 3 * str(expected).count("'w9'") > 0


def test_a_shortlist_is_filled_up_with_the_most_frequent_tokens():
    words = dictionary_of(shuffled([(f"w{rank}", 500 - rank) for rank in range(200)], 0))
    shortlist = Shortlist(words, words)
    shortlist.add(torch.tensor([words.index("w199")]))
    expected = {*SPECIAL, "w199", *(f"w{rank}" for rank in range(59))}
    assert {words[token] for token in shortlist.tokens.tolist()} == expected


def test_an_export_keeps_the_counts_of_its_source_dictionary(exported, aligned):
    tokenizer, _ = load_export(exported, {})
    assert tokenizer.source_counts == PreparedFolder(aligned).source_dictionary.count
