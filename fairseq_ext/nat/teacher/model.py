"""The autoregressive teacher: building it, and scoring with it."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from fairseq.data import Dictionary
from fairseq.models.nat import FairseqNATModel
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor, nn

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.errors import InputError
from fairseq_ext.gpu.guard import FastPath, relative_difference
from fairseq_ext.models.fairseq import DirectModel, FairseqModel
from fairseq_ext.models.protocol import Autoregressive
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.tokenization.special_ids import EOS, PAD
from fairseq_ext.transformer.kernels import JoinedKernels
from fairseq_ext.transformer.weight_sharing import WeightState

Teacher: TypeAlias = TransformerModelBase
"""It scores as an `Autoregressive` model. Its weights start a student, so its kind is fixed."""

TeacherFeatures: TypeAlias = Callable[[Tensor], Tensor]
"""From a batch's [batch, target] outputs to the teacher's features [batch, target, any]."""


def build_teacher(checkpoint: Checkpoint, source: Dictionary, target: Dictionary) -> Teacher:
    """Build a checkpoint's model, and refuse one that cannot serve as a teacher."""
    model_class = checkpoint.model_class
    is_non_autoregressive = issubclass(model_class, (FertilityTransformer, FairseqNATModel))
    if is_non_autoregressive or not issubclass(model_class, TransformerModelBase):
        raise InputError(
            f"{checkpoint.path} is a {checkpoint.architecture} model; a teacher must be an "
            "autoregressive translation Transformer, such as --arch transformer"
        )
    return checkpoint.build_model(source, target)


def previous_tokens(outputs: Tensor) -> Tensor:
    """Return the teacher's inputs for [batch, target] outputs, which are padded on the right."""
    start = torch.full_like(outputs[:, :1], EOS)
    previous = torch.cat([start, outputs[:, :-1]], dim=1)
    return previous.masked_fill(outputs == PAD, PAD)


def log_probs(teacher: Autoregressive, features: Tensor) -> Tensor:
    """Turn [..., any] features into [..., vocabulary] log-probabilities, in single precision."""
    return teacher.logits(features).log_softmax(dim=-1, dtype=torch.float32)


class TeacherScorer:
    """Runs a teacher on a student's outputs while that trains.

    On a GPU it calls the teacher's layers directly, so that the host does not wait.
    """

    def __init__(self, teacher: Teacher) -> None:
        self.path = FastPath("the teacher's direct pass")
        self.teacher = FairseqModel(teacher)
        self._direct: DirectModel | None = None
        self._direct_weights: WeightState | None = None

    def encode_sources(self, sources: Tensor, student: nn.Module) -> TeacherFeatures:
        """Encode [batch, source] tokens once, and return a function that reads outputs for them.

        The teacher first moves to the student's device and precision.
        """
        weight = next(student.parameters())
        self.teacher.module.to(weight)

        def fast() -> TeacherFeatures:
            return _bind_sources(self._direct_model(weight.dtype), sources)

        def plain() -> TeacherFeatures:
            return _bind_sources(self.teacher, sources)

        def check() -> float:
            # Any tokens will do for outputs, so the sources serve.
            outputs = sources[:, : self.max_output_length]
            outputs = outputs.clamp(max=self.teacher.vocabulary_size - 1)
            real = outputs != PAD
            direct_features = fast()
            stock_features = plain()
            return relative_difference(
                direct_features(outputs)[real], stock_features(outputs)[real]
            )

        return self.path.run(sources.device, working_dtype(weight), None, check, fast, plain)

    @property
    def max_output_length(self) -> int:
        return self.teacher.max_length - 1  # The start token takes no place in an output.

    def _direct_model(self, dtype: torch.dtype) -> DirectModel:
        """Return the teacher's direct form, built anew if its weights have moved or changed."""
        is_stale = self._direct_weights is None or self._direct_weights.is_stale()
        if self._direct is None or is_stale:
            module = self.teacher.module
            self._direct = DirectModel(module, JoinedKernels(dtype), self.max_output_length)
            self._direct_weights = WeightState(module)
        return self._direct


def _bind_sources(teacher: Autoregressive, sources: Tensor) -> TeacherFeatures:
    memory = teacher.encode(sources)

    def features_of(outputs: Tensor) -> Tensor:
        return teacher.features(previous_tokens(outputs), memory)

    return features_of
