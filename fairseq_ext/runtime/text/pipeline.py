"""Translating sentences, in rounds of batches, until nothing of them is lost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from fairseq_ext.runtime.batching import Row
from fairseq_ext.runtime.search.hypothesis import Hypothesis
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.runtime.text.numbers import changes_numbers
from fairseq_ext.runtime.text.sentences import CLAUSE_MARKS, TERMINATORS, Kept, Splitter
from fairseq_ext.runtime.text.source import Source, SourceReader
from fairseq_ext.runtime.text.target import Target, Word
from fairseq_ext.runtime.text.words import has_letters
from fairseq_ext.tokenization.languages import has_sentence_spaces
from fairseq_ext.tokenization.tokenizer import Tokenizer

_Decode = Callable[[list[Row]], list[Hypothesis]]

_ATTEMPTS = 3
# A student drops words of a sentence that is longer than those it has learnt from. So a source of
# over so many tokens, whose output has under this share of them, is also translated in halves.
_LONG_SENTENCE = 32
_SHORT_OUTPUT = 0.9
_GAIN = 1.15
"""The halves win if they give this many times the tokens."""
_FULL_STOPS = (".", "。")
_TO_NARROW = str.maketrans("，、；：", ",,;:")
_TO_WIDE = str.maketrans(",;:", "，；：")


class SentenceDetails(TypedDict):
    source: str
    translation: str
    score: float | None
    source_words: list[str]
    target_words: list[str]
    alignment: list[list[int]]


@dataclass(slots=True)
class Sentence:
    text: str
    source: Source
    goes_on: bool = False
    """Whether it is the first part of a sentence that was too long."""
    hides_numbers: bool = False
    attempt: int = 0
    target: Target | None = None
    """The best output so far."""
    parts: "Sequence[Sentence | Kept]" = ()
    """Its two halves and their joint, if it may be too long."""

    @property
    def written(self) -> int:
        """The tokens of its own output. A sentence without one stays as it is."""
        return len(self.target.hypothesis.tokens if self.target else self.source.tokens) - 1

    def flattened(self) -> "list[Sentence | Kept]":
        """Itself, or its parts if it has lost words that they have."""
        if not self.parts:
            return [self]
        parts = _flattened(self.parts)
        written = sum(part.written for part in parts if isinstance(part, Sentence))
        return [self] if self.target and written < _GAIN * self.written else parts


Part = Sentence | Kept


def _flattened(parts: Sequence[Part]) -> list[Part]:
    return [x for part in parts for x in ([part] if isinstance(part, Kept) else part.flattened())]


class Pipeline:
    """Without `split`, a sentence is cut only where it does not fit the model's limits."""

    def __init__(self, tokenizer: Tokenizer, search: Search, split: bool) -> None:
        self._tokenizer = tokenizer
        self._search = search
        self._split = split
        self._reader = SourceReader(tokenizer)
        self._spelling = self._reader.spelling
        self._finder = self._reader.finder
        self._target_lang = tokenizer.languages[1]
        self._splitter = Splitter(self._finder, tokenizer.languages, split)

    def parse(self, line: str) -> list[Part]:
        """A line without line breaks, as its sentences and the text around them."""
        if self._finder.is_plain(line):
            return [Sentence(line, self._reader.read_with(line, []))]
        return [
            part if isinstance(part, Kept) else Sentence(part, self._reader.read(part))
            for part in self._splitter.split(line)
            if part
        ]

    def translate(self, lines: list[list[Part]], decode: _Decode) -> list[list[Part]]:
        """Give each sentence its target. One that was too long is replaced by its parts."""
        waiting = [part for line in lines for part in line if isinstance(part, Sentence)]
        while waiting:
            ready = list[Sentence]()
            again = list[Sentence]()
            for sentence in (s for s in waiting if s.source.has_letters):
                if len(sentence.source.tokens) <= self._search.source_limit:
                    ready.append(sentence)
                else:
                    again += self._halve(sentence)
            outputs = decode([sentence.source.tokens for sentence in ready])
            for sentence, found in zip(ready, outputs, strict=True):
                again += self._review(sentence, found)
            waiting = again
        return list(map(_flattened, lines))

    def write(self, sentence: Sentence, words: list[Word] | None = None) -> str:
        """The translation, from its `words` if the caller has them.

        A sentence for which the model has no words stays as it is.
        """
        target = sentence.target
        if target is None:
            return sentence.text
        if target.is_finished and not sentence.goes_on:
            return target.text
        return target.write(self._words(sentence, target) if words is None else words)

    def describe(self, sentence: Sentence) -> SentenceDetails:
        target = sentence.target
        words = None
        score = None
        if target is None:
            source_words = target_words = sentence.text.split()
            links = list(range(len(source_words)))
        else:
            words = self._words(sentence, target)
            found = target.hypothesis
            source_words = target.source_words()
            target_words = [word.text for word in words]
            links = target.strengths(words).argmax(axis=0).tolist()
            scores = found.scores if self._search.is_ranked else target.evidence.scores
            score = self._search.score(found._replace(scores=scores))
        return {
            "source": sentence.text,
            "translation": self.write(sentence, words),
            "score": score,
            "source_words": source_words,
            "target_words": target_words,
            "alignment": [[source, i] for i, source in enumerate(links)],
        }

    def _review(self, sentence: Sentence, found: Hypothesis) -> list[Sentence]:
        """Take an output, and return what has to be decoded next for this sentence."""
        source = sentence.source
        if found.cut_short and (halves := self._halve(sentence)):
            sentence.target = None
            return halves
        target = Target(source, found, self._tokenizer, self._search)
        if not sentence.hides_numbers and changes_numbers(source.spelled, target.text):
            sentence.hides_numbers = True
            sentence.attempt = 0
            sentence.target = None
        else:
            is_usable = has_letters(target.text)
            if is_usable and (sentence.target is None or target.faults < sentence.target.faults):
                sentence.target = target
            sentence.attempt += 1
            if not (source.marks and target.faults) or sentence.attempt == _ATTEMPTS:
                return self._halve(sentence) if self._is_suspect(sentence) else []
        sentence.source = self._reader.read(sentence.text, sentence.hides_numbers, sentence.attempt)
        return [sentence]

    def _is_suspect(self, sentence: Sentence) -> bool:
        read = len(sentence.source.tokens) - 1
        is_short = sentence.target is None or sentence.written < _SHORT_OUTPUT * read
        return self._split and read > _LONG_SENTENCE and is_short

    def _halve(self, sentence: Sentence) -> list[Sentence]:
        if not (parts := self._splitter.halve(sentence.text)):
            return []
        first, joint, second = parts
        halves = [
            Sentence(text, self._reader.read(text), goes_on)
            for text, goes_on in ((first, True), (second, sentence.goes_on))
        ]
        sentence.parts = [halves[0], joint, halves[1]]
        return halves

    def _words(self, sentence: Sentence, target: Target) -> list[Word]:
        """The words of a translation, without a full stop that the source does not have.

        A model ends whatever it is given with one, even half a sentence, or a sentence whose own
        last sign it has not seen.
        """
        words = target.words(self._spelling)
        last_read = target.source.text[-1]
        last_sign = sentence.text[-1]
        hides_end = last_sign in TERMINATORS and last_sign != last_read
        wants_no_stop = (sentence.goes_on or hides_end) and last_read not in _FULL_STOPS
        if wants_no_stop and len(words) > 1 and words[-1].text in _FULL_STOPS:
            stop = words.pop()
            if last_read in CLAUSE_MARKS and words[-1].text not in CLAUSE_MARKS:
                widths = _TO_NARROW if has_sentence_spaces(self._target_lang) else _TO_WIDE
                words.append(Word(last_read.translate(widths), "", stop.column))
        return words
