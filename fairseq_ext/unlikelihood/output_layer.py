"""The last layer of a decoder: a full softmax, an adaptive one, or a Hugging Face model's."""

from collections.abc import Callable
from typing import TypeVar

import torch
from fairseq.models import BaseFairseqModel, FairseqDecoder
from fairseq.models.transformer import TransformerDecoderBase
from torch import Tensor, nn

from fairseq_ext.hf.decoder import CausalDecoder

_Result = TypeVar("_Result")


def is_stock(decoder: nn.Module) -> bool:
    """Whether the decoder is a stock Transformer's, which can stop short of its output layer."""
    return all(
        getattr(type(decoder), name, None) is getattr(TransformerDecoderBase, name)
        for name in ("forward", "output_layer")
    )


def _gives_features(decoder: nn.Module) -> bool:
    return isinstance(decoder, CausalDecoder) or is_stock(decoder)


def plain_weight(decoder: FairseqDecoder) -> Tensor | None:
    """The [vocabulary, width] matrix, if the logits are just the features times its transpose."""
    if isinstance(decoder, CausalDecoder):
        return decoder.plain_weight()
    if not is_stock(decoder) or decoder.adaptive_softmax is not None:
        return None
    layer = decoder.output_projection
    return layer.weight if type(layer) is nn.Linear and layer.bias is None else None


def logits(decoder: FairseqDecoder, features: Tensor) -> Tensor:
    """[..., width] -> [..., vocabulary], for all tokens also under an adaptive softmax."""
    adaptive = getattr(decoder, "adaptive_softmax", None)
    if adaptive is None:
        return decoder.output_layer(features) if _gives_features(decoder) else features
    # fairseq's own `get_log_prob` scores only the target's cluster, or else cannot be
    # differentiated.
    features = adaptive.dropout_module(features)
    head = adaptive.head(features).log_softmax(-1, dtype=torch.float32)
    words = adaptive.cutoff[0]
    tails = (
        tail(features).log_softmax(-1, dtype=torch.float32) + head[..., words + cluster, None]
        for cluster, tail in enumerate(adaptive.tail)
    )
    return torch.cat([head[..., :words], *tails], dim=-1)


def with_features(
    model: BaseFairseqModel, inputs: dict[str, Tensor], finish: Callable[[Tensor], _Result]
) -> _Result:
    """Call the model with `finish` in place of its output layer, and return what that returns.

    `finish` gets the [batch, time, width] input of `logits`. It runs within the call, because
    distributed wrappers account only for the parameters that are used there.
    """
    decoder = model.decoder
    extra = {"features_only": True} if _gives_features(decoder) else {}
    with (
        decoder.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | extra), with_kwargs=True
        ),
        decoder.register_forward_hook(lambda _, __, output: (finish(output[0]), output[1])),
    ):
        return model(**inputs)[0]
