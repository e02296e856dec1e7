"""Quality and speed of several ways to translate one split."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from fairseq.data import data_utils
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest
from tqdm import tqdm

from fairseq_ext.bleu import build_bleu, is_tokenized, is_unspaced, needs_segmenting
from fairseq_ext.data.decoded import are_subwords, read_translations, target_cutter
from fairseq_ext.data.folder import AGREEMENT, DISTILLED, PreparedFolder
from fairseq_ext.data.order import check_corpus_order
from fairseq_ext.estimates import evenly_spaced
from fairseq_ext.files.display import name_lines, printable
from fairseq_ext.generate.scoring import score_texts
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.batching import CUT_SHORT, Output, Row, System, translate_rows
from fairseq_ext.runtime.text.numbers import count_numbers
from fairseq_ext.tokenization.special_ids import EOS, UNK
from fairseq_ext.tokenization.tokenizer import Moses, TokenizerConfig, encode_subwords

_Token = TypeVar("_Token")
_Item = TypeVar("_Item")

_SPACE_BOUND_TOKENIZERS = ("13a", "intl")
"""Those of sacreBLEU that find words by the spaces between them."""


@dataclass
class Score:
    """The figures of one way to translate a split."""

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


class Example(NamedTuple):
    source: str
    reference: str


def without_repeats(row: Sequence[_Token]) -> list[_Token]:
    """Drop each token that equals the one before."""
    return [token for token, _ in groupby(row)]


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
        self.notes: list[str] = []

        stored_sources = folder.sources(split)
        self._sources = [stored_sources[line].numpy() for line in range(len(stored_sources))]
        self._source_texts = [folder.source_text(source) for source in self._sources]
        self.references = self._read_references(references)

        is_agreement = not references and folder.scored_against(split) == DISTILLED
        is_trusted = trust_order or (folder.is_order_trusted and not references)
        if not is_trusted:
            place = references or f"the {split} split of {folder.path}"
            source_lengths = _lengths(self._source_texts)
            check_corpus_order(source_lengths, _lengths(self.references), place, is_agreement)
        self._scored_lines = self._choose_scored_lines(is_agreement)

        self._numbers = [count_numbers(text) for text in self._scored(self._source_texts)]
        self.source_numbers = sum(numbers.total() for numbers in self._numbers)
        self._bleu = build_bleu(tokenizer, folder.target_lang, self._scored(self.references))
        self._chrf = CHRF(references=[self._scored(self.references)])
        self._note_tokenization()

    def _read_references(self, file: Path | None) -> list[str]:
        """Read the original references, or else decode the folder's stored targets."""
        folder = self._folder
        texts = folder.original_references(self._split, file)
        if not texts:
            targets = folder.targets(self._split, folder.scored_against(self._split))
            lines = range(len(targets))
            self.notes += _note_on_lines(
                [line for line in lines if UNK in targets[line]],
                "the reference has unknown words, which nothing matches; give --references",
            )
            texts = [folder.target_text(targets[line], unknown="UNKNOWN") for line in lines]
        return self._detokenize_if_asked(texts)

    def _choose_scored_lines(self, is_agreement: bool) -> list[int]:
        every_line = range(len(self._sources))
        if not is_agreement:
            return list(every_line)
        scored = self._folder.scored_lines(self._split)
        dropped = sorted(set(every_line).difference(scored))
        self.notes.append(f"the {self._split} split {AGREEMENT}")
        self.notes += _note_on_lines(
            dropped, "the teacher's translation was dropped, so none is scored"
        )
        return scored

    def _note_tokenization(self) -> None:
        """Note where the references' tokens and spaces change what the scores mean."""
        if self._detokenize:
            self.notes.append("text that was tokenised has been detokenised, with Moses's rules")
        elif is_tokenized(self.references):
            self.notes.append(
                "the references are tokenised, so these are not scores of detokenised text; give "
                "--detokenize, and --references if you have the original ones"
            )
        needs_spaces = self._bleu.tokenizer_signature in _SPACE_BOUND_TOKENIZERS
        if needs_spaces and is_unspaced(self.references):
            self.notes.append(
                "the references have no spaces between words, so BLEU means little; give "
                "--bleu-tokenizer zh, ja-mecab or char"
            )

    def _scored(self, items: Sequence[_Item]) -> list[_Item]:
        """From one item for each line of the split, pick those of the lines that count."""
        return [items[line] for line in self._scored_lines]

    def _detokenize_if_asked(self, texts: list[str]) -> list[str]:
        if self._detokenize and is_tokenized(texts):
            return [self._moses.join(text) for text in texts]
        return texts

    @cached_property
    def _moses(self) -> Moses:
        """Moses's rules for the target language. Its tokens are those of tokenised BLEU."""
        tokenizer_config = TokenizerConfig(
            tokenizer="moses", moses_no_dash_splits=True, moses_no_escape=True
        )
        return Moses(tokenizer_config, self._folder.target_lang, self._folder.target_lang)

    @property
    def signature(self) -> str:
        return str(self._bleu.get_signature())

    def examples(self) -> list[Example]:
        """List the source and the reference of each line."""
        pairs = zip(self._source_texts, self.references, strict=True)
        return [Example(source, reference) for source, reference in pairs]

    def measure_system(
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
            outputs = translate_rows(system, sources, self._max_tokens, bar.update, system.workers)
            speed = len(outputs) / (time.perf_counter() - start)

        score = self.score_tokens([output.tokens for output in outputs], speed)
        if singles:
            chosen = [sources[line] for line in evenly_spaced(len(sources), singles)]
            _time_one_at_a_time(system, chosen)  # A GPU first records a graph for each length.
            score.single_seconds = _time_one_at_a_time(system, chosen)
        score.notes += _notes_on_limits(system, sources, outputs)
        return score

    def score_tokens(self, rows: list[list[int]], speed: float | None = None) -> Score:
        """Score translations that are given as token ids, each with its end-of-sentence."""
        texts = [self._folder.target_text(row) for row in rows]
        subwords = [row[:-1] for row in rows]
        return self._score(texts, subwords, rows, speed)

    def score_file(self, path: Path, remove_repeats: bool) -> Score:
        """Score another system's output. Raw text stays as it is, and subwords are only joined."""
        folder = self._folder
        notes = []
        texts = read_translations(folder, self._split, path, "DH")
        scheme = folder.subword_scheme
        if scheme and are_subwords(texts, scheme):
            subwords = [text.split() for text in texts]
            if remove_repeats:
                subwords = [without_repeats(row) for row in subwords]
                notes.append("its repeated subwords are removed too")
            texts = [data_utils.post_process(" ".join(row), scheme) for row in subwords]
        else:
            cut_into_subwords = target_cutter(folder, self._split)
            subwords = [cut_into_subwords(text) for text in texts]

        rows = [encode_subwords(folder.target_dictionary.indices, row) for row in subwords]
        score = self._score(texts, subwords, rows, None)
        blank = [line for line, text in enumerate(texts) if self.references[line] and not text]
        score.notes += notes + _note_on_lines(blank, "the translation is blank")
        return score

    def _score(
        self,
        texts: list[str],
        subwords: Sequence[Sequence[int | str]],
        rows: list[list[int]],
        speed: float | None,
    ) -> Score:
        """Score the translations, which come in three forms.

        `subwords` tell the unknown ones apart. `rows` has their ids, and end-of-sentence.
        """
        translations = self._detokenize_if_asked(texts)
        scored = self._scored(translations)
        return Score(
            translations=translations,
            bleu=self._bleu.corpus_score(scored, None).score,
            chrf=self._chrf.corpus_score(scored, None).score,
            adjacent_repeats=_share_of_repeats(self._scored(subwords)),
            sentences_per_second=speed,
            exact=self._share_exact(scored),
            numbers=self._share_of_numbers_kept(scored),
            teacher_score=self._mean_teacher_log_prob(self._scored(rows)),
        )

    def _share_exact(self, translations: list[str]) -> float:
        pairs = zip(translations, self._scored(self.references), strict=True)
        return sum(translation == reference for translation, reference in pairs) / len(translations)

    def _share_of_numbers_kept(self, translations: list[str]) -> float | None:
        if not self.source_numbers:
            return None
        kept = 0
        for in_source, translation in zip(self._numbers, translations, strict=True):
            in_both = in_source & count_numbers(translation)
            kept += in_both.total()
        return kept / self.source_numbers

    def _mean_teacher_log_prob(self, rows: list[list[int]]) -> float | None:
        """Have the teacher, if there is one, score the pairs that are not too long for it."""
        if not self._teacher:
            return None
        source_limit, target_limit = self._teacher.max_positions()
        prompts = []
        targets = []
        for source, row in zip(self._scored(self._sources), rows, strict=True):
            fits = len(source) <= source_limit and len(row) <= target_limit
            prompts.append(Prompt([EOS], source.tolist()))
            targets.append(row if fits else [])
        results = score_texts(FairseqModel(self._teacher), prompts, targets, "the teacher")
        if not any(targets):
            return None
        losses = torch.cat([result.losses for result in results])
        return -float(losses.mean())

    def add_tokenized_bleu(self, scores: list[Score]) -> None:
        """Give each score its cased BLEU on Moses tokens, which is what Gu et al. report."""
        lang = self._folder.target_lang
        if needs_segmenting(lang):
            self.notes.append(f"Moses cannot tokenise '{lang}', so there is no tokenised BLEU")
            return

        def tokenize(lines: list[str]) -> list[str]:
            return [self._moses.cut(line) for line in self._scored(lines)]

        metric = BLEU(tokenize="none", force=True, references=[tokenize(self.references)])
        for score in scores:
            score.tokenized_bleu = metric.corpus_score(tokenize(score.translations), None).score

    def add_bootstrap(self, scores: list[Score], baseline: Score) -> None:
        """Give each score its margins, and each other than `baseline` its p-values against it."""
        others = [score for score in scores if score is not baseline]
        baseline_first = [baseline, *others]
        systems: Any = []  # sacreBLEU declares another type than it takes.
        for number, score in enumerate(baseline_first):
            systems.append((str(number), self._scored(score.translations)))
        metrics = {"BLEU": self._bleu, "chrF2": self._chrf}
        _, results = PairedTest(systems, metrics, None, test_type="bs")()

        for number, score in enumerate(baseline_first):
            bleu = results["BLEU"][number]
            chrf = results["chrF2"][number]
            score.bleu_margin = _margin(bleu)
            score.chrf_margin = _margin(chrf)
            if score is not baseline:
                score.bleu_p = _p_value(bleu, score.bleu, baseline.bleu)
                score.chrf_p = _p_value(chrf, score.chrf, baseline.chrf)


def _p_value(result: Any, score: float, baseline: float) -> float:
    """Read the p-value from a result of sacreBLEU's bootstrap, or give 1 for a tie.

    sacreBLEU counts only the resamples with a larger gap, so it finds a tie significant.
    """
    return 1.0 if score == baseline else result.p_value


def _margin(result: Any) -> float:
    """Read half the width of the 95% interval from a result of sacreBLEU's bootstrap."""
    return float(result.ci)


def _lengths(texts: list[str]) -> np.ndarray:
    return np.array([len(text) for text in texts])


def _share_of_repeats(rows: Sequence[Sequence[int | str]]) -> float:
    """Return the share of the tokens that equal the one before."""
    tokens = sum(len(row) for row in rows)
    kept = sum(len(without_repeats(row)) for row in rows)
    return (tokens - kept) / max(tokens, 1)


def _time_one_at_a_time(system: System, sources: Sequence[Row]) -> float | None:
    """Return the mean seconds for a sentence that comes alone, if there are any sentences."""
    if not sources:
        return None
    start = time.perf_counter()
    for source in sources:
        translate_rows(system, [source], 1)
    return (time.perf_counter() - start) / len(sources)


def _notes_on_limits(system: System, sources: Sequence[Row], outputs: list[Output]) -> list[str]:
    """Name the lines whose source or translation was too long for the model."""
    limit = system.source_limit
    too_long = [line for line, source in enumerate(sources) if len(source) > limit]
    cut_short = [line for line, output in enumerate(outputs) if output.cut_short]
    notes = _note_on_lines(
        too_long,
        f"the source is too long, at over {limit - 1} tokens; an empty translation is scored",
    )
    return notes + _note_on_lines(cut_short, CUT_SHORT)


def _note_on_lines(lines: list[int], text: str) -> list[str]:
    """Make one note on these lines, which count from 0, or none if there are no lines."""
    if not lines:
        return []
    numbers = [line + 1 for line in lines]
    return [f"{name_lines(numbers)}: {text}"]
