"""One pass, guided or not, noisy parallel decoding (NPD) and verifying, on any engine.

NPD decodes several fertility sequences for a sentence, and lets the teacher choose.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fairseq_ext.errors import overflow
from fairseq_ext.runtime.batching import Output, Row, System, by_length, padded, rounded_up
from fairseq_ext.runtime.search.candidates import likeliest_sequences, uniform_draws
from fairseq_ext.runtime.search.decoding import Decoding, check_teacher
from fairseq_ext.runtime.search.engine import CPU_MICRO_BATCH, Decode, Encoding, Engine, Sharing
from fairseq_ext.runtime.search.guidance import WEIGHT
from fairseq_ext.runtime.search.hypothesis import Hypothesis, distinct, first_of_each
from fairseq_ext.runtime.search.verification import Verifier
from fairseq_ext.tokenization.special_ids import BOS, PAD, UNK

_Result = TypeVar("_Result")

_DRAWS = 16  # Samples drawn at once. Each is compared with every class of every source token.


class Plan(NamedTuple):
    """All that a search tells its models, from the options and the models' traits."""

    rule: int
    spare: float
    limit: int
    unkpen: float
    merges: bool
    """Whether a token that repeats the one before is dropped, and then any blank."""
    ngram_weight: float
    candidates: int
    k_best: bool
    temperature: float
    budget: int
    """The most output tokens that are decoded or scored at once."""


