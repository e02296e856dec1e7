"""How a chat model's answers are decoded in training, so that they keep showing where it loops."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_ext.generate.penalties import ngram_completions
from fairseq_ext.generate.rules import GREEDY, Choice, GenerationConfig, Progress

_OPENING = GenerationConfig(top_k=10)
_TEMPTING_NGRAM = 4


@dataclass(frozen=True)
class TrainingSearch:
    """A `Rule` that draws the first tokens of an answer, and then goes on greedily.

    Loops soon grow rare, and an answer without one teaches little. So every second answer is
    tempted: a token that repeats one of its 4-grams gets a bonus. The model then meets the loops
    that it has only just avoided.
    """

    opening: int
    """So many tokens are drawn, from the 10 best."""
    bonus: float

    beam = 1
    takes_notes = False
    samples = True

    def tempts(self, answer_number: int) -> bool:
        return self.bonus > 0 and answer_number % 2 == 1

    def draw(self, answers: int, length: int) -> Tensor:
        """Make the [answers, length] numbers that `choose` gets as its uniforms.

        They are random within the opening. After it, they are 1 if the answer is tempted, else 0.
        """
        numbers = torch.rand(answers, length)
        is_tempted = torch.tensor([self.tempts(number) for number in range(answers)])
        numbers[:, self.opening :] = is_tempted[:, None]
        return numbers

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        written = progress.continuation
        if written.size(1) < self.opening:
            return _OPENING.choose(scores, progress, padding_idx)
        if self.bonus and written.size(1) >= _TEMPTING_NGRAM:
            repeats = ngram_completions(written, _TEMPTING_NGRAM, padding_idx)
            bonuses = self.bonus * progress.uniforms[:, None]
            scores.scatter_(1, repeats, scores.gather(1, repeats) + bonuses)
        return GREEDY.choose(scores, progress, padding_idx)
