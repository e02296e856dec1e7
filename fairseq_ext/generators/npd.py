"""Noisy parallel decoding: decode several fertility sequences, and let the teacher choose."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor

from fairseq_ext.generators.one_pass import Hypothesis, OnePassGenerator
from fairseq_ext.models.decoder import Encoded
from fairseq_ext.models.teacher import score_outputs
from fairseq_ext.ops.fertility import likeliest_fertilities, sample_fertilities


@dataclass
class Sampling:
    samples: int
    """Fertility sequences for each sentence: the rule's own, and `samples - 1` drawn ones."""
    seed: int
    max_tokens: int
    """The most output tokens that are decoded or scored at once."""
    k_best: bool = False
    """Take the likeliest sequences, and draw none."""
    temperature: float = 1.0


class NoisyParallelGenerator(OnePassGenerator):
    """Lists each sentence's distinct outputs, best first, with the teacher's scores."""

    def __init__(self, teacher: TransformerModelBase, sampling: Sampling, **student: Any) -> None:
        super().__init__(**student)
        self.teacher, self.sampling = teacher, sampling
        self.max_length = min(self.max_length, teacher.max_decoder_positions())

    def propose(self, sources: Tensor, probabilities: Tensor) -> Tensor:
        if self.sampling.k_best:
            return likeliest_fertilities(probabilities, self.sampling.samples)
        drawn = self.sampling.samples - 1
        uniforms = np.zeros((len(sources), drawn, sources.size(1)), np.float32)
        for row, tokens in zip(uniforms, sources.tolist(), strict=True):
            # The seed and the sentence alone decide its draws.
            sentence = [token for token in tokens if token != self.pad]
            generator = np.random.default_rng([self.sampling.seed % 2**32, *sentence])
            row[:, : len(sentence)] = generator.random((drawn, len(sentence)), np.float32)
        tempered = (probabilities.log() / self.sampling.temperature).softmax(dim=2)
        samples = sample_fertilities(tempered, torch.from_numpy(uniforms).to(sources.device))
        return torch.cat([super().propose(sources, probabilities), samples], dim=1)

    def search(
        self, sources: Tensor, encoded: Encoded, fertilities: Tensor
    ) -> list[list[Hypothesis]]:
        # The student moves to its device and precision after the generator is built.
        self.teacher.to(next(self.model.parameters()))
        sentences = torch.arange(len(sources), device=sources.device)
        sentences = sentences.repeat_interleave(fertilities.size(1))
        fertilities = fertilities.flatten(0, 1)  # [batch * candidates, source]
        keep = _first_of_each(sentences, fertilities)
        sentences, fertilities = sentences[keep], fertilities[keep]

        lengths = fertilities.sum(dim=1)
        tokens = fertilities.new_full((len(lengths), int(lengths.max())), self.pad)
        for piece, width in self._pieces(lengths):
            used, rows = sentences[piece].unique(return_inverse=True)
            part = Encoded(*(tensor[used] for tensor in encoded))
            tokens[piece, :width], _, fertilities[piece] = self.decode(
                part, fertilities[piece], rows
            )
        keep = _first_of_each(sentences, tokens)
        sentences, fertilities, tokens = sentences[keep], fertilities[keep], tokens[keep]

        memory = self.teacher.encoder(sources)
        scores = torch.zeros_like(tokens, dtype=torch.float32)
        for piece, width in self._pieces(fertilities.sum(dim=1)):
            rows = self.teacher.encoder.reorder_encoder_out(memory, sentences[piece])
            scores[piece, :width] = score_outputs(self.teacher, rows, tokens[piece, :width])

        ranked: list[list[Hypothesis]] = [[] for _ in sources]
        found = self.hypotheses(tokens, scores, fertilities)
        for sentence, hypothesis in zip(sentences.tolist(), found, strict=True):
            ranked[sentence].append(hypothesis)
        return [sorted(hypotheses, key=lambda h: -h["score"]) for hypotheses in ranked]

    def _pieces(self, lengths: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Groups of candidates of like length that fit the budget, each with its longest length."""
        lengths, order = lengths.sort(descending=True, stable=True)
        widths, start = lengths.tolist(), 0
        while start < len(widths):
            count = max(self.sampling.max_tokens // widths[start], 1)
            yield order[start : start + count], widths[start]
            start += count


def _first_of_each(sentences: Tensor, rows: Tensor) -> Tensor:
    """The indices of the [candidates, width] rows that are new within their sentence."""
    first: dict[bytes, int] = {}
    for index, row in enumerate(torch.cat([sentences[:, None], rows], dim=1).cpu().numpy()):
        first.setdefault(row.tobytes(), index)
    return sentences.new_tensor(list(first.values()))
