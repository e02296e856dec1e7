"""A model that fairseq is training, which may be inside a distributed wrapper."""

from collections.abc import Callable
from typing import TypeVar

from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.hugging_face import HuggingFaceModel

_Result = TypeVar("_Result")


def autoregressive(model: BaseFairseqModel) -> FairseqModel | HuggingFaceModel:
    return model.decoder if isinstance(model.decoder, HuggingFaceModel) else FairseqModel(model)


def with_features(
    model: BaseFairseqModel, inputs: dict[str, Tensor], finish: Callable[[Tensor], _Result]
) -> _Result:
    """Call the model with `finish` in place of its output layer, and return what that returns.

    `finish` gets the [batch, time, any] input of `logits`. It runs within the call, because
    distributed wrappers account only for the parameters that are used there.
    """
    decoder = model.decoder
    wrapped = autoregressive(model)
    stops_short = isinstance(wrapped, HuggingFaceModel) or wrapped.is_stock
    extra = {"features_only": True} if stops_short else {}
    with (
        decoder.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | extra), with_kwargs=True
        ),
        decoder.register_forward_hook(lambda _, __, output: (finish(output[0]), output[1])),
    ):
        return model(**inputs)[0]
