"""The autoregressive teacher: loading it, scoring with it, and starting a student from it."""

import logging
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.models.nat import FairseqNATModel
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.models.checkpoint import Checkpoint
from fairseq_ext.models.nat_fertility import FertilityTransformer

logger = logging.getLogger(__name__)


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


def score_outputs(teacher: TransformerModelBase, memory: Any, outputs: Tensor) -> Tensor:
    """The teacher's log-probability of each token, in one teacher-forced pass.

    Args:
        memory: the teacher's encoder output, with one entry for each row of `outputs`.
        outputs: [batch, target], ending in end-of-sentence and padded on the right.

    Returns:
        [batch, target], 0 at padding.
    """
    dictionary = teacher.decoder.dictionary
    real = outputs != dictionary.pad()
    previous = outputs.roll(1, dims=1).masked_fill(~real, dictionary.pad())
    previous[:, 0] = dictionary.eos()
    features, _ = teacher.decoder(previous, encoder_out=memory, features_only=True)
    logits = teacher.decoder.output_layer(features[real][None])  # [1, tokens, vocabulary]
    log_probs = teacher.get_normalized_probs((logits, None), log_probs=True)[0]
    scores = log_probs.gather(1, outputs[real][:, None]).float()
    return scores.new_zeros(outputs.shape).masked_scatter_(real, scores)


def start_from_teacher(student: FertilityTransformer, teacher: TransformerModelBase) -> None:
    """Copy the teacher's embeddings and encoder, each only if all its shapes match."""

    def body(encoder: nn.Module) -> dict[str, Tensor]:
        return {name: p for name, p in encoder.named_parameters() if "embed_tokens" not in name}

    def weight(layer: nn.Module | None) -> dict[str, Tensor]:
        return dict(layer.named_parameters()) if layer is not None else {}

    # The source embeddings come after the output layer, since a student may tie the two.
    for name, select in (
        ("target embeddings", lambda model: weight(model.decoder.output_projection)),
        ("source embeddings", lambda model: weight(model.encoder.embed_tokens)),
        ("encoder", lambda model: body(model.encoder)),
    ):
        ours, theirs = select(student), select(teacher)
        if {k: p.shape for k, p in ours.items()} != {k: p.shape for k, p in theirs.items()}:
            logger.warning("%s: the teacher's shapes do not match, so nothing is copied", name)
            continue
        with torch.no_grad():
            for key, parameter in ours.items():
                parameter.copy_(theirs[key])
        logger.info("%s: copied from the teacher, unless a checkpoint is restored next", name)
