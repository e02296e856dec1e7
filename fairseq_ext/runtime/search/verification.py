"""`--verify`: speculative decoding (Xia et al., 2023), with a student's sentence as the draft.

The teacher scores a stretch of the draft in one pass. A token stands if it is within the slack of
the teacher's own best. The first that is not gives way to that best, and the draft goes on from
where it fits the new text. So each pass adds at least one token, and with no slack the text is that
of the teacher's greedy search.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairseq_ext.errors import overflow
from fairseq_ext.runtime.batching import longest_output, padded, rounded_up, rows_within
from fairseq_ext.runtime.search.engine import Opaque, Sharing, TeacherEngine, TeacherMemory
from fairseq_ext.runtime.search.hypothesis import Hypothesis
from fairseq_ext.tokenization.special_ids import EOS, PAD, UNK

# The most tokens of a draft that one pass scores. Those after a rejected one are wasted.
_CPU_WINDOW = 12
_GPU_WINDOW = 64
_CACHE_STEP = 16  # The KV cache grows by so many positions.
_REACH = 6  # How far from a rejected token the draft may be taken up again.


class _Sentence:
    """A draft, and the text that the teacher has accepted so far."""

    def __init__(self, row: int, draft: Hypothesis, longest: int) -> None:
        self.row = row
        """Its place among the sources."""
        self.cache_row = row
        """Its place in the KV cache, which drops finished sentences as it grows."""
        self.text: list[int] = []
        self.scores: list[float] = []
        self.passes = 0
        self._hypothesis = draft
        self._longest = longest
        self._draft: list[int] = draft.tokens.tolist()
        self._origins: list[int] = []
        """For each token of the text, the position in the draft that it stands for."""
        self._next = 0
        """The position in the draft that is to be scored next."""

    @property
    def is_finished(self) -> bool:
        return self.text[-1:] == [EOS]

    @property
    def room(self) -> int:
        """The tokens that may still come before end-of-sentence."""
        return self._longest - len(self.text)

    def propose_tokens(self, window: int) -> list[int]:
        """Return the next stretch of the draft, or end-of-sentence if there is no room for one."""
        stretch = self._draft[self._next : self._next + min(window, self.room)]
        return stretch or [EOS]

    def accept_token(self, token: int, score: float) -> None:
        """Take the draft's next token."""
        self._append_token(token, score, self._next)
        self._next += 1

    def replace_token(self, token: int, score: float) -> None:
        """Take the teacher's token. Where the draft has it too, go on from there."""
        origin = self._find_in_draft(token)
        self._append_token(token, score, origin)
        self._next = min(origin + 1, len(self._draft) - 1)

    def _find_in_draft(self, token: int) -> int:
        """Return the position near the next one where the draft has a token, or else the next one.

        One that follows the text's last token is preferred, then a nearer one, then a later one.
        """
        draft = self._draft
        here = self._next
        last_token = self.text[-1:]

        def badness(position: int) -> tuple[bool, int, int]:
            follows_another = draft[position - 1 : position] != last_token
            return follows_another, abs(position - here), -position

        near = range(max(here - _REACH, 0), min(here + _REACH + 1, len(draft)))
        matches = [position for position in near if draft[position] == token]
        return min(matches, key=badness, default=here)

    def _append_token(self, token: int, score: float, origin: int) -> None:
        self.text.append(token)
        self.scores.append(score)
        self._origins.append(origin)

    def as_hypothesis(self) -> Hypothesis:
        draft_places = self._hypothesis.places
        end_place = draft_places[-1]
        # A word comes from a word, and only end-of-sentence from end-of-sentence.
        places = np.minimum(draft_places[self._origins], max(end_place - 1, 0))
        places[-1] = end_place
        return self._hypothesis._replace(
            tokens=np.array(self.text),
            places=places,
            scores=np.array(self.scores, np.float32),
            cut_short=self.room < 0,
            teacher_passes=self.passes,
        )


class _Shape(NamedTuple):
    """The positions of one call to the teacher."""

    new: int
    cached: int


