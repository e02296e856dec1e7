"""A `Translator` whose model is a plain function of the subwords, so that results are known."""

import io
import string
from functools import cache
from unittest import mock

import numpy as np
import sentencepiece

from fairseq_ext import Translator
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.search.engine import Engine, Sharing, Traits
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.tokenization.special_ids import EOS, PAD
from fairseq_ext.tokenization.subwords import SentencePieces
from fairseq_ext.tokenization.tokenizer import Tokenizer

WORDS = """a the dog cat man woman black huge runs sees sleeps sings and on in with beach street
    Boston NATO I""".split()  # noqa: SIM905
CHARACTERS = f"{string.ascii_letters}{string.digits}.,;:!?'\"()-%&$ßé你好我很。，！"


@cache
def _subword_model():
    model = io.BytesIO()
    lines = [" ".join(WORDS), " ".join(CHARACTERS)] * 20
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


class MockEngine(Engine):
    """`model` maps a list of subwords to a list of subwords. The copies are spread evenly."""

    sharing = Sharing.ANY
    guide = None

    def __init__(self, model, symbols, limits):
        self.traits = Traits(*limits, rules=("argmax",))
        self.sources = []
        self._model = model
        self._symbols = symbols

    def _output(self, row):
        written = self._model([self._symbols[token] for token in row if token > EOS])
        return [self._symbols.index(symbol) for symbol in written][: self.traits.target_limit - 1]

    def run(self, stage, tokens, states=None, rows=None, copies=None, width=None, **_):
        if stage == "encode":
            copies = np.zeros_like(tokens)
            for own, row in zip(copies, tokens, strict=True):
                length = (row > EOS).sum()
                size = len(self._output(row))
                own[: length + 1] = *np.diff(np.arange(length + 1) * size // length), 1
            return [tokens, tokens, np.zeros(1), copies]
        outputs = np.full((len(rows), width), PAD)
        for output, row, size in zip(outputs, states[rows], copies.sum(axis=1) - 1, strict=True):
            output[: size + 1] = *(self._output(row) + [4] * size)[:size], EOS
            if stage == "decode":
                self.sources.append("".join(self._symbols[t] for t in row if t > EOS))
        if stage == "decode":
            return [outputs]
        columns = np.arange(len(self._symbols))[None]
        return [12 * np.eye(len(self._symbols), dtype=np.float32)[outputs], columns]


def mock_translator(model=list, languages=("en", "de"), limits=(999, 999), without=(), **options):
    """By default it copies. Its `read` is the list of the sentences that its model was given."""
    subwords = SentencePieces(mock.Mock(read_bytes=_subword_model))
    symbols = ["<s>", "<pad>", "</s>", "<unk>"]
    symbols += [piece for piece in subwords.vocabulary() if piece not in without]
    engine = MockEngine(model, symbols, limits)
    opened = Tokenizer(subwords, symbols, symbols, languages), Search(Decoding(), engine)
    with mock.patch("fairseq_ext.translator.load_export", return_value=opened):
        translator = Translator("mock", **options)
    translator.read = engine.sources
    return translator


def sentences_read(line, **options):
    """What the model is given for a line."""
    translator = mock_translator(**options)
    translator.translate([line], max_tokens=1)
    return sorted(text.replace("▁", " ").strip() for text in translator.read)
