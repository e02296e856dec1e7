"""`--verify`: speculative decoding (Xia et al., 2023), with a student's sentence as the draft.

The teacher scores a stretch of the draft in one pass. A token stands if it is within the slack of
the teacher's own best. The first that is not gives way to that best, and the draft goes on from
where it fits the new text. So each pass adds at least one token, and with no slack the text is that
of the teacher's greedy search.
"""

from collections.abc import Iterator

import numpy as np

from fairseq_ext.errors import overflow
from fairseq_ext.runtime.batching import longest_output, padded, rounded_up
from fairseq_ext.runtime.search.engine import Engine, Opaque, Reading, Sharing
from fairseq_ext.runtime.search.hypothesis import Hypothesis
from fairseq_ext.tokenization.special_ids import EOS, PAD, UNK

_CPU_WINDOW = 12
_GPU_WINDOW = 64
"""The most tokens of a draft that one pass scores. Those after a rejected one are wasted."""
_CACHE_STEP = 16
_REACH = 6  # How far from a rejected token the draft may be taken up again.


class _Sentence:
    """A draft, and the text that the teacher has accepted so far."""

    def __init__(self, row: int, draft: Hypothesis, longest: int) -> None:
        self.row = self.cache_row = row
        self.text = list[int]()
        self.scores = list[float]()
        self.passes = 0
        self._hypothesis = draft
        self._longest = longest
        self._draft: list[int] = draft.tokens.tolist()
        self._origins = list[int]()  # For each token of the text, the draft's that it stands for.
        self._next = 0

    @property
    def is_finished(self) -> bool:
        return self.text[-1:] == [EOS]

    @property
    def room(self) -> int:
        """The tokens that may still come before end-of-sentence."""
        return self._longest - len(self.text)

    def proposal(self, window: int) -> list[int]:
        """What is to be scored next."""
        return self._draft[self._next : self._next + min(window, self.room)] or [EOS]

    def accept(self, token: int, score: float) -> None:
        self._add(token, score, self._next)
        self._next += 1

    def replace(self, token: int, score: float) -> None:
        """Take the teacher's token. Where the draft has it too, go on from there."""
        draft = self._draft
        here = self._next
        before = self.text[-1:]
        near = range(max(here - _REACH, 0), min(here + _REACH + 1, len(draft)))
        matches = [
            (draft[i - 1 : i] != before, abs(i - here), -i) for i in near if draft[i] == token
        ]
        origin = -min(matches)[2] if matches else here
        self._add(token, score, origin)
        self._next = min(origin + 1, len(draft) - 1)

    def _add(self, token: int, score: float, origin: int) -> None:
        self.text.append(token)
        self.scores.append(score)
        self._origins.append(origin)

    def result(self) -> Hypothesis:
        places = self._hypothesis.places
        own = np.minimum(places[self._origins], max(places[-1] - 1, 0))  # Words come from words.
        own[-1] = places[-1]
        return self._hypothesis._replace(
            tokens=np.array(self.text),
            places=own,
            scores=np.array(self.scores, np.float32),
            cut_short=self.room < 0,
            teacher_passes=self.passes,
        )


class Verifier:
    def __init__(self, teacher: Engine, slack: float, unkpen: float) -> None:
        self._teacher = teacher
        self._slack = slack
        self._unkpen = unkpen

    def verify(self, tokens: np.ndarray, drafts: list[Hypothesis], budget: int) -> list[Hypothesis]:
        """From [sentences, source] tokens and a draft of each. A call scores `budget` tokens."""
        limit = self._teacher.traits.target_limit
        lengths = (tokens != PAD).sum(axis=1).tolist()
        waiting = sentences = [
            _Sentence(row, draft, longest_output(length, limit))
            for row, (draft, length) in enumerate(zip(drafts, lengths, strict=True))
        ]
        reading = self._teacher.read(tokens)
        window = _CPU_WINDOW if self._teacher.on_cpu else _GPU_WINDOW
        # [sentences, time, width]: the text's keys and values. It starts as any finite numbers.
        kv_cache = reading.memory[:, :1]
        while waiting:
            size = rounded_up(max(len(one.text) for one in waiting), _CACHE_STEP) + window
            if kv_cache.shape[1] < size:
                rows = np.array([one.cache_row for one in waiting])[:, None]
                kv_cache = kv_cache[rows, np.arange(size + _CACHE_STEP) % kv_cache.shape[1]]
                for row, one in enumerate(waiting):
                    one.cache_row = row
            for group, width, cached in self._groups(waiting, window, budget):
                self._check(reading, kv_cache, group, width, cached)
            waiting = [one for one in waiting if not one.is_finished]
        return [one.result() for one in sentences]

    def _groups(
        self, waiting: list[_Sentence], window: int, budget: int
    ) -> Iterator[tuple[list[_Sentence], int, int]]:
        """The sentences that share a call, and how many new and cached positions it has."""
        shapes = [(len(one.proposal(window)), len(one.text)) for one in waiting]
        if self._teacher.sharing is Sharing.SAME_SHAPE:
            shapes = [(rounded_up(new), rounded_up(old, _CACHE_STEP)) for new, old in shapes]
        else:
            shapes = [(max(new for new, _ in shapes), max(old for _, old in shapes))] * len(shapes)
        groups: dict[tuple[int, int], list[_Sentence]] = {}
        for one, shape in zip(waiting, shapes, strict=True):
            groups.setdefault(shape, []).append(one)
        for (width, cached), group in groups.items():
            count = max(budget // width, 1)
            for start in range(0, len(group), count):
                yield group[start : start + count], width, cached

    def _check(
        self, reading: Reading, kv_cache: Opaque, group: list[_Sentence], width: int, cached: int
    ) -> None:
        """One pass of the teacher."""
        proposals = [one.proposal(width) for one in group]
        texts = [one.text + proposal for one, proposal in zip(group, proposals, strict=True)]
        rows, cache_rows, starts = np.array([(s.row, s.cache_row, len(s.text)) for s in group]).T
        places = starts[:, None] + np.arange(width)
        given = rows, padded(texts, cached + width), places, kv_cache[:, :cached][cache_rows]
        *verdicts, present = self._teacher.verify(reading, *given, self._unkpen)
        kv_cache[cache_rows[:, None], places] = present
        for one, *own in zip(group, proposals, *(x.tolist() for x in verdicts), strict=True):
            one.passes += 1
            for token, score, best, best_score in zip(*own, strict=False):
                if best == PAD:
                    raise overflow("the teacher")
                score -= self._unkpen if token == UNK else 0
                # As in fairseq's search, a text is never empty.
                is_near = best_score - score < self._slack and (token != EOS or one.text)
                if token == best or is_near or not one.room:
                    one.accept(token, score)
                else:
                    one.replace(best, best_score)
                    break
