"""The searches in the forms that fairseq has: its generator for ours, and ours for its beam."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from fairseq.data import Dictionary, data_utils
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor, nn

from fairseq_ext.errors import InputError, overflow
from fairseq_ext.files.text import printable
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.batching import (
    CUT_SHORT,
    GROWTH,
    ROOM,
    Output,
    Row,
    System,
    longest_output,
)
from fairseq_ext.runtime.search.hypothesis import Hypothesis
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.tokenization.special_ids import EOS, PAD

logger = logging.getLogger(__name__)

_SHOWN_TOKENS = 8


class StudentGenerator:
    """A student's search, for `fairseq-generate`, `fairseq-interactive`, the hub and validation."""

    pad = PAD
    eos = EOS

    def __init__(self, search: Search, source_dictionary: Dictionary) -> None:
        self._search = search
        self._words = source_dictionary

    def generate(
        self,
        models: object,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> list[list[dict[str, Any]]]:
        """For each sentence, its hypotheses in fairseq's form, best first."""
        if prefix_tokens is not None or constraints is not None:
            raise InputError("a one-pass model cannot follow --prefix-size or --constraints")
        sources = [row[row != PAD] for row in sample["net_input"]["src_tokens"].cpu().numpy()]
        ranked = self._search.hypotheses(sources)
        for row in (row for row, found in enumerate(ranked) if found[0].cut_short):
            # fairseq-interactive gives no numbers.
            number = f"S-{int(sample['id'][row])}" if "id" in sample else "a line"
            start = printable(self._words.string(sources[row][:_SHOWN_TOKENS]))
            logger.warning("%s (%s ...): %s; split it", number, start, CUT_SHORT)
        return [list(map(self._convert, found)) for found in ranked]

    def _convert(self, hypothesis: Hypothesis) -> dict[str, Any]:
        tokens = torch.tensor(hypothesis.tokens)
        copied = torch.tensor(hypothesis.copied)
        return {
            "tokens": tokens,
            "score": self._search.score(hypothesis),
            "positional_scores": torch.tensor(hypothesis.scores),
            "alignment": [(source, j) for j, source in enumerate(copied[:-1].tolist())],
            "fertilities": copied.bincount(),
            "steps": 1 + hypothesis.teacher_passes,
            "history": [{"tokens": tokens}],
        }


class BeamSearch(System):
    """Stock beam search, of one teacher or of an ensemble."""

    def __init__(
        self,
        teachers: list[Teacher],
        dictionary: Dictionary,
        beam: int,
        lenpen: float = 1.0,
    ) -> None:
        self._teachers = teachers
        for teacher in self._teachers:
            # With frozen weights, torch takes a step's output layer row by row, which is slow.
            teacher.requires_grad_()
            teacher.make_generation_fast_(beamable_mm_beam_size=beam, need_attn=False)
            last = teacher.decoder.output_projection or teacher.decoder.adaptive_softmax.head
            watch_overflow(last, "the teacher")
        self.source_limit = min(teacher.encoder.max_positions() for teacher in self._teachers)
        self._generator = SequenceGenerator(
            self._teachers,
            dictionary,
            beam_size=beam,
            max_len_a=GROWTH,
            max_len_b=ROOM,
            len_penalty=lenpen,
        )

    @torch.inference_mode()
    @without_cudnn_attention()
    def translate(self, sources: Sequence[Row]) -> list[Output]:
        tokens = data_utils.collate_tokens(list(map(torch.as_tensor, sources)), PAD, left_pad=True)
        tokens = tokens.to(next(self._teachers[0].parameters()).device)
        net_input = {"src_tokens": tokens, "src_lengths": (tokens != PAD).sum(dim=1)}
        found = self._generator.generate(self._teachers, {"net_input": net_input})
        if not all(ranked and ranked[0]["score"].isfinite() for ranked in found):
            raise overflow("the teacher")
        most = longest_output(tokens.size(1), self._generator.max_len)
        rows = (ranked[0]["tokens"].tolist() for ranked in found)
        return [Output(row, len(row) > most) for row in rows]


def watch_overflow(output_layer: nn.Module, model_name: object) -> None:
    """Make an output layer raise an `InputError` when its logits overflow in float16.

    A search would quietly drop a beam that has overflowed, and go on with a worse one.
    """

    def check(_: object, __: object, logits: Tensor) -> None:
        if logits.dtype == torch.float16 and not logits.amax(dim=-1).isfinite().all():
            raise overflow(model_name)

    output_layer.register_forward_hook(check)
