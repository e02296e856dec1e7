"""The figures of texts that end by themselves: a chat model's answers, or translations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_ext.estimates import Figures
from fairseq_ext.files.text import clean_line
from fairseq_ext.repeats.echoes import is_echo
from fairseq_ext.repeats.loops import reply
from fairseq_ext.unlikelihood.evaluation.table import (
    HUMAN,
    Row,
    frequency_figures,
    loop_figures,
    repetition_figures,
    share,
)


class Answer(NamedTuple):
    tokens: list[int]
    """Without the token that ends it."""
    ended: bool

    @classmethod
    def decoded(cls, tokens: list[int], ends: tuple[int, ...]) -> "Answer":
        return cls(tokens[:-1], True) if tokens[-1] in ends else cls(tokens, False)

    def within(self, length: int | None) -> "Answer":
        """As it would be if `length` tokens had been allowed, its end token among them."""
        if length is None:
            return self
        return Answer(self.tokens[:length], self.ended and len(self.tokens) < length)


def draws(rows: int, length: int, seed: int) -> Tensor:
    """[rows, length] in [0, 1). They are made beforehand, so that batches do not change them."""
    return torch.rand(rows, length, generator=torch.Generator().manual_seed(seed))


class Scorer:
    def __init__(
        self,
        given: list[list[int]],
        length: int | None,
        text: Callable[[list[int]], str],
        prompts: Sequence[str] = (),
    ) -> None:
        """`given` has each prompt's given answer, or nothing. Texts are cut only to a `length`."""
        self._length, self._text, self._prompts = length, text, prompts
        self._given = [Answer(tokens, True).within(length) if tokens else None for tokens in given]
        self._wanted = [clean_line(reply(text(tokens))) for tokens in given]

    def row(
        self, model: str, search: str | None, answers: list[Answer], next_token: Figures
    ) -> Row:
        kept = [answer.within(self._length) for answer in answers]
        row = self._row(model, search, kept, next_token)
        if any(self._wanted):
            pairs = zip(self._wanted, row.continuations, strict=True)
            holds = [w in clean_line(self._text(t)) if w else None for w, t in pairs]
            row.text["holds"] = share(holds)
        return row

    def human_row(self) -> Row | None:
        return self._row(HUMAN, None, self._given, {}) if any(self._given) else None

    def _row(
        self,
        model: str,
        search: str | None,
        answers: list[Answer] | list[Answer | None],
        next_token: Figures,
    ) -> Row:
        texts = [answer.tokens if answer else [] for answer in answers]
        said = [self._text(answer.tokens) if answer else None for answer in answers]
        echoes = [
            None if text is None else is_echo(text, prompt)
            for text, prompt in zip(said, self._prompts, strict=False)
        ]
        figures = {
            **loop_figures(said),
            **({"echo": share(echoes)} if echoes else {}),
            "end": share([answer and answer.ended for answer in answers]),
            "length": share([answer and len(answer.tokens) for answer in answers]),
            **repetition_figures(texts, orders=(1, 4)),
            **frequency_figures(texts, [one.tokens for one in self._given if one]),
        }
        return Row(model, search, texts, next_token, figures)
