"""The figures of texts that end by themselves: a chat model's answers, or translations."""

from collections.abc import Sequence
from functools import cached_property

from fairseq_ext.estimates import Estimate, Figures
from fairseq_ext.evaluate.driver import Data
from fairseq_ext.evaluate.table import (
    HUMAN,
    Answer,
    Row,
    Texts,
    frequency_figures,
    loop_figures,
    mean_of_known,
    repetition_figures,
)
from fairseq_ext.files.text import clean_line
from fairseq_ext.repeats.loops import is_echo, without_reasoning


class AnswerData(Data):
    """Data whose texts end by themselves, and are cut only to a given --continuation-length."""

    references: Texts
    """Each prompt's given answer, or nothing."""
    can_echo = False
    """Whether an answer may repeat its prompt, which the table then counts."""

    def measure_row(
        self, model: str, search: str | None, answers: list[Answer], next_token: Figures
    ) -> Row:
        kept = [answer.within(self.settings.continuation_length) for answer in answers]
        row = self._measure_answers(model, search, kept, next_token)
        if any(self._reference_replies):
            row.text["holds"] = self._share_holding_reference(row.continuations)
        return row

    def human_row(self) -> Row | None:
        if not any(self.references):
            return None
        return self._measure_answers(HUMAN, None, self._reference_answers, {})

    @cached_property
    def _reference_replies(self) -> list[str]:
        """Each reference as text, without its reasoning."""
        return [clean_line(without_reasoning(self.text(tokens))) for tokens in self.references]

    @cached_property
    def _reference_answers(self) -> list[Answer | None]:
        """Each reference, cut as a model's answer would be, or None for a prompt without one."""
        length = self.settings.continuation_length
        return [
            Answer(tokens, ended=True).within(length) if tokens else None
            for tokens in self.references
        ]

    def _share_holding_reference(self, texts: Texts) -> Estimate:
        """Find the share of answers that contain their reference, of those that have one."""
        holds: list[bool | None] = []
        for reference, tokens in zip(self._reference_replies, texts, strict=True):
            if reference:
                holds.append(reference in clean_line(self.text(tokens)))
            else:
                holds.append(None)
        return mean_of_known(holds)

    def _measure_answers(
        self, model: str, search: str | None, answers: Sequence[Answer | None], next_token: Figures
    ) -> Row:
        """Make a row of the table. An answer that is None counts for nothing."""
        texts = [answer.tokens if answer else [] for answer in answers]
        strings = [self.text(answer.tokens) if answer else None for answer in answers]
        references = [answer.tokens for answer in self._reference_answers if answer]

        figures = loop_figures(strings)
        if self.can_echo:
            echoes = []
            for string, prompt in zip(strings, self.shown, strict=True):
                echoes.append(None if string is None else is_echo(string, prompt))
            figures["echo"] = mean_of_known(echoes)
        figures["end"] = mean_of_known([answer.ended if answer else None for answer in answers])
        figures["length"] = mean_of_known(
            [len(answer.tokens) if answer else None for answer in answers]
        )
        figures |= repetition_figures(texts, orders=(1, 4))
        figures |= frequency_figures(texts, references)
        return Row(model, search, texts, next_token, figures)
