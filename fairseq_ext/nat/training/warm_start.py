"""Starting a student from a trained model's weights: `--teacher-init` and `--student-init`."""

import logging
import re
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import torch
from fairseq.models.transformer import TransformerEncoderBase, TransformerModelBase
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag_of
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.tokenization.special_ids import PAD
from fairseq_ext.transformer.framed import FramedEncoder

logger = logging.getLogger(__name__)

_Weights = dict[str, Tensor]
_POSITIONS = "embed_positions.weight"
_STACKS = ("encoder.", "decoder.")
_LAYER = re.compile(r"(.*layers\.)(\d+)(\..*)")


class _Part(NamedTuple):
    name: str
    weights: Callable[[TransformerModelBase], _Weights]
    settings: tuple[str, ...]
    """Those of a `TransformerConfig` that decide what its weights compute."""


def _all_of(layer: nn.Module | None) -> _Weights:
    return dict(layer.named_parameters()) if layer is not None else {}


def _output_weight(model: TransformerModelBase) -> _Weights:
    """A student has no bias there."""
    return {
        name: p for name, p in _all_of(model.decoder.output_projection).items() if name != "bias"
    }


def _encoder(model: TransformerModelBase) -> _Weights:
    return {name: p for name, p in _all_of(model.encoder).items() if "embed_tokens" not in name}


def _decoder(model: TransformerModelBase) -> _Weights:
    return {
        name: p
        for name, p in _all_of(model.decoder).items()
        if name.startswith(("layers.", "layer_norm.")) and "positional" not in name
    }


_REDUCIBLE = ("layers", "ffn_embed_dim")


def _stack(side: str) -> tuple[str, ...]:
    names = (*_REDUCIBLE, "embed_dim", "attention_heads", "normalize_before")
    return (*(f"{side}.{name}" for name in names), "activation_fn")


_INPUTS = ("no_scale_embedding", "no_token_positional_embeddings", "layernorm_embedding")

# The source embeddings come after the output layer, since a student may tie the two.
_PARTS = (
    _Part("target embeddings", _output_weight, ("decoder.embed_dim",)),
    _Part("source embeddings", lambda m: _all_of(m.encoder.embed_tokens), ("encoder.embed_dim",)),
    _Part("encoder", _encoder, (*_stack("encoder"), "encoder.learned_pos", *_INPUTS)),
    _Part("decoder", _decoder, _stack("decoder")),
)


def start_from_teacher(
    student: TransformerModelBase, teacher: TransformerModelBase, decoder: bool
) -> None:
    """Copy the embeddings, the encoder and maybe the decoder, each only if all its shapes match."""
    for name, select, settings in _PARTS if decoder else _PARTS[:-1]:
        ours = select(student)
        theirs = _reduced(select(teacher), ours)
        if _POSITIONS in ours and _POSITIONS in theirs:
            theirs[_POSITIONS] = _positions(teacher.encoder, ours[_POSITIONS])
        remedies = [_remedy(student, teacher, setting) for setting in settings]
        if name == "target embeddings" and _is_tied(student) and not _is_tied(teacher):
            remedies.append("give --nat-separate-embeddings")
        remedy = "; to match it, " + ", and ".join(filter(None, remedies)) if any(remedies) else ""
        if _shapes(ours) != _shapes(theirs):
            logger.warning(
                "%s: the teacher's shapes do not match, so nothing is copied%s", name, remedy
            )
            continue
        _copy(theirs, ours)
        if remedy:
            logger.warning("%s: the copy computes something else than the teacher%s", name, remedy)
        logger.info("%s: copied from the teacher, unless a checkpoint is restored next", name)


