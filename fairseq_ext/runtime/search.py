"""One pass and noisy parallel decoding (NPD), on any engine.

NPD decodes several fertility sequences for a sentence, and lets the teacher choose.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.errors import overflow
from fairseq_ext.runtime.batching import CutShort, Row, padded, pieces
from fairseq_ext.runtime.candidates import likeliest_sequences, uniform_draws
from fairseq_ext.runtime.decoding import Decoding, check_teacher
from fairseq_ext.runtime.engine import BOS, CPU_PIECE, PAD, UNK, Engine, Sharing

_DRAWS = 16  # Samples drawn at once. Each is compared with every class of every source token.
_STEP = 4  # Where only rows of one shape share a call, lengths are rounded up to a multiple.


class Hypothesis(NamedTuple):
    sentence: int
    """Its row in the batch."""
    tokens: np.ndarray
    """[target], ending in end-of-sentence."""
    copies: np.ndarray
    """[source], of each source token in the decoder's input, and 0 for padding."""
    places: np.ndarray
    """[target], each token's position among the decoder's outputs."""
    scores: np.ndarray
    """[target] log-probabilities: the teacher's under NPD, and else the student's."""
    cut_short: bool
    """Whether the copies have filled the longest output, past which a source token gets none."""

    @property
    def copied(self) -> np.ndarray:
        """[target], the source position that each token was copied from."""
        return np.arange(len(self.copies)).repeat(self.copies)[self.places]

    def row(self) -> list[int]:
        return (CutShort if self.cut_short else list)(self.tokens.tolist())


class Plan(NamedTuple):
    """All that a search tells its models, from the options and the models' traits."""

    rule: int
    spare: float
    limit: int
    unkpen: float
    merges: bool
    """Whether a token that repeats the one before is dropped, and then any blank."""
    candidates: int
    k_best: bool
    temperature: float
    budget: int
    """The most output tokens that are decoded or scored at once."""


