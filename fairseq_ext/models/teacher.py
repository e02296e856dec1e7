"""The autoregressive teacher: loading it, scoring with it, and starting a student from it."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.models.nat import FairseqNATModel
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.models.checkpoint import Checkpoint
from fairseq_ext.models.nat_fertility import FertilityTransformer
from fairseq_ext.ops.padding import unflatten
from fairseq_ext.ops.reward import CHUNK_ROWS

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


def read_outputs(teacher: Any, memory: Any, outputs: Tensor) -> Callable[[slice], Tensor]:
    """Feed the teacher `outputs` as its own prefixes, in one pass.

    Args:
        memory: the teacher's encoder output, with one entry for each row of `outputs`.
        outputs: [batch, target], ending in end-of-sentence and padded on the right.

    Returns:
        A function from a slice of the real tokens, row after row, to the teacher's
        log-probabilities there, [tokens, vocabulary]. So they need never exist whole.
    """
    dictionary = teacher.decoder.dictionary
    real = outputs != dictionary.pad()
    previous = outputs.roll(1, dims=1).masked_fill(~real, dictionary.pad())
    previous[:, 0] = dictionary.eos()
    features = teacher.decoder(previous, encoder_out=memory, features_only=True)[0][real]

    def log_probs(rows: slice) -> Tensor:
        logits = teacher.decoder.output_layer(features[None, rows])
        return teacher.get_normalized_probs((logits, None), log_probs=True)[0]

    return log_probs


def score_outputs(teacher: TransformerModelBase, memory: Any, outputs: Tensor) -> Tensor:
    """The log-probability of each token under `read_outputs`: [batch, target], 0 at padding."""
    real = outputs != teacher.decoder.dictionary.pad()
    log_probs, tokens = read_outputs(teacher, memory, outputs), outputs[real][:, None]
    chunks = (slice(start, start + CHUNK_ROWS) for start in range(0, len(tokens), CHUNK_ROWS))
    scores = torch.cat([log_probs(rows).gather(1, tokens[rows]) for rows in chunks])
    return unflatten(scores.float(), real, 0)


def start_from_teacher(
    student: FertilityTransformer, teacher: TransformerModelBase, decoder: bool
) -> None:
    """Copy the embeddings, the encoder and maybe the decoder, each only if all its shapes match."""

    def body(encoder: nn.Module) -> dict[str, Tensor]:
        return {name: p for name, p in encoder.named_parameters() if "embed_tokens" not in name}

    def weight(layer: nn.Module | None) -> dict[str, Tensor]:
        return dict(layer.named_parameters()) if layer is not None else {}

    def layers(decoder: nn.Module) -> dict[str, Tensor]:
        return {
            name: p
            for name, p in decoder.named_parameters()
            if name.startswith(("layers.", "layer_norm.")) and "positional" not in name
        }

    # The source embeddings come after the output layer, since a student may tie the two.
    parts = [
        ("target embeddings", lambda model: weight(model.decoder.output_projection)),
        ("source embeddings", lambda model: weight(model.encoder.embed_tokens)),
        ("encoder", lambda model: body(model.encoder)),
    ]
    if decoder:
        parts.append(("decoder", lambda model: layers(model.decoder)))
    for name, select in parts:
        ours, theirs = select(student), select(teacher)
        if {k: p.shape for k, p in ours.items()} != {k: p.shape for k, p in theirs.items()}:
            logger.warning("%s: the teacher's shapes do not match, so nothing is copied", name)
            continue
        with torch.no_grad():
            for key, parameter in ours.items():
                parameter.copy_(theirs[key])
        logger.info("%s: copied from the teacher, unless a checkpoint is restored next", name)
