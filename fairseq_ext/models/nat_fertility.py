"""The non-autoregressive Transformer of Gu et al. (2018)."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from fairseq.data import Dictionary
from fairseq.models import register_model
from fairseq.models.transformer import TransformerConfig, TransformerModel
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.models.decoder import Encoded, FertilityDecoder
from fairseq_ext.models.variant import Variant
from fairseq_ext.ops.fertility import MAX_FERTILITY

FORMAT = 1

# Stock Transformer flags that this decoder has no use for.
_UNSUPPORTED = (
    "adaptive_softmax_cutoff",
    "cross_self_attention",
    "no_cross_attention",
    "decoder_layerdrop",
    "decoder_learned_pos",
)


@register_model("nat_fertility")
class FertilityTransformer(TransformerModel):
    """The stock encoder, a fertility predictor, and a decoder that runs once."""

    def __init__(self, args: Any, encoder: nn.Module, decoder: FertilityDecoder) -> None:
        super().__init__(args, encoder, decoder)
        self.fertility_predictor = nn.Linear(self.cfg.encoder.embed_dim, MAX_FERTILITY + 1)

    @classmethod
    def hub_models(cls) -> dict[str, str]:
        return {}

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        Variant.add_flags(parser)

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "FertilityTransformer":
        if not getattr(task, "supports_fertilities", False):
            raise InputError("a nat_fertility model needs --task translation_distill")
        # The arguments are saved with the checkpoint, and so is this version.
        args.nat_format = getattr(args, "nat_format", FORMAT)
        if args.nat_format > FORMAT:
            raise InputError(
                f"this checkpoint has format {args.nat_format}, but this fairseq-ext reads format "
                f"{FORMAT}; upgrade it"
            )
        for name in _UNSUPPORTED:
            if getattr(args, name, None):
                raise InputError(f"nat_fertility does not support --{name.replace('_', '-')}")
        return super().build_model(args, task)

    @classmethod
    def build_decoder(
        cls, args: Any, tgt_dict: Dictionary, embed_tokens: nn.Embedding
    ) -> FertilityDecoder:
        return FertilityDecoder(
            TransformerConfig.from_namespace(args), tgt_dict, embed_tokens, Variant.read(args)
        )

    def encode(self, src_tokens: Tensor) -> tuple[Encoded, Tensor]:
        """Encode [batch, source] tokens, and give fertility logits [batch, source, classes]."""
        output = self.encoder(src_tokens)
        encoded = Encoded(
            states=output["encoder_out"][0].transpose(0, 1).contiguous(),
            embeddings=output["encoder_embedding"][0],
            real=~output["encoder_padding_mask"][0],
        )
        return encoded, self.fertility_predictor(encoded.states)

    def forward(
        self, src_tokens: Tensor, loss: Callable[[Encoded, Tensor], Any] | None = None, **_: Any
    ) -> Any:
        """Return `loss(*self.encode(src_tokens))`.

        A criterion runs the decoder within `loss`, and so within this call: distributed wrappers
        account only for the parameters that are used here.
        """
        if loss is None:
            raise InputError("a nat_fertility model trains with --criterion nat_fertility_loss")
        return loss(*self.encode(src_tokens))
