"""Translating in one pass of the decoder."""

from collections.abc import Callable
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.models.decoder import Encoded
from fairseq_ext.models.nat_fertility import FertilityTransformer
from fairseq_ext.ops.fertility import (
    average_fertilities,
    copy_positions,
    make_decodable,
    running_fertilities,
    word_probabilities,
)
from fairseq_ext.ops.padding import right_padded
from fairseq_ext.ops.stretching import adjacent_repeats

Hypothesis = dict[str, Any]

RULES: dict[str, Callable[[Tensor], Tensor]] = {
    "argmax": lambda probabilities: probabilities.argmax(dim=-1),
    "average": average_fertilities,
    "running": running_fertilities,
}
"""From probabilities [batch, source, classes] to fertilities [batch, source]."""


class OnePassGenerator:
    """Scores are the student's own: its summed log-probability over length ** `lenpen`."""

    def __init__(
        self,
        model: FertilityTransformer,
        dictionary: Dictionary,
        rule: str = "argmax",
        lenpen: float = 1.0,
        unkpen: float = 0.0,
        remove_repeats: bool = False,
        extra_copies: float = 0.0,
    ) -> None:
        self.model, self.rule, self.lenpen, self.unkpen = model, RULES[rule], lenpen, unkpen
        self.pad, self.eos = dictionary.pad(), dictionary.eos()
        self.remove_repeats = remove_repeats or model.decoder.variant.spare_copies > 0
        self.extra_copies = extra_copies
        self.max_length = model.max_decoder_positions()

    @torch.no_grad()
    def generate(
        self,
        models: Any,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> list[list[Hypothesis]]:
        """For each sentence, its hypotheses in fairseq's form, best first."""
        if prefix_tokens is not None or constraints is not None:
            raise InputError("a one-pass model cannot follow --prefix-size or --constraints")
        if self.model.training:
            self.model.eval()
        sources = sample["net_input"]["src_tokens"]
        padding = sources == self.pad
        lengths = (~padding).sum(dim=1)
        sources = sources.gather(1, right_padded(padding))
        encoded, logits = self.model.encode(sources)
        probabilities = word_probabilities(logits, lengths)
        proposed = self.propose(sources, probabilities)
        fertilities = make_decodable(proposed, probabilities[..., 0], lengths, self.max_length)
        copies = self.model.decoder.copies(
            fertilities, encoded.real[:, None], self.max_length, self.extra_copies
        )
        return self.search(sources, encoded, copies)

    def propose(self, sources: Tensor, probabilities: Tensor) -> Tensor:
        """The fertilities to try: [batch, candidates, source]."""
        return self.rule(probabilities)[:, None]

    def search(
        self, sources: Tensor, encoded: Encoded, fertilities: Tensor
    ) -> list[list[Hypothesis]]:
        found = self.hypotheses(*self.decode(encoded, fertilities[:, 0]))
        return [[hypothesis] for hypothesis in found]

    def decode(
        self, encoded: Encoded, fertilities: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best tokens for [batch, source] fertilities, and their log-probabilities.

        Both are [batch, target] and padded on the right. Third come the fertilities, less the
        copies whose output was removed as a repeat.
        """
        decoder = self.model.decoder
        tokens, scores = decoder.best_tokens(*decoder(encoded, fertilities, rows), self.unkpen)
        if not self.remove_repeats:
            return tokens, scores, fertilities
        repeats = adjacent_repeats(tokens) & (tokens != self.pad)
        copied, order = copy_positions(fertilities, tokens.size(1))[0], right_padded(repeats)
        return (
            tokens.masked_fill(repeats, self.pad).gather(1, order),
            scores.masked_fill(repeats, 0).gather(1, order),
            fertilities.scatter_add(1, copied, -repeats.long()),
        )

    def hypotheses(self, tokens: Tensor, scores: Tensor, fertilities: Tensor) -> list[Hypothesis]:
        """From `tokens` and `scores` [rows, target], and `fertilities` [rows, source]."""
        tokens, scores, fertilities = tokens.cpu(), scores.cpu(), fertilities.cpu()
        lengths = fertilities.sum(dim=1)
        totals = (scores.sum(dim=1) / lengths**self.lenpen).tolist()
        copied = copy_positions(fertilities, tokens.size(1))[0].tolist()
        return [
            {
                "tokens": tokens[row, :length],
                "score": totals[row],
                "positional_scores": scores[row, :length],
                "alignment": [(copied[row][j], j) for j in range(length - 1)],
                "fertilities": fertilities[row],
                "steps": 1,
                "history": [{"tokens": tokens[row, :length]}],
            }
            for row, length in enumerate(lengths.tolist())
        ]