class Search(System):
    def __init__(self, decoding: Decoding, student: Engine, teacher: Engine | None = None) -> None:
        check_teacher(decoding, teacher)
        self._decoding = decoding
        self._student = student
        self._teacher = teacher if decoding.npd_samples else None
        self._verifier = None
        if teacher and decoding.slack is not None:
            self._verifier = Verifier(teacher, decoding.slack, float(decoding.unkpen))
        traits = [one.traits for one in (student, decoding.needs_teacher and teacher) if one]
        self.source_limit = min(one.source_limit for one in traits)
        self.plan = Plan(
            rule=student.traits.rules.index(decoding.suiting(student.traits).fertility_decoding),
            spare=float(student.traits.spare_copies + decoding.nat_extra_copies),
            limit=min(one.target_limit for one in traits),
            unkpen=float(decoding.unkpen),
            merges=bool(decoding.nat_remove_repeats or student.traits.spare_copies > 0),
            ngram_weight=WEIGHT if decoding.ngram_weight is None else float(decoding.ngram_weight),
            candidates=max(int(decoding.npd_samples), 1),
            k_best=bool(decoding.npd_k_best and decoding.npd_samples),
            temperature=float(decoding.npd_temperature),
            budget=int(decoding.npd_max_tokens),
        )

    @property
    def student(self) -> Engine:
        return self._student

    @property
    def is_ranked(self) -> bool:
        """Whether a teacher chooses or verifies the outputs, and scores them."""
        return bool(self._teacher or self._verifier)

    @property
    def _budget(self) -> int:
        return min(self.plan.budget, CPU_MICRO_BATCH) if self._student.on_cpu else self.plan.budget

    def translate(self, sources: Sequence[Row]) -> list[Output]:
        return [one.output() for one in self.best(sources)]

    def best(self, sources: Sequence[Row]) -> list[Hypothesis]:
        """The first of each source's `hypotheses`, which one pass does not score."""
        return self._verified(sources, self._best_drafts(sources))

    def hypotheses(self, sources: Sequence[Row]) -> list[list[Hypothesis]]:
        """Each source's distinct outputs, best first. Verifying leaves one."""
        return [[one] for one in self.best(sources)] if self._verifier else self._drafts(sources)

    def _best_drafts(self, sources: Sequence[Row]) -> list[Hypothesis]:
        return [found[0] for found in self._drafts(sources, scored=False)]

    def _drafts(self, sources: Sequence[Row], scored: bool = True) -> list[list[Hypothesis]]:
        """The `hypotheses` before verifying. Unless `scored`, one pass scores them 0."""

        def search(group: list[int], tokens: np.ndarray) -> list[list[Hypothesis]]:
            found = self._search(tokens, scored)
            if len(group) == len(sources):
                return found
            pairs = zip(group, found, strict=True)
            return [[Hypothesis(i, *one[1:]) for one in own] for i, own in pairs]

        return self._in_groups(sources, search)

    def _verified(self, sources: Sequence[Row], drafts: list[Hypothesis]) -> list[Hypothesis]:
        if not (verifier := self._verifier):
            return drafts

        def verify(group: list[int], tokens: np.ndarray) -> list[Hypothesis]:
            return verifier.verify(tokens, [drafts[i] for i in group], self._budget)

        return self._in_groups(sources, verify)

    def _in_groups(
        self, sources: Sequence[Row], work: Callable[[list[int], np.ndarray], list[_Result]]
    ) -> list[_Result]:
        """Each source's result. `work` takes the numbers and tokens of those that share a call."""
        groups: dict[object, list[int]] = {}
        is_alone = self._student.sharing is Sharing.NONE
        for i, source in enumerate(sources):
            groups.setdefault(i if is_alone else self.source_width(len(source)), []).append(i)
        found: dict[int, _Result] = {}
        for group in groups.values():
            rows = [sources[i] for i in group]
            tokens = padded(rows, self.source_width(len(rows[0])))
            found.update(zip(group, work(group, tokens), strict=True))
        return [found[i] for i in range(len(sources))]

    def source_width(self, length: int) -> int | None:
        if self._student.sharing is not Sharing.SAME_SHAPE:
            return None
        return min(rounded_up(length), self.source_limit)

    def rescore(self, sources: np.ndarray, hypothesis: Hypothesis) -> np.ndarray:
        """The student's log-probabilities of a hypothesis's tokens, under its copies.

        Args:
            sources: [rows, source] tokens without padding. The first row is the hypothesis's own.

        Returns:
            [rows, target]
        """
        tokens = hypothesis.tokens
        columns = None
        scores = []
        for logits, *listed in self._logits(sources, hypothesis.copies[: sources.shape[1]]):
            logits = logits[:, hypothesis.places]
            if columns is None and listed:  # Only the teacher writes a token that is not listed.
                matches = listed[0][0] == tokens[:, None]
                columns = np.where(matches.any(axis=1), matches.argmax(axis=1), UNK)
            elif columns is None:  # Up to format 4, an export writes each position's best token.
                best = UNK + 1 + logits[0, :, UNK + 1 :].argmax(axis=1)
                columns = np.where(tokens > UNK, best, tokens)
            logits -= logits.max(axis=2, keepdims=True)
            chosen = logits[:, np.arange(len(tokens)), columns]
            scores.append(chosen - np.log(np.exp(logits, out=logits).sum(axis=2)))
        return np.concatenate(scores) - np.where(tokens == UNK, self.plan.unkpen, 0)

    def _logits(self, sources: np.ndarray, copies: np.ndarray) -> Iterator[list[np.ndarray]]:
        """`decode_logits` for some rows at a time, with the first one's shortlist and `copies`."""
        width = int(copies.sum())
        unkpen = self.plan.unkpen
        for rows, _ in by_length(np.full(len(sources), width), self._budget):
            first, same = (np.tile(row, (len(rows), 1)) for row in (sources[0], copies))
            given = self._encode(sources[rows])._replace(tokens=first), np.arange(len(rows))
            yield self._student.decode("decode_logits", *given, same, width, unkpen)

    def _encode(self, tokens: np.ndarray) -> Encoding:
        return self._student.encode(tokens, self.plan.rule, self.plan.spare, self.plan.limit)

    def _search(self, tokens: np.ndarray, scored: bool) -> list[list[Hypothesis]]:
        encoding = self._encode(tokens)
        if not np.isfinite(encoding.probabilities).all():
            raise overflow("the student")
        if not self._teacher:
            found = self._decode(encoding, np.arange(len(tokens)), encoding.copies, scored)
            return [[one] for one in found]

        candidates = self._propose(encoding)
        sentences = np.arange(len(tokens)).repeat(candidates.shape[1])
        copies = candidates.reshape(len(sentences), -1)
        new = first_of_each(zip(sentences.tolist(), copies, strict=True))
        found = distinct(self._decode(encoding, sentences[new], copies[new], scored=False))
        return self.best_first(self._rank(self._teacher, tokens, found), len(tokens))

    def best_first(self, found: list[Hypothesis], sentences: int) -> list[list[Hypothesis]]:
        ranked: list[list[Hypothesis]] = [[] for _ in range(sentences)]
        for one in sorted(found, key=self.score, reverse=True) if self._teacher else found:
            ranked[one.sentence].append(one)
        return ranked

    def check(self, copies: np.ndarray, outputs: np.ndarray) -> None:
        """Of [..., source] copies and [..., width] outputs. An overflow leaves padding in them."""
        if (copies.sum(axis=-1) != (outputs != PAD).sum(axis=-1)).any():
            raise overflow("the student")

    def is_full(self, copies: np.ndarray) -> np.ndarray:
        """Which rows of [rows, source] copies fill the longest output."""
        return copies.sum(axis=1) >= self.plan.limit

    def kept(self, outputs: np.ndarray) -> np.ndarray:
        """Which of the decoder's [..., width] outputs belong to the text."""
        kept = outputs != PAD
        if self.plan.merges:
            kept[..., 1:] &= outputs[..., 1:] != outputs[..., :-1]
            kept &= outputs != BOS
        return kept

    def read(
        self,
        sentences: np.ndarray,
        copies: np.ndarray,
        outputs: np.ndarray,
        scores: np.ndarray | None,
    ) -> list[Hypothesis]:
        """From [rows] sentences, [rows, source] copies, and [rows, width] outputs and scores."""
        scores = np.zeros(outputs.shape, np.float32) if scores is None else scores
        full = self.is_full(copies).tolist()
        found = []
        for row, kept in enumerate(self.kept(outputs)):
            (places,) = kept.nonzero()
            tokens = outputs[row][places]
            own = scores[row][places]
            found.append(
                Hypothesis(int(sentences[row]), tokens, copies[row], places, own, full[row])
            )
        return found

    def score(self, hypothesis: Hypothesis) -> float:
        """The summed log-probability over length ** `lenpen`."""
        return float(hypothesis.scores.sum()) / len(hypothesis.scores) ** self._decoding.lenpen

    def _propose(self, encoding: Encoding) -> np.ndarray:
        """The copies to try, [batch, candidates, source]."""
        plan = self.plan
        student = self._student
        if plan.k_best:
            likeliest = likeliest_sequences(encoding.probabilities, plan.candidates)
            return student.fit(encoding, likeliest, plan.spare, plan.limit)
        uniforms = uniform_draws(encoding.tokens, plan.candidates - 1, int(self._decoding.seed))
        found = [encoding.copies[:, None]]
        for start in range(0, plan.candidates - 1, _DRAWS):
            drawn = student.draw(encoding, uniforms[:, start : start + _DRAWS], plan.temperature)
            found.append(student.fit(encoding, drawn, plan.spare, plan.limit))
        return np.concatenate(found, axis=1)

    def _micro_batches(
        self, sentences: np.ndarray, lengths: np.ndarray
    ) -> Iterable[tuple[np.ndarray, int]]:
        """The rows that share a call, and their width, from [rows] sentences and lengths."""
        if self._student.sharing is not Sharing.SAME_SHAPE:
            return by_length(lengths, self._budget)
        own = sentences.tolist()
        longest = dict[int, int]()
        groups = dict[int, list[int]]()
        for sentence, length in zip(own, lengths.tolist(), strict=True):
            longest[sentence] = max(length, longest.get(sentence, 0))
        for row, sentence in enumerate(own):
            width = min(rounded_up(longest[sentence]), self.plan.limit)
            groups.setdefault(width, []).append(row)
        found = []
        for width, rows in groups.items():
            count = -(-len(rows) // max(self._budget // width, 1))  # They are all of like size.
            found += [(np.array(rows[start::count]), width) for start in range(count)]
        return found

    def _decode(
        self, encoding: Encoding, sentences: np.ndarray, copies: np.ndarray, scored: bool
    ) -> list[Hypothesis]:
        """One hypothesis for each of [rows] sentences and [rows, source] copies."""
        weight = self.plan.ngram_weight
        lengths = copies.sum(axis=1)
        guide = self._student.guide if weight else None
        stage: Decode = "decode_scored" if scored else "decode_top" if guide else "decode"
        parts = []
        for micro_batch, width in self._micro_batches(sentences, lengths):
            given = sentences[micro_batch], copies[micro_batch], width, self.plan.unkpen
            parts.append((micro_batch, self._student.decode(stage, encoding, *given)))
        chosen = _gathered(parts, len(copies)) if len(copies) > 1 else parts[0][1]
        if guide:
            arrays = encoding.tokens[sentences], *chosen
            starts = range(0, len(copies), step := max(self.plan.budget // lengths.max(), 1))
            paths = [guide.search(np, weight, *(x[i : i + step] for x in arrays)) for i in starts]
            chosen = list(map(np.concatenate, zip(*paths, strict=True)))
        elif scored:
            chosen = [values[..., 0] for values in chosen]
        self.check(copies, chosen[0])
        return self.read(sentences, copies, chosen[0], chosen[1] if scored else None)

    def _rank(
        self, teacher: Engine, tokens: np.ndarray, found: list[Hypothesis]
    ) -> list[Hypothesis]:
        """The same hypotheses, with the teacher's scores."""
        reading = teacher.read(tokens)
        sentences = np.array([one.sentence for one in found])
        ranked = list(found)
        lengths = np.array([len(one.tokens) for one in found])
        for micro_batch, width in self._micro_batches(sentences, lengths):
            outputs = padded([found[i].tokens for i in micro_batch], width)
            scores = teacher.rank(reading, sentences[micro_batch], outputs)
            if np.isnan(scores[outputs != PAD]).any():
                raise overflow("the teacher")
            for i, row in zip(micro_batch, scores, strict=True):
                ranked[i] = found[i]._replace(scores=row[: lengths[i]])
        return ranked


def _gathered(parts: list[tuple[np.ndarray, list[np.ndarray]]], rows: int) -> list[np.ndarray]:
    """The tokens, and any scores, of several calls' rows as one: [rows, longest width, ...]."""
    width = max(arrays[0].shape[1] for _, arrays in parts)
    whole = [
        np.full((rows, width, *array.shape[2:]), filler, array.dtype)
        for array, filler in zip(parts[0][1], (PAD, 0), strict=False)
    ]
    for micro_batch, arrays in parts:
        for place, array in zip(whole, arrays, strict=True):
            place[micro_batch, : array.shape[1]] = array
    return whole