class Search:
    def __init__(self, decoding: Decoding, student: Engine, teacher: Engine | None = None) -> None:
        check_teacher(decoding, teacher)
        self._decoding, self._student = decoding, student
        self._teacher = teacher if decoding.npd_samples else None
        traits = [engine.traits for engine in (student, self._teacher) if engine]
        self.source_limit = min(one.source_limit for one in traits)
        self.plan = Plan(
            rule=student.traits.rules.index(decoding.suiting(student.traits).fertility_decoding),
            spare=float(student.traits.spare_copies + decoding.nat_extra_copies),
            limit=min(one.target_limit for one in traits),
            unkpen=float(decoding.unkpen),
            merges=bool(decoding.nat_remove_repeats or student.traits.spare_copies > 0),
            candidates=max(int(decoding.npd_samples), 1),
            k_best=bool(decoding.npd_k_best and decoding.npd_samples),
            temperature=float(decoding.npd_temperature),
            budget=int(decoding.npd_max_tokens),
        )
        self._room = {"spare": self.plan.spare, "limit": self.plan.limit}

    @property
    def is_ranked(self) -> bool:
        """Whether a teacher chooses among the outputs, and scores them."""
        return self._teacher is not None

    @property
    def _budget(self) -> int:
        return min(self.plan.budget, CPU_PIECE) if self._student.on_cpu else self.plan.budget

    def best_rows(self, sources: Sequence[Row]) -> list[list[int]]:
        return [one.row() for one in self.best(sources)]

    def best(self, sources: Sequence[Row]) -> list[Hypothesis]:
        """The first of each source's `hypotheses`, which one pass does not score."""
        return [found[0] for found in self.hypotheses(sources, scored=False)]

    def hypotheses(self, sources: Sequence[Row], scored: bool = True) -> list[list[Hypothesis]]:
        """Each source's distinct outputs, best first. Unless `scored`, one pass scores them 0."""
        widths = [self.source_width(len(source)) for source in sources]
        if self._student.sharing is Sharing.NONE:
            groups = [([i], width) for i, width in enumerate(widths)]
        else:
            groups = [([i for i, w in enumerate(widths) if w == own], own) for own in set(widths)]
        if len(groups) == 1:
            return self._search(padded(sources, widths[0]), scored)
        ranked: list[list[Hypothesis]] = [[]] * len(sources)
        for group, width in groups:
            found = self._search(padded([sources[i] for i in group], width), scored)
            for i, own in zip(group, found, strict=True):
                ranked[i] = [Hypothesis(i, *one[1:]) for one in own]
        return ranked

    def source_width(self, length: int) -> int | None:
        """What a source of this length is padded to, unless its batch decides that."""
        if self._student.sharing is not Sharing.SAME_SHAPE:
            return None
        return _rounded_up(length, self.source_limit)

    def rescore(self, sources: np.ndarray, hypothesis: Hypothesis) -> np.ndarray:
        """The student's log-probabilities of a hypothesis's tokens, under its copies.

        Args:
            sources: [rows, source] tokens without padding. The first row is the hypothesis's own.

        Returns:
            [rows, target]
        """
        tokens, columns, scores = hypothesis.tokens, None, []
        for logits in self._logits(sources, hypothesis.copies[: sources.shape[1]]):
            logits = logits[hypothesis.places]
            if columns is None:  # A shortlist keeps only the special symbols in their places.
                best = UNK + 1 + logits[:, UNK + 1 :].argmax(axis=1)
                columns = np.where(tokens > UNK, best, tokens)
            logits -= logits.max(axis=1, keepdims=True)
            chosen = logits[np.arange(len(tokens)), columns]
            scores.append(chosen - np.log(np.exp(logits, out=logits).sum(axis=1)))
        return np.stack(scores) - np.where(tokens == UNK, self.plan.unkpen, 0)

    def _logits(self, sources: np.ndarray, copies: np.ndarray) -> Iterator[np.ndarray]:
        """[width, vocabulary or shortlist] for each source, under the same [source] copies."""
        width, run = int(copies.sum()), self._student.run
        for rows, _ in pieces(np.full(len(sources), width), self._budget):
            tokens = sources[rows]
            states, embeddings, *_ = run("encode", tokens=tokens, rule=self.plan.rule, **self._room)
            yield from run(
                "decode_logits",
                tokens=tokens,
                states=states,
                embeddings=embeddings,
                rows=np.arange(len(rows)),
                copies=np.tile(copies, (len(rows), 1)),
                width=width,
                unkpen=self.plan.unkpen,
            )[1]

    def _search(self, tokens: np.ndarray, scored: bool) -> list[list[Hypothesis]]:
        states, embeddings, probabilities, copies = self._student.run(
            "encode", tokens=tokens, rule=self.plan.rule, **self._room
        )
        if not np.isfinite(probabilities).all():
            raise overflow("the student")
        encoded = {"tokens": tokens, "states": states, "embeddings": embeddings}
        if not self._teacher:
            return [[one] for one in self._decode(encoded, np.arange(len(tokens)), copies, scored)]

        candidates = self._propose(tokens, probabilities, copies)
        sentences = np.arange(len(tokens)).repeat(candidates.shape[1])
        copies = candidates.reshape(len(sentences), -1)
        new = _first_of_each(zip(sentences.tolist(), copies, strict=True))
        found = distinct(self._decode(encoded, sentences[new], copies[new], scored=False))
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
        full, found = self.is_full(copies).tolist(), []
        for row, kept in enumerate(self.kept(outputs)):
            (places,) = kept.nonzero()
            tokens, own = outputs[row][places], scores[row][places]
            found.append(
                Hypothesis(int(sentences[row]), tokens, copies[row], places, own, full[row])
            )
        return found

    def score(self, hypothesis: Hypothesis) -> float:
        """The summed log-probability over length ** `lenpen`."""
        return float(hypothesis.scores.sum()) / len(hypothesis.scores) ** self._decoding.lenpen

    def _propose(
        self, tokens: np.ndarray, probabilities: np.ndarray, own: np.ndarray
    ) -> np.ndarray:
        """The copies to try, [batch, candidates, source]. `own` has those of the rule."""
        count, run = self.plan.candidates, self._student.run

        def fit(fertilities: np.ndarray) -> np.ndarray:
            given = {"probabilities": probabilities, "fertilities": fertilities}
            return run("fit", tokens=tokens, **given, **self._room)[0]

        if self.plan.k_best:
            return fit(likeliest_sequences(probabilities, count))
        uniforms = uniform_draws(tokens, count - 1, int(self._decoding.seed))
        temperature, found = self.plan.temperature, [own[:, None]]
        for start in range(0, count - 1, _DRAWS):
            part = uniforms[:, start : start + _DRAWS]
            drawn = run("draw", probabilities=probabilities, uniforms=part, temperature=temperature)
            found.append(fit(drawn[0]))
        return np.concatenate(found, axis=1)

    def _pieces(
        self, sentences: np.ndarray, lengths: np.ndarray
    ) -> Iterable[tuple[np.ndarray, int]]:
        """The rows that share a call, and their width, from [rows] sentences and lengths."""
        if self._student.sharing is not Sharing.SAME_SHAPE:
            return pieces(lengths, self._budget)
        own, longest, groups = sentences.tolist(), dict[int, int](), dict[int, list[int]]()
        for sentence, length in zip(own, lengths.tolist(), strict=True):
            longest[sentence] = max(length, longest.get(sentence, 0))
        for row, sentence in enumerate(own):
            groups.setdefault(_rounded_up(longest[sentence], self.plan.limit), []).append(row)
        found = []
        for width, rows in groups.items():
            count = -(-len(rows) // max(self._budget // width, 1))  # Of pieces, all of like size.
            found += [(np.array(rows[start::count]), width) for start in range(count)]
        return found

    def _decode(
        self, encoded: dict[str, Any], sentences: np.ndarray, copies: np.ndarray, scored: bool
    ) -> list[Hypothesis]:
        """One hypothesis for each of [rows] sentences and [rows, source] copies."""
        found: dict[int, Hypothesis] = {}
        for piece, width in self._pieces(sentences, copies.sum(axis=1)):
            outputs, *rest = self._student.run(
                "decode_scored" if scored else "decode",
                **_select(encoded, sentences[piece]),
                copies=copies[piece],
                width=width,
                unkpen=self.plan.unkpen,
            )
            self.check(copies[piece], outputs)
            read = self.read(sentences[piece], copies[piece], outputs, rest[0] if scored else None)
            found.update(zip(piece.tolist(), read, strict=True))
        return [found[i] for i in range(len(copies))]

    def _rank(
        self, teacher: Engine, tokens: np.ndarray, found: list[Hypothesis]
    ) -> list[Hypothesis]:
        """The same hypotheses, with the teacher's scores."""
        encoded = _read_sources(teacher, tokens)
        sentences, ranked = np.array([one.sentence for one in found]), list(found)
        for piece, width in self._pieces(sentences, np.array([len(one.tokens) for one in found])):
            rows = [found[i].tokens for i in piece]
            scores = _teacher_scores(teacher, encoded, sentences[piece], rows, width)
            for i, row in zip(piece, scores, strict=True):
                ranked[i] = found[i]._replace(scores=row)
        return ranked


def mean_log_prob(teacher: Engine, sources: Sequence[Row], outputs: Sequence[Row]) -> float | None:
    """The teacher's, for a token of the outputs. Pairs that are too long for it are left out."""
    limits, total, tokens = teacher.traits, 0.0, 0
    pairs = [
        (source, output)
        for source, output in zip(sources, outputs, strict=True)
        if len(source) <= limits.source_limit and len(output) <= limits.target_limit
    ]
    for piece, _ in pieces(np.array([max(map(len, pair)) for pair in pairs]), CPU_PIECE):
        read, written = zip(*(pairs[i] for i in piece), strict=True)
        encoded = _read_sources(teacher, padded(read))
        for scores in _teacher_scores(teacher, encoded, np.arange(len(piece)), written):
            total, tokens = total + float(scores.sum()), tokens + len(scores)
    return total / tokens if tokens else None


def _rounded_up(length: int, limit: int) -> int:
    return min(length + -length % _STEP, limit)


def _read_sources(teacher: Engine, tokens: np.ndarray) -> dict[str, Any]:
    return {"tokens": tokens, "memory": teacher.run("read", tokens=tokens)[0]}


def _teacher_scores(
    teacher: Engine,
    encoded: dict[str, Any],
    sentences: np.ndarray,
    rows: Sequence[Row],
    width: int | None = None,
) -> list[np.ndarray]:
    """The log-probabilities of each row's tokens, as a translation of its sentence."""
    outputs = padded(rows, width)
    (scores,) = teacher.run("rank", **_select(encoded, sentences), outputs=outputs)
    if np.isnan(scores[outputs != PAD]).any():
        raise overflow("the teacher")
    return [found[: len(row)] for found, row in zip(scores, rows, strict=True)]


def distinct(found: list[Hypothesis]) -> list[Hypothesis]:
    """The first hypothesis of each sentence for each output."""
    return [found[i] for i in _first_of_each((one.sentence, one.tokens) for one in found)]


def _select(encoded: dict[str, Any], sentences: np.ndarray) -> dict[str, Any]:
    """The rows of each array that these sentences need, and in `rows` each one's place there."""
    if len(encoded["tokens"]) == 1:
        return encoded | {"rows": sentences}
    used, rows = np.unique(sentences, return_inverse=True)
    return {name: values[used] for name, values in encoded.items()} | {"rows": rows}


def _first_of_each(candidates: Iterable[tuple[int, np.ndarray]]) -> list[int]:
    """The indices of the rows that are new within their sentence."""
    first: dict[tuple[int, bytes], int] = {}
    for index, (sentence, row) in enumerate(candidates):
        first.setdefault((sentence, row.tobytes()), index)
    return list(first.values())
