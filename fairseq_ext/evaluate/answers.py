"""The figures of texts that end by themselves: a chat model's answers, or translations."""

from collections.abc import Sequence
from functools import cached_property

from fairseq_ext.estimates import Figures
from fairseq_ext.evaluate.driver import Data
from fairseq_ext.evaluate.table import (
    HUMAN,
    Answer,
    Row,
    Texts,
    frequency_figures,
    loop_figures,
    repetition_figures,
    share,
)
from fairseq_ext.files.text import clean_line
from fairseq_ext.repeats.echoes import is_echo
from fairseq_ext.repeats.loops import reply


class AnswerData(Data):
    """Texts are cut only to a --continuation-length that was given."""

    references: Texts
    """Each prompt's given answer, or nothing."""
    can_echo = False

    def row(
        self, model: str, search: str | None, answers: list[Answer], next_token: Figures
    ) -> Row:
        kept = [answer.within(self.settings.continuation_length) for answer in answers]
        row = self._row(model, search, kept, next_token)
        if any(self._wanted):
            pairs = zip(self._wanted, row.continuations, strict=True)
            holds = [w in clean_line(self.text(t)) if w else None for w, t in pairs]
            row.text["holds"] = share(holds)
        return row

    def human_row(self) -> Row | None:
        return self._row(HUMAN, None, self._given, {}) if any(self.references) else None

    @cached_property
    def _wanted(self) -> list[str]:
        return [clean_line(reply(self.text(tokens))) for tokens in self.references]

    @cached_property
    def _given(self) -> list[Answer | None]:
        length = self.settings.continuation_length
        return [
            Answer(tokens, True).within(length) if tokens else None for tokens in self.references
        ]

    def _row(
        self, model: str, search: str | None, answers: Sequence[Answer | None], next_token: Figures
    ) -> Row:
        texts = [answer.tokens if answer else [] for answer in answers]
        said = [self.text(answer.tokens) if answer else None for answer in answers]
        figures = loop_figures(said)
        if self.can_echo:
            pairs = zip(said, self.shown, strict=True)
            figures["echo"] = share(
                [None if x is None else is_echo(x, asked) for x, asked in pairs]
            )
        figures |= {
            "end": share([answer and answer.ended for answer in answers]),
            "length": share([answer and len(answer.tokens) for answer in answers]),
            **repetition_figures(texts, orders=(1, 4)),
            **frequency_figures(texts, [one.tokens for one in self._given if one]),
        }
        return Row(model, search, texts, next_token, figures)