class Verifier:
    def __init__(self, teacher: TeacherEngine, slack: float, unkpen: float) -> None:
        self._teacher = teacher
        self._slack = slack
        self._unkpen = unkpen

    def verify_drafts(
        self, tokens: np.ndarray, drafts: list[Hypothesis], budget: int
    ) -> list[Hypothesis]:
        """Let the teacher correct a draft for each of [sentences, source] tokens.

        One call to the teacher scores up to `budget` tokens.
        """
        target_limit = self._teacher.traits.target_limit
        source_lengths = (tokens != PAD).sum(axis=1).tolist()
        sentences = []
        for row, draft in enumerate(drafts):
            longest = longest_output(source_lengths[row], target_limit)
            sentences.append(_Sentence(row, draft, longest))

        source = self._teacher.encode_source(tokens)
        window = _CPU_WINDOW if self._teacher.on_cpu else _GPU_WINDOW
        # [sentences, time, width]: the text's keys and values. It starts as any finite numbers.
        kv_cache = source.memory[:, :1]
        waiting = sentences
        while waiting:
            kv_cache = _make_room(kv_cache, waiting, window)
            for group, shape in self._group_sentences(waiting, window, budget):
                self._run_pass(source, kv_cache, group, shape)
            waiting = [sentence for sentence in waiting if not sentence.is_finished]
        return [sentence.as_hypothesis() for sentence in sentences]

    def _group_sentences(
        self, waiting: list[_Sentence], window: int, budget: int
    ) -> Iterator[tuple[list[_Sentence], _Shape]]:
        """Yield the sentences that share a call, with its shape."""
        groups: dict[_Shape, list[_Sentence]] = {}
        if self._teacher.sharing is Sharing.SAME_SHAPE:
            for sentence in waiting:
                new = rounded_up(len(sentence.propose_tokens(window)))
                cached = rounded_up(len(sentence.text), _CACHE_STEP)
                groups.setdefault(_Shape(new, cached), []).append(sentence)
        else:
            new = max(len(sentence.propose_tokens(window)) for sentence in waiting)
            cached = max(len(sentence.text) for sentence in waiting)
            groups[_Shape(new, cached)] = waiting

        for shape, group in groups.items():
            step = rows_within(budget, shape.new)
            for start in range(0, len(group), step):
                yield group[start : start + step], shape

    def _run_pass(
        self, source: TeacherMemory, kv_cache: Opaque, group: list[_Sentence], shape: _Shape
    ) -> None:
        """Score the next stretch of each draft, and extend the texts and the cache."""
        proposals = [sentence.propose_tokens(shape.new) for sentence in group]
        texts = [sentence.text + proposals[i] for i, sentence in enumerate(group)]
        rows = np.array([sentence.row for sentence in group])
        cache_rows = np.array([sentence.cache_row for sentence in group])
        starts = np.array([len(sentence.text) for sentence in group])

        inputs = source.teacher_input(rows, padded(texts, shape.cached + shape.new))
        places = starts[:, None] + np.arange(shape.new)
        past = kv_cache[:, : shape.cached][cache_rows]
        verdicts = self._teacher.verify_outputs(inputs, places, past, self._unkpen)
        kv_cache[cache_rows[:, None], places] = verdicts.present

        scores = verdicts.scores.tolist()
        best = verdicts.best.tolist()
        best_scores = verdicts.best_scores.tolist()
        for i, sentence in enumerate(group):
            sentence.passes += 1
            self._extend_text(sentence, proposals[i], scores[i], best[i], best_scores[i])

    def _extend_text(
        self,
        sentence: _Sentence,
        proposal: list[int],
        scores: list[float],
        best: list[int],
        best_scores: list[float],
    ) -> None:
        """Accept the proposed tokens up to the first that the teacher rejects, and replace that."""
        for i, token in enumerate(proposal):
            if best[i] == PAD:
                raise overflow("the teacher")
            score = scores[i]
            if token == UNK:
                score -= self._unkpen
            # As in fairseq's search, a text is never empty.
            leaves_empty = token == EOS and not sentence.text
            is_within_slack = best_scores[i] - score < self._slack and not leaves_empty
            if token == best[i] or is_within_slack or sentence.room == 0:
                sentence.accept_token(token, score)
            else:
                sentence.replace_token(best[i], best_scores[i])
                return


def _make_room(kv_cache: Opaque, waiting: list[_Sentence], window: int) -> Opaque:
    """Return a KV cache that has room for one more pass of each waiting sentence.

    It grows by indexing, which arrays and tensors have in common. New positions repeat old ones.
    """
    longest = max(len(sentence.text) for sentence in waiting)
    needed = rounded_up(longest, _CACHE_STEP) + window
    size = kv_cache.shape[1]
    if size >= needed:
        return kv_cache
    rows = np.array([sentence.cache_row for sentence in waiting])
    positions = np.arange(needed + _CACHE_STEP) % size
    for row, sentence in enumerate(waiting):
        sentence.cache_row = row
    return kv_cache[rows[:, None], positions]
