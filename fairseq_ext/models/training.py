"""A model that fairseq is training, which may be inside a distributed wrapper."""

from collections.abc import Callable
from typing import Any, TypeVar

from fairseq.models import BaseFairseqModel
from torch import Tensor, nn

from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.hugging_face import HuggingFaceModel

_Result = TypeVar("_Result")


def as_autoregressive(model: BaseFairseqModel) -> FairseqModel | HuggingFaceModel:
    if isinstance(model.decoder, HuggingFaceModel):
        return model.decoder
    return FairseqModel(model)


def run_to_features(
    model: BaseFairseqModel, inputs: dict[str, Tensor], finish: Callable[[Tensor], _Result]
) -> _Result:
    """Call the model with `finish` in place of its output layer, and return what that returns.

    `finish` gets the [batch, time, any] input of `logits`. It runs within the call, because
    distributed wrappers account only for the parameters that are used there.
    """
    wrapped = as_autoregressive(model)
    can_stop_short = isinstance(wrapped, HuggingFaceModel) or wrapped.is_stock

    def ask_for_features(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        if can_stop_short:
            return args, kwargs | {"features_only": True}
        return args, kwargs

    def finish_output(_: nn.Module, _args: tuple, output: tuple) -> tuple[_Result, object]:
        features = output[0]
        extra = output[1]
        return finish(features), extra

    with (
        model.decoder.register_forward_pre_hook(ask_for_features, with_kwargs=True),
        model.decoder.register_forward_hook(finish_output),
    ):
        return model(**inputs)[0]
