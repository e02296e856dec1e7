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
from fairseq_ext.gpu.guard import FastPath, difference
from fairseq_ext.models.fairseq import DirectModel, FairseqModel
from fairseq_ext.models.protocol import Autoregressive
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.tokenization.special_ids import EOS, PAD
from fairseq_ext.transformer.frozen import JoinedKernels
from fairseq_ext.transformer.weight_sharing import WeightState

Teacher: TypeAlias = TransformerModelBase
"""It scores as an `Autoregressive` model. Its weights start a student, so its kind is fixed."""


def build_teacher(checkpoint: Checkpoint, source: Dictionary, target: Dictionary) -> Teacher:
    """The checkpoint's model, if it can serve as a teacher."""
    kind = checkpoint.kind
    is_one_pass = issubclass(kind, (FertilityTransformer, FairseqNATModel))
    if is_one_pass or not issubclass(kind, TransformerModelBase):
        raise InputError(
            f"{checkpoint.path} is a {checkpoint.architecture} model; a teacher must be an "
            "autoregressive translation Transformer, such as --arch transformer"
        )
    return checkpoint.build(source, target)


def previous_tokens(outputs: Tensor) -> Tensor:
    """The teacher's inputs for [batch, target] outputs, which are padded on the right."""
    previous = torch.cat([torch.full_like(outputs[:, :1], EOS), outputs[:, :-1]], dim=1)
    return previous.masked_fill(outputs == PAD, PAD)


def log_probs(teacher: Autoregressive, features: Tensor) -> Tensor:
    """[..., any] -> [..., vocabulary], in single precision"""
    return teacher.logits(features).log_softmax(dim=-1, dtype=torch.float32)


class TeacherReading:
    """Reading a student's outputs while it trains. On a GPU, the host does not wait for that."""

    def __init__(self, teacher: Teacher) -> None:
        self.path = FastPath("the teacher's direct pass")
        self.teacher = FairseqModel(teacher)
        self._direct: tuple[DirectModel, WeightState] | None = None

    def of(self, sources: Tensor, student: nn.Module) -> Callable[[Tensor], Tensor]:
        """From [batch, target] outputs for these [batch, source] tokens to their features."""
        weight = next(student.parameters())
        stock = self.teacher
        module = stock.module.to(weight)
        positions = stock.max_length - 1

        def bind(teacher: Autoregressive) -> Callable[[Tensor], Tensor]:
            memory = teacher.encode(sources)
            return lambda outputs: teacher.features(previous_tokens(outputs), memory)

        def fast() -> Callable[[Tensor], Tensor]:
            if self._direct is None or self._direct[1].is_stale():
                direct = DirectModel(module, JoinedKernels(weight.dtype), positions)
                self._direct = direct, WeightState(module)
            return bind(self._direct[0])

        def check() -> float:
            outputs = sources[:, :positions].clamp(max=stock.vocabulary_size - 1)
            return difference(*(read(outputs)[outputs != PAD] for read in (fast(), bind(stock))))

        plain = partial(bind, stock)
        return self.path.run(sources.device, working_dtype(weight), None, check, fast, plain)
