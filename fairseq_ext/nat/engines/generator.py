"""The searches in the forms that fairseq has: its generator for ours, and ours for its beam."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from fairseq.data import Dictionary, data_utils
from fairseq.dataclass.configs import GenerationConfig
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor, nn

from fairseq_ext.errors import InputError, overflow
from fairseq_ext.files.display import printable
from fairseq_ext.flags import flag_of
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.nat.engines.eager import first_weight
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

# The flags of `fairseq-generate` that ask for another kind of result, and those that do nothing.
_REFUSED_FLAGS = ("score_reference", "sampling", "lm_path", "no_repeat_ngram_size")
_IDLE_FLAGS = (
    "beam",
    "max_len_a",
    "max_len_b",
    "min_len",
    "match_source_len",
    "unnormalized",
    "temperature",
    "sampling_topk",
    "sampling_topp",
    "retain_dropout",
    "diverse_beam_groups",
    "diversity_rate",
    "iter_decode_with_beam",
    "iter_decode_with_external_reranker",
)


def check_stock_flags(args: object, warned: set[str]) -> None:
    """Refuse or warn of the flags of `fairseq-generate` that a one-pass model cannot follow.

    `warned` collects the names of those that have had their one warning.
    """
    for name in _REFUSED_FLAGS:
        if getattr(args, name, None):
            raise InputError(f"a one-pass model does not support {flag_of(name)}")
    if getattr(args, "print_alignment", None) == "soft":
        raise InputError("a one-pass model has only hard alignments; use --print-alignment hard")
    for name in _IDLE_FLAGS:
        value = getattr(args, name, None)
        is_default = value in (None, getattr(GenerationConfig, name))
        asks_for_no_beam = name == "beam" and value == 1
        if is_default or asks_for_no_beam or name in warned:
            continue
        warned.add(name)
        logger.warning(
            "%s has no effect on a one-pass model; its own search is --npd-samples", flag_of(name)
        )


class StudentGenerator:
    """A student's search, for `fairseq-generate`, `fairseq-interactive`, the hub and validation."""

    pad = PAD
    eos = EOS

    def __init__(self, search: Search, source_dictionary: Dictionary) -> None:
        self._search = search
        self._source_dictionary = source_dictionary

    def generate(
        self,
        models: object,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> list[list[dict[str, Any]]]:
        """Return each sentence's hypotheses in fairseq's form, best first."""
        if prefix_tokens is not None or constraints is not None:
            raise InputError("a one-pass model cannot follow --prefix-size or --constraints")
        tokens = sample["net_input"]["src_tokens"].cpu().numpy()
        sources = [row[row != PAD] for row in tokens]
        converted = []
        for row, ranked in enumerate(self._search.hypotheses(sources)):
            if ranked[0].cut_short:
                # fairseq-interactive gives no numbers.
                name = f"S-{int(sample['id'][row])}" if "id" in sample else "a line"
                start = printable(self._source_dictionary.string(sources[row][:_SHOWN_TOKENS]))
                logger.warning("%s (%s ...): %s; split it", name, start, CUT_SHORT)
            converted.append([self._convert_hypothesis(hypothesis) for hypothesis in ranked])
        return converted

    def _convert_hypothesis(self, hypothesis: Hypothesis) -> dict[str, Any]:
        tokens = torch.tensor(hypothesis.tokens)
        copied = torch.tensor(hypothesis.copied)
        return {
            "tokens": tokens,
            "score": self._search.score(hypothesis),
            "positional_scores": torch.tensor(hypothesis.scores),
            "alignment": [(source, target) for target, source in enumerate(copied[:-1].tolist())],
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
            output_layer = teacher.decoder.output_projection
            if output_layer is None:
                output_layer = teacher.decoder.adaptive_softmax.head
            watch_overflow(output_layer, "the teacher")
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
        rows = [torch.as_tensor(source) for source in sources]
        tokens = data_utils.collate_tokens(rows, PAD, left_pad=True)
        tokens = tokens.to(first_weight(self._teachers[0]).device)
        net_input = {"src_tokens": tokens, "src_lengths": (tokens != PAD).sum(dim=1)}
        found = self._generator.generate(self._teachers, {"net_input": net_input})

        longest = longest_output(tokens.size(1), self._generator.max_len)
        outputs = []
        for ranked in found:
            if not ranked or not ranked[0]["score"].isfinite():
                raise overflow("the teacher")
            best = ranked[0]["tokens"].tolist()
            outputs.append(Output(best, cut_short=len(best) > longest))
        return outputs


def watch_overflow(output_layer: nn.Module, model_name: object) -> None:
    """Make an output layer raise an `InputError` when its logits overflow in float16.

    A search would quietly drop a beam that has overflowed, and go on with a worse one.
    """

    def check_logits(_layer: nn.Module, _inputs: object, logits: Tensor) -> None:
        if logits.dtype == torch.float16 and not logits.amax(dim=-1).isfinite().all():
            raise overflow(model_name)

    output_layer.register_forward_hook(check_logits)
