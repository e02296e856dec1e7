"""`hf_translator`: a Transformer that puts its own special tokens around each sentence.

A Hugging Face translator wants language tokens in the source, and starts its target from other
tokens than end-of-sentence. This model adds those within. So to every search, criterion and student
it is a stock translator, whose sentences are bare.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, fields
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import (
    TransformerConfig,
    TransformerDecoderBase,
    TransformerEncoderBase,
    TransformerModel,
    base_architecture,
)
from torch import Tensor, nn

from fairseq_ext.errors import InputError, newer_format
from fairseq_ext.flags import add_flags, flag, given_flags

ARCHITECTURE = "hf_translator"
FORMAT = 1


@dataclass(frozen=True)
class Frame:
    """Each field has symbols of a dictionary, parted by commas."""

    source_start: str = flag("", "symbols before each source, parted by commas")
    source_end: str = flag("", "symbols after each source's end-of-sentence")
    target_start: str = flag("</s>", "the symbols that the decoder starts from")

    @classmethod
    def read(cls, cfg: Any) -> "Frame":
        return cls(**{name: value for name, value in given_flags(cls, cfg).items() if value})


def _tokens(symbols: str, dictionary: Dictionary) -> list[int]:
    names = symbols.split(",") if symbols else []
    if missing := [name for name in names if name not in dictionary]:
        raise InputError(f"the dictionary lacks {missing[0]}; prepare the data with this --teacher")
    return [dictionary.index(name) for name in names]


def _around(before: list[int], tokens: Tensor, after: list[int]) -> Tensor:
    """[batch, time] -> [batch, before + time + after]. Nothing is copied from the host."""
    blank = torch.zeros_like(tokens.sum(dim=1, keepdim=True))
    return torch.cat([*(blank + t for t in before), tokens, *(blank + t for t in after)], dim=1)


def framed(encoder: nn.Module, sources: Tensor) -> Tensor:
    """What any encoder really reads. Padding may lie within a row, since positions skip it."""
    if not isinstance(encoder, FramedEncoder):
        return sources
    return _around(encoder.before, sources, encoder.after)


def allow_swish(parser: ArgumentParser) -> None:
    """fairseq's --activation-fn lacks this choice."""
    for action in parser._actions:
        if action.dest == "activation_fn" and action.choices:
            action.choices = [*action.choices, "swish"]


class FramedEncoder(TransformerEncoderBase):
    def __init__(self, cfg: TransformerConfig, dictionary: Dictionary, embed: nn.Embedding) -> None:
        super().__init__(cfg, dictionary, embed)
        frame = Frame.read(cfg)
        self.before = _tokens(frame.source_start, dictionary)
        self.after = _tokens(frame.source_end, dictionary)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        return_all_hiddens: bool = False,
    ) -> dict[str, list[Tensor]]:
        return super().forward(framed(self, src_tokens), src_lengths, return_all_hiddens)

    def max_positions(self) -> int:
        return super().max_positions() - len(self.before) - len(self.after)


class FramedDecoder(TransformerDecoderBase):
    """`start` takes the place of each row's first token. The output layer has a bias."""

    def __init__(self, cfg: TransformerConfig, dictionary: Dictionary, embed: nn.Embedding) -> None:
        super().__init__(cfg, dictionary, embed)
        self.start = _tokens(Frame.read(cfg).target_start, dictionary)
        self.output_projection.bias = nn.Parameter(torch.zeros(len(dictionary)))
        self.source_frame = 0, 0

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict[str, list[Tensor]] | None,
        incremental_state: dict[str, Any] | None = None,
        **options: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """[batch, time] -> [batch, time or 1, width], and the attention to the bare source."""
        time = prev_output_tokens.size(1)
        tokens = _around(self.start, prev_output_tokens[:, 1:], [])
        if incremental_state is not None and time == 1:
            for end in range(1, len(self.start)):
                super().extract_features(tokens[:, :end], encoder_out, incremental_state)
        x, extra = super().extract_features(tokens, encoder_out, incremental_state, **options)
        if (attention := extra["attn"][0]) is not None:
            before, after = self.source_frame
            extra["attn"] = [attention[:, -time:, before : attention.size(2) - after]]
        return x[:, -time:], extra

    def max_positions(self) -> int:
        return super().max_positions() - len(self.start) + 1


@register_model(ARCHITECTURE)
class FramedTransformer(TransformerModel):
    def __init__(
        self, args: TransformerConfig, encoder: FramedEncoder, decoder: FramedDecoder
    ) -> None:
        super().__init__(args, encoder, decoder)
        decoder.source_frame = len(encoder.before), len(encoder.after)

    @classmethod
    def hub_models(cls) -> dict[str, str]:
        return {}

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        allow_swish(parser)
        add_flags(parser, fields(Frame))

    @classmethod
    def build_encoder(cls, args: Any, words: Dictionary, embed: nn.Embedding) -> FramedEncoder:
        return FramedEncoder(TransformerConfig.from_namespace(args), words, embed)

    @classmethod
    def build_decoder(cls, args: Any, words: Dictionary, embed: nn.Embedding) -> FramedDecoder:
        return FramedDecoder(TransformerConfig.from_namespace(args), words, embed)


@register_model_architecture(ARCHITECTURE, ARCHITECTURE)
def architecture(args: Namespace) -> None:
    args.hf_translator_format = getattr(args, "hf_translator_format", FORMAT)
    if args.hf_translator_format > FORMAT:
        raise newer_format("this checkpoint", args.hf_translator_format, FORMAT)
    base_architecture(args)
