"""Translating in one pass of the decoder."""

from collections.abc import Callable
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.models.decoder import Encoded
from fairseq_ext.models.nat_fertility import FertilityTransformer
from fairseq_ext.ops.fertility import average_fertilities, copy_positions, make_decodable

Hypothesis = dict[str, Any]

RULES: dict[str, Callable[[Tensor], Tensor]] = {
    "argmax": lambda probabilities: probabilities.argmax(dim=-1),
    "average": average_fertilities,
}
"""From probabilities [batch, source, classes] to fertilities [batch, source]."""

_PROJECTION_ROWS = 512


class OnePassGenerator:
    """Scores are the student's own: its summed log-probability over length ** `lenpen`."""

    def __init__(
        self,
        model: FertilityTransformer,
        dictionary: Dictionary,
        rule: str = "argmax",
        lenpen: float = 1.0,
        unkpen: float = 0.0,
    ) -> None:
        self.model, self.rule, self.lenpen, self.unkpen = model, RULES[rule], lenpen, unkpen
        self.pad, self.eos, self.unk = dictionary.pad(), dictionary.eos(), dictionary.unk()
        self.banned = [self.pad, self.eos, dictionary.bos()]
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
        self.model.eval()
        sources = sample["net_input"]["src_tokens"]
        padding = sources == self.pad
        lengths = (~padding).sum(dim=1)
        sources = sources.gather(1, padding.byte().argsort(dim=1, stable=True))  # Pad on the right.
        encoded, logits = self.model.encode(sources)
        probabilities = logits.float().softmax(dim=-1)
        proposed = self.propose(sources, probabilities)
        fertilities = make_decodable(proposed, probabilities[..., 0], lengths, self.max_length)
        return self.search(sources, encoded, fertilities)

    def propose(self, sources: Tensor, probabilities: Tensor) -> Tensor:
        """The fertilities to try: [batch, candidates, source]."""
        return self.rule(probabilities)[:, None]

    def search(
        self, sources: Tensor, encoded: Encoded, fertilities: Tensor
    ) -> list[list[Hypothesis]]:
        tokens, scores = self.decode(encoded, fertilities[:, 0])
        return [[hypothesis] for hypothesis in self.hypotheses(tokens, scores, fertilities[:, 0])]

    def decode(
        self, encoded: Encoded, fertilities: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The best tokens for [batch, source] fertilities, and their log-probabilities.

        Both are [batch, target] and padded on the right.
        """
        features, real = self.model.decoder(encoded, fertilities, rows)
        is_last = (real.cumsum(dim=1) == real.sum(dim=1, keepdim=True))[real]
        pieces = zip(
            features[real].split(_PROJECTION_ROWS), is_last.split(_PROJECTION_ROWS), strict=True
        )
        best, scores = map(torch.cat, zip(*(self._best(*piece) for piece in pieces), strict=True))
        return (
            best.new_full(real.shape, self.pad).masked_scatter_(real, best),
            scores.new_zeros(real.shape).masked_scatter_(real, scores),
        )

    def _best(self, features: Tensor, is_last: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.model.decoder.output_layer(features).log_softmax(-1, dtype=torch.float32)
        end = log_probs[:, self.eos].clone()
        log_probs[:, self.banned] = -torch.inf
        log_probs[:, self.unk] -= self.unkpen
        scores, tokens = log_probs.max(dim=1)
        return tokens.masked_fill_(is_last, self.eos), torch.where(is_last, end, scores)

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
                "steps": 1,
                "history": [{"tokens": tokens[row, :length]}],
            }
            for row, length in enumerate(lengths.tolist())
        ]
