"""`hf_translator`: a Transformer that adds its own special tokens to each sentence.

A Hugging Face translator wants language tokens as a prefix or a suffix of the source, and starts
its target from other tokens than end-of-sentence. This model adds those within. So to every search,
criterion and student it is a stock translator, whose sentences are bare.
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
class SpecialTokens:
    """The source's prefix and suffix, and the target's prefix, as a checkpoint stores them.

    Each field is a flag, and holds symbols of a dictionary, parted by commas.
    """

    source_start: str = flag("", "symbols before each source, parted by commas")
    source_end: str = flag("", "symbols after each source's end-of-sentence")
    target_start: str = flag("</s>", "the symbols that the decoder starts from")

    @classmethod
    def from_config(cls, cfg: TransformerConfig) -> "SpecialTokens":
        """Read a model's settings. One that is absent or empty takes its default."""
        given = given_flags(cls, cfg)
        return cls(**{name: symbols for name, symbols in given.items() if symbols})


def _look_up_symbols(symbols: str, dictionary: Dictionary) -> list[int]:
    """Return the ids of symbols that are parted by commas."""
    if not symbols:
        return []
    tokens = []
    for symbol in symbols.split(","):
        if symbol not in dictionary:
            raise InputError(f"the dictionary lacks {symbol}; prepare the data with this --teacher")
        tokens.append(dictionary.index(symbol))
    return tokens


def _add_affixes(tokens: Tensor, prefix: list[int], suffix: list[int]) -> Tensor:
    """Give every row a prefix and a suffix: [batch, time] -> [batch, prefix + time + suffix].

    The new columns are computed on the device, so nothing is copied from the host.
    """
    zero_column = torch.zeros_like(tokens.sum(dim=1, keepdim=True))
    prefix_columns = [zero_column + token for token in prefix]
    suffix_columns = [zero_column + token for token in suffix]
    return torch.cat([*prefix_columns, tokens, *suffix_columns], dim=1)


def add_special_tokens(encoder: nn.Module, sources: Tensor) -> Tensor:
    """Return what any encoder really reads of [batch, source] tokens: with its prefix and suffix.

    Padding may then lie within a row, which does no harm, since positions skip it.
    """
    if not isinstance(encoder, SpecialTokensEncoder):
        return sources
    return _add_affixes(sources, encoder.prefix, encoder.suffix)


def allow_swish(parser: ArgumentParser) -> None:
    """Add swish to the choices of fairseq's --activation-fn."""
    for action in parser._actions:
        if action.dest == "activation_fn" and action.choices:
            action.choices = [*action.choices, "swish"]


class SpecialTokensEncoder(TransformerEncoderBase):
    """The stock encoder, which reads each source between a `prefix` and a `suffix`."""

    def __init__(
        self, cfg: TransformerConfig, dictionary: Dictionary, embed_tokens: nn.Embedding
    ) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        special = SpecialTokens.from_config(cfg)
        self.prefix = _look_up_symbols(special.source_start, dictionary)
        self.suffix = _look_up_symbols(special.source_end, dictionary)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        return_all_hiddens: bool = False,
    ) -> dict[str, list[Tensor]]:
        tokens = add_special_tokens(self, src_tokens)
        return super().forward(tokens, src_lengths, return_all_hiddens)

    def max_positions(self) -> int:
        return super().max_positions() - len(self.prefix) - len(self.suffix)


class SpecialTokensDecoder(TransformerDecoderBase):
    """The stock decoder, which reads a `prefix` in place of each row's first token.

    Its output layer has a bias.
    """

    def __init__(
        self, cfg: TransformerConfig, dictionary: Dictionary, embed_tokens: nn.Embedding
    ) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        special = SpecialTokens.from_config(cfg)
        self.prefix = _look_up_symbols(special.target_start, dictionary)
        self.output_projection.bias = nn.Parameter(torch.zeros(len(dictionary)))
        # The model sets these two, from its encoder.
        self.source_prefix_length = 0
        self.source_suffix_length = 0

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict[str, list[Tensor]] | None,
        incremental_state: dict[str, Any] | None = None,
        **options: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Decode [batch, time] tokens, and leave the special tokens out of the results.

        Returns:
            Features [batch, time or 1, width], and fairseq's extras, whose attention is that to the
            bare source.
        """
        time = prev_output_tokens.size(1)
        tokens = _add_affixes(prev_output_tokens[:, 1:], prefix=self.prefix, suffix=[])
        is_first_step = incremental_state is not None and time == 1
        if is_first_step:  # fairseq's cache takes one token at a time.
            for length in range(1, len(self.prefix)):
                super().extract_features(tokens[:, :length], encoder_out, incremental_state)
        x, extra = super().extract_features(tokens, encoder_out, incremental_state, **options)

        attention = extra["attn"][0]
        if attention is not None:
            start = self.source_prefix_length
            end = attention.size(2) - self.source_suffix_length
            extra["attn"] = [attention[:, -time:, start:end]]
        return x[:, -time:], extra

    def max_positions(self) -> int:
        return super().max_positions() - len(self.prefix) + 1


@register_model(ARCHITECTURE)
class SpecialTokensTransformer(TransformerModel):
    """The model of an imported Hugging Face translator."""

    def __init__(
        self, args: TransformerConfig, encoder: SpecialTokensEncoder, decoder: SpecialTokensDecoder
    ) -> None:
        super().__init__(args, encoder, decoder)
        decoder.source_prefix_length = len(encoder.prefix)
        decoder.source_suffix_length = len(encoder.suffix)

    @classmethod
    def hub_models(cls) -> dict[str, str]:
        return {}

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        allow_swish(parser)
        add_flags(parser, fields(SpecialTokens))

    @classmethod
    def build_encoder(
        cls, args: TransformerConfig, src_dict: Dictionary, embed_tokens: nn.Embedding
    ) -> SpecialTokensEncoder:
        cfg = TransformerConfig.from_namespace(args)
        return SpecialTokensEncoder(cfg, src_dict, embed_tokens)

    @classmethod
    def build_decoder(
        cls, args: TransformerConfig, tgt_dict: Dictionary, embed_tokens: nn.Embedding
    ) -> SpecialTokensDecoder:
        cfg = TransformerConfig.from_namespace(args)
        return SpecialTokensDecoder(cfg, tgt_dict, embed_tokens)


@register_model_architecture(ARCHITECTURE, ARCHITECTURE)
def architecture(args: Namespace) -> None:
    """Note the format in a new model's settings, and refuse a checkpoint of a newer one."""
    args.hf_translator_format = getattr(args, "hf_translator_format", FORMAT)
    if args.hf_translator_format > FORMAT:
        raise newer_format("this checkpoint", args.hf_translator_format, FORMAT)
    base_architecture(args)
