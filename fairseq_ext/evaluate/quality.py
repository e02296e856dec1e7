"""Quality and speed of several ways to translate one split."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import eq
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from fairseq.data import data_utils
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest
from tqdm import tqdm

from fairseq_ext.bleu import build_bleu, is_tokenized, is_unspaced, needs_segmenting
from fairseq_ext.data.decoded import cutter, is_cut, read_translations
from fairseq_ext.data.folder import AGREEMENT, DISTILLED, PreparedFolder
from fairseq_ext.data.order import check_corpus_order
from fairseq_ext.estimates import spread
from fairseq_ext.files.text import name_lines, printable
from fairseq_ext.generate.scoring import score as score_texts
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.batching import CUT_SHORT, Row, System, translate_rows
from fairseq_ext.runtime.text.numbers import numbers_of
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.special_ids import EOS, UNK
from fairseq_ext.tokenization.tokenizer import Moses, encode

_Token = TypeVar("_Token")
_Item = TypeVar("_Item")


@dataclass
class Score:
    translations: list[str]
    bleu: float
    chrf: float
    adjacent_repeats: float
    """The share of output tokens that equal the one before."""
    sentences_per_second: float | None
    single_seconds: float | None = None
    """The mean time for a sentence that comes alone."""
    exact: float = 0.0
    """The share of translations that equal their references."""
    numbers: float | None = None
    """The share of the sources' numbers that their translations have too, if there are any."""
    teacher_score: float | None = None
    """The teacher's mean log-probability of an output token, end-of-sentence included, in nats."""
    tokenized_bleu: float | None = None
    bleu_p: float | None = None
    chrf_p: float | None = None
    bleu_margin: float | None = None
    """Half the width of BLEU's 95% bootstrap interval."""
    chrf_margin: float | None = None
    engine: str | None = None
    """What has run the model. A compared file has none."""
    signature: str | None = None
    """What a citation needs of a model that is neither a student nor the teacher."""
    notes: list[str] = field(default_factory=list)
    """What a reader of these figures must know."""


def without_repeats(row: Sequence[_Token]) -> list[_Token]:
    return [token for token, _ in groupby(row)]


def _p_value(result: Any, score: float, baseline: float) -> float:
    """sacreBLEU counts only the resamples with a larger gap, so it finds a tie significant."""
    return 1.0 if score == baseline else result.p_value


def _margin(result: Any) -> float:
    """Read half the width of the 95% interval from a result of sacreBLEU's bootstrap."""
    return float(result.ci)


def _lengths(texts: list[str]) -> np.ndarray:
    return np.array([len(text) for text in texts])


def _note(lines: list[int], text: str) -> list[str]:
    return [f"{name_lines([i + 1 for i in lines])}: {text}"] if lines else []


def first_usable(system: System, sources: Sequence[Row]) -> list[Row]:
    """Find the first source that is neither empty nor too long. The list has one, or none."""
    for source in sources:
        if 1 < len(source) <= system.source_limit:
            return [source]
    return []