def start_from_student(student: FertilityTransformer, larger: FertilityTransformer) -> None:
    """Copy all that the student has. The other may have more layers and feed-forward units.

    What a subclass has added or replaced keeps its fresh weights, unless the other has it too.
    """
    ours = _all_of(student)
    trained = _all_of(larger)
    in_stacks = {name: weight for name, weight in trained.items() if name.startswith(_STACKS)}
    beside = {name: weight for name, weight in trained.items() if name not in in_stacks}
    theirs = _reduced(in_stacks, ours) | beside
    fresh = [name for name in ours if name not in theirs and not name.startswith(_STACKS)]
    if fresh:
        logger.info("--student-init lacks %s, which start afresh", ", ".join(fresh))
        ours = {name: weight for name, weight in ours.items() if name not in fresh}
    if odd := [name for name, shape in _shapes(ours).items() if _shapes(theirs).get(name) != shape]:
        raise InputError(
            f"--student-init has nothing that fits {odd[0]}; the two students may differ only in "
            "their layers and feed-forward widths, of which the new one has no more"
        )
    _copy(theirs, ours)
    logger.info("all weights: copied from --student-init, unless a checkpoint is restored next")


def _positions(encoder: TransformerEncoderBase, own: Tensor) -> Tensor:
    """Its learned table, for a student with this [positions, width] one and no start tokens."""
    table = encoder.embed_positions.weight
    skipped = len(encoder.before) if isinstance(encoder, FramedEncoder) else 0
    rows = torch.arange(len(own))
    return table[(rows + skipped * (rows > PAD)).clamp(max=len(table) - 1)]


def _shapes(weights: _Weights) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


@torch.no_grad()
def _copy(theirs: _Weights, ours: _Weights) -> None:
    for name, parameter in ours.items():
        parameter.copy_(theirs[name])


def _reduced(theirs: _Weights, ours: _Weights) -> _Weights:
    """Of more layers, evenly spaced ones from first to last; of more units, the strongest."""

    def depth(weights: _Weights, stack: str) -> int:
        return len({m[2] for m in map(_LAYER.fullmatch, weights) if m and m[1] == stack})

    kept = {name: weight for name, weight in theirs.items() if not _LAYER.fullmatch(name)}
    for stack in {match[1] for match in map(_LAYER.fullmatch, theirs) if match}:
        deep = depth(theirs, stack)
        shallow = min(depth(ours, stack), deep)
        for place in range(shallow):
            origin = f"{stack}{round(place * (deep - 1) / max(shallow - 1, 1))}."
            layer = {k.removeprefix(origin): w for k, w in theirs.items() if k.startswith(origin)}
            units = len(ours[f"{stack}{place}.fc1.bias"])
            kept |= {f"{stack}{place}.{k}": w for k, w in _narrowed(layer, units).items()}
    return kept


def _narrowed(layer: _Weights, units: int) -> _Weights:
    into, bias, out = (layer[name] for name in ("fc1.weight", "fc1.bias", "fc2.weight"))
    strongest = (into.norm(dim=1) * out.norm(dim=0)).argsort(descending=True)[:units].sort().values
    narrow = {"fc1.weight": into[strongest], "fc1.bias": bias[strongest]}
    return layer | narrow | {"fc2.weight": out[:, strongest]}


def _is_tied(model: TransformerModelBase) -> bool:
    output = getattr(model.decoder.output_projection, "weight", None)
    return output is model.encoder.embed_tokens.weight


def _remedy(student: TransformerModelBase, teacher: TransformerModelBase, setting: str) -> str:
    """What makes the student's setting the teacher's; nothing if it is already."""
    ours, theirs = (attrgetter(setting)(model.cfg) for model in (student, teacher))
    flag = flag_of(setting.replace(".", "_"))
    if str(ours or "") == str(theirs or "") or (setting.endswith(_REDUCIBLE) and ours < theirs):
        return ""
    if theirs is True:
        return f"give {flag}"
    if theirs:
        return f"give {flag} {theirs}"
    implied = " and --arch nat_fertility_small, which implies it" if "normalize" in flag else ""
    return f"leave out {flag}{implied}"
