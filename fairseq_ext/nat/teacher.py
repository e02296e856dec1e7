"""The autoregressive teacher: building it, and scoring with it."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from fairseq.data import Dictionary
from fairseq.models.nat import FairseqNATModel
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor, nn

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.errors import InputError
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import FastPath, difference
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.transformer.direct import DirectDecoder, DirectEncoder
from fairseq_ext.transformer.weight_sharing import WeightState


def build_teacher(
    checkpoint: Checkpoint, source: Dictionary, target: Dictionary
) -> TransformerModelBase:
    """The checkpoint's model, if it can serve as a teacher."""
    kind = checkpoint.kind
    if not issubclass(kind, TransformerModelBase) or issubclass(
        kind, (FertilityTransformer, FairseqNATModel)
    ):
        raise InputError(
            f"{checkpoint.path} is a {checkpoint.architecture} model; a teacher must be an "
            "autoregressive translation Transformer, such as --arch transformer"
        )
    return checkpoint.build(source, target)


class DirectTeacher:
    """A teacher's encoder and decoder as they are now, in a form that never makes the host wait."""

    def __init__(self, teacher: TransformerModelBase) -> None:
        dtype = next(teacher.parameters()).dtype
        self.encoder = DirectEncoder(teacher.encoder, teacher.encoder.max_positions(), dtype)
        self.decoder = DirectDecoder(teacher.decoder, teacher.max_decoder_positions(), dtype)


Reader: TypeAlias = TransformerModelBase | DirectTeacher


@without_cudnn_attention()
def read_sources(teacher: Reader, sources: Tensor) -> Tensor:
    """The teacher's memory: [batch, source] tokens -> [batch, source, width]."""
    return teacher.encoder(sources)["encoder_out"][0].transpose(0, 1)


@without_cudnn_attention()
def read_outputs(teacher: Reader, sources: Tensor, memory: Tensor, outputs: Tensor) -> Tensor:
    """Feed the teacher `outputs` as its own prefixes, in one pass.

    Args:
        sources, memory: as for `read_sources`, with one row for each row of `outputs`.
        outputs: [batch, target], ending in end-of-sentence and padded on the right.

    Returns:
        [batch, target, width] features, for `teacher_log_probs`.
    """
    pad, eos = teacher.decoder.dictionary.pad(), teacher.decoder.dictionary.eos()
    previous = torch.cat([torch.full_like(outputs[:, :1], eos), outputs[:, :-1]], dim=1)
    encoded = {
        "encoder_out": [memory.transpose(0, 1)],
        "encoder_padding_mask": [sources == teacher.encoder.padding_idx],
    }
    previous = previous.masked_fill(outputs == pad, pad)
    return teacher.decoder(previous, encoder_out=encoded, features_only=True)[0]


class TeacherReading:
    """Reading a student's outputs while it trains. On a GPU, the host does not wait for that."""

    def __init__(self, teacher: TransformerModelBase) -> None:
        self.path = FastPath("the teacher's direct pass")
        self._teacher = teacher
        self._direct: tuple[DirectTeacher, WeightState] | None = None

    def of(self, sources: Tensor, student: nn.Module) -> Callable[[Tensor], Tensor]:
        """`read_outputs` for these [batch, source] tokens, padded on the right."""
        weight = next(student.parameters())
        teacher = self._teacher.to(weight)

        def bind(reader: Reader) -> Callable[[Tensor], Tensor]:
            return partial(read_outputs, reader, sources, read_sources(reader, sources))

        def fast() -> Callable[[Tensor], Tensor]:
            if self._direct is None or self._direct[1].is_stale():
                self._direct = DirectTeacher(teacher), WeightState(teacher)
            return bind(self._direct[0])

        def check() -> float:
            pad, words = teacher.decoder.padding_idx, len(teacher.decoder.dictionary)
            outputs = sources[:, : teacher.max_decoder_positions()].clamp(max=words - 1)
            return difference(*(read(outputs)[outputs != pad] for read in (fast(), bind(teacher))))

        plain = partial(bind, teacher)
        return self.path.run(sources.device, working_dtype(weight), None, check, fast, plain)


def teacher_log_probs(teacher: TransformerModelBase, features: Tensor) -> Tensor:
    """[batch, target, width] -> [batch, target, vocabulary]"""
    logits = teacher.decoder.output_layer(features)
    return teacher.get_normalized_probs((logits, None), log_probs=True)