class TranslationTest:
    """Scores joined subwords against the original references, where there are such.

    Where the teacher's text stands in for references, a line whose translation was dropped is
    translated, but counts in no score. `notes` says what a reader must know of all the scores.
    """

    def __init__(
        self,
        folder: PreparedFolder,
        split: str,
        max_tokens: int,
        tokenizer: str = "auto",
        references: Path | None = None,
        detokenize: bool = False,
        teacher: Teacher | None = None,
        trust_order: bool = False,
    ) -> None:
        self._folder = folder
        self._split = split
        self._max_tokens = max_tokens
        self._detokenize = detokenize
        self._teacher = teacher
        self.notes = list[str]()
        sources = folder.sources(split)
        self._sources = [sources[i].numpy() for i in range(len(sources))]
        texts = [self.source(line) for line in range(len(sources))]
        self.references = self._finish(
            folder.original_references(split, references) or self._decode_references()
        )
        is_agreement = not references and folder.scored_against(split) == DISTILLED
        is_trusted = trust_order or (folder.is_order_trusted and not references)
        if not is_trusted:
            place = references or f"the {split} split of {folder.path}"
            check_corpus_order(_lengths(texts), _lengths(self.references), place, is_agreement)
        self._scored_lines = list(range(len(sources)))
        if is_agreement:
            self._scored_lines = folder.scored_lines(split)
            dropped = sorted(set(range(len(sources))).difference(self._scored_lines))
            self.notes.append(f"the {split} split {AGREEMENT}")
            self.notes += _note(dropped, "the teacher's translation was dropped, so none is scored")
        self._numbers = [numbers_of(text) for text in self._scored(texts)]
        self.source_numbers = sum(found.total() for found in self._numbers)
        self._bleu = build_bleu(tokenizer, folder.target_lang, self._scored(self.references))
        self._chrf = CHRF(references=[self._scored(self.references)])
        if detokenize:
            self.notes.append("text that was tokenised has been detokenised, with Moses's rules")
        elif is_tokenized(self.references):
            self.notes.append(
                "the references are tokenised, so these are not scores of detokenised text; give "
                "--detokenize, and --references if you have the original ones"
            )
        if self._bleu.tokenizer_signature in ("13a", "intl") and is_unspaced(self.references):
            self.notes.append(
                "the references have no spaces between words, so BLEU means little; give "
                "--bleu-tokenizer zh, ja-mecab or char"
            )

    def _scored(self, items: Sequence[_Item]) -> list[_Item]:
        """From one item for each line of the split, pick those of the lines that count."""
        return [items[line] for line in self._scored_lines]

    def _decode_references(self) -> list[str]:
        rows = self._folder.targets(self._split, self._folder.scored_against(self._split))
        lost = [i for i in range(len(rows)) if UNK in rows[i]]
        self.notes += _note(
            lost, "the reference has unknown words, which nothing matches; give --references"
        )
        return [self._folder.target_text(rows[i], unknown="UNKNOWN") for i in range(len(rows))]

    def _finish(self, texts: list[str]) -> list[str]:
        if not (self._detokenize and is_tokenized(texts)):
            return texts
        return list(map(self._moses.join, texts))

    @cached_property
    def _moses(self) -> Moses:
        """For the target language. Its tokens are those of tokenised BLEU."""
        tokenizer_config = TokenizerConfig(
            tokenizer="moses", moses_no_dash_splits=True, moses_no_escape=True
        )
        return Moses(tokenizer_config, self._folder.target_lang, self._folder.target_lang)

    @property
    def signature(self) -> str:
        return str(self._bleu.get_signature())

    def source(self, line: int) -> str:
        return self._folder.source_text(self._sources[line])

    def run(
        self,
        name: str,
        system: System,
        singles: int | None = None,
        sources: Sequence[Row] | None = None,
    ) -> Score:
        """Translate the split in batches and `singles` sentences alone, and time and score that.

        `sources` are the split's own, for a system that needs them in another form.
        """
        if sources is None:
            sources = self._sources
        # An engine prepares itself at its first use.
        translate_rows(system, first_usable(system, sources), 1)
        with tqdm(desc=printable(name), total=len(sources), unit=" sentences") as bar:
            start = time.perf_counter()
            settings = self._max_tokens, bar.update, system.workers
            outputs = translate_rows(system, sources, *settings)
            speed = len(outputs) / (time.perf_counter() - start)
        rows = [one.tokens for one in outputs]
        score = self.score(rows, speed)
        limit = system.source_limit
        alone = [sources[i] for i in spread(len(rows), singles)] if singles else []
        for _ in range(2 if alone else 0):  # A GPU first records a graph for each length.
            start = time.perf_counter()
            for source in alone:
                translate_rows(system, [source], 1)
            score.single_seconds = (time.perf_counter() - start) / len(alone)
        score.notes += _note(
            [i for i, source in enumerate(sources) if len(source) > limit],
            f"the source is too long, at over {limit - 1} tokens; an empty translation is scored",
        )
        score.notes += _note([i for i, one in enumerate(outputs) if one.cut_short], CUT_SHORT)
        return score

    def score(self, rows: list[list[int]], speed: float | None = None) -> Score:
        """Each row ends in end-of-sentence."""
        texts = [self._folder.target_text(row) for row in rows]
        return self._score(texts, [row[:-1] for row in rows], rows, speed)

    def compare(self, path: Path, remove_repeats: bool) -> Score:
        """Of another system's output. Raw text is scored as it is, and subwords are only joined."""
        folder = self._folder
        notes = []
        texts = read_translations(folder, self._split, path, "DH")
        scheme = folder.subword_scheme
        if scheme and is_cut(texts, scheme):
            rows = [text.split() for text in texts]
            if remove_repeats:
                rows = list(map(without_repeats, rows))
                notes.append("its repeated subwords are removed too")
            texts = [data_utils.post_process(" ".join(row), scheme) for row in rows]
        else:
            rows = list(map(cutter(folder, self._split), texts))
        tokens = [encode(folder.target_dictionary.indices, row) for row in rows]
        score = self._score(texts, rows, tokens, None)
        blank = [i for i, text in enumerate(texts) if self.references[i] and not text]
        score.notes += notes + _note(blank, "the translation is blank")
        return score

    def _score(
        self,
        texts: list[str],
        words: Sequence[Sequence[Any]],
        rows: list[list[int]],
        speed: float | None,
    ) -> Score:
        """`words` tell the unknown words apart. `rows` has their ids, and end-of-sentence."""
        translations = self._finish(texts)
        texts = self._scored(translations)
        words = self._scored(words)
        bleu, chrf = (metric.corpus_score(texts, None).score for metric in (self._bleu, self._chrf))
        repeats = sum(len(row) - len(without_repeats(row)) for row in words)
        score = Score(translations, bleu, chrf, repeats / max(sum(map(len, words)), 1), speed)
        score.exact = sum(map(eq, texts, self._scored(self.references))) / len(texts)
        if self.source_numbers:
            kept = (found & numbers_of(t) for found, t in zip(self._numbers, texts, strict=True))
            score.numbers = sum(found.total() for found in kept) / self.source_numbers
        if self._teacher:
            score.teacher_score = self._mean_log_prob(self._teacher, self._scored(rows))
        return score

    def _mean_log_prob(self, teacher: Teacher, rows: list[list[int]]) -> float | None:
        """Pairs that are too long for the teacher are left out."""
        sources = self._scored(self._sources)
        most = teacher.max_positions()
        pairs = zip(sources, rows, strict=True)
        texts = [row if len(s) <= most[0] and len(row) <= most[1] else [] for s, row in pairs]
        prompts = [Prompt([EOS], source.tolist()) for source in sources]
        found = score_texts(FairseqModel(teacher), prompts, texts, "the teacher")
        return -float(torch.cat([one.losses for one in found]).mean()) if any(texts) else None

    def add_tokenized_bleu(self, scores: list[Score]) -> None:
        """Cased BLEU on Moses tokens, which is what Gu et al. report."""
        lang = self._folder.target_lang
        if needs_segmenting(lang):
            self.notes.append(f"Moses cannot tokenise '{lang}', so there is no tokenised BLEU")
            return

        def cut(lines: list[str]) -> list[str]:
            return list(map(self._moses.cut, self._scored(lines)))

        metric = BLEU(tokenize="none", force=True, references=[cut(self.references)])
        for score in scores:
            score.tokenized_bleu = metric.corpus_score(cut(score.translations), None).score

    def add_bootstrap(self, scores: list[Score], baseline: Score) -> None:
        """Give each score its margins, and each other than `baseline` its p-values against it."""
        others = [score for score in scores if score is not baseline]
        texts = [self._scored(score.translations) for score in (baseline, *others)]
        systems: Any = [(str(number), own) for number, own in enumerate(texts)]
        metrics = {"BLEU": self._bleu, "chrF2": self._chrf}
        _, results = PairedTest(systems, metrics, None, test_type="bs")()
        for score, bleu, chrf in zip(
            others, results["BLEU"][1:], results["chrF2"][1:], strict=True
        ):
            score.bleu_p = _p_value(bleu, score.bleu, baseline.bleu)
            score.chrf_p = _p_value(chrf, score.chrf, baseline.chrf)
        for score, bleu, chrf in zip(
            [baseline, *others], results["BLEU"], results["chrF2"], strict=True
        ):
            score.bleu_margin = _margin(bleu)
            score.chrf_margin = _margin(chrf)
