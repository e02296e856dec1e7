"""The one-pass decoder."""

from typing import Any, Literal

import torch
from fairseq.data import Dictionary
from fairseq.models import FairseqDecoder
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import FairseqDropout, LayerNorm, SinusoidalPositionalEmbedding
from torch import Tensor, nn

from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.nat.student.kernels import PLAIN, Kernels
from fairseq_ext.nat.student.layer import DecoderLayer, LayerContext
from fairseq_ext.nat.student.rich_inputs import RichInputs
from fairseq_ext.nat.student.shortlist import Shortlist
from fairseq_ext.nat.student.variant import Variant
from fairseq_ext.ops.argmax import blocked_argmax
from fairseq_ext.ops.fertility import copy_positions, uniform_fertilities
from fairseq_ext.ops.spare import adjacent_repeats, spare_copies

Also = Literal["scores", "logits"] | None


class FertilityDecoder(FairseqDecoder):
    """Reads copies of the source embeddings, and writes every output position at once."""

    blank_penalty: Tensor | None
    """A scalar that decoding takes from the blank's logit. Training sets it; see `nat.length`."""

    def __init__(
        self,
        cfg: TransformerConfig,
        dictionary: Dictionary,
        embed_tokens: nn.Embedding,
        variant: Variant,
    ) -> None:
        super().__init__(dictionary)
        width, source_width = cfg.decoder.embed_dim, cfg.encoder.embed_dim
        self.max_target_positions = cfg.max_target_positions
        self.project_in_dim = (
            None if source_width == width else nn.Linear(source_width, width, bias=False)
        )
        self.dropout_module = FairseqDropout(cfg.dropout)
        self.variant = variant
        self.embed_scale = 1.0 if cfg.no_scale_embedding else width**0.5
        self.rich_inputs = RichInputs(source_width, width) if variant.rich_inputs else None
        self.layers = nn.ModuleList(DecoderLayer(cfg, variant) for _ in range(cfg.decoder.layers))
        self.layer_norm = LayerNorm(width) if cfg.decoder.normalize_before else nn.Identity()
        # Only glancing reads target tokens, so the target embeddings are just the output layer.
        self.output_projection = nn.Linear(width, len(dictionary), bias=False)
        self.output_projection.weight = embed_tokens.weight
        positions = SinusoidalPositionalEmbedding.get_embedding(self.max_target_positions, width)
        self.register_buffer("positions", positions, persistent=False)
        self.shortlist = Shortlist(dictionary) if variant.shortlist else None
        # Beginning-of-sentence has no other use, so it serves as the blank.
        self.register_buffer("blank_penalty", torch.zeros(()) if variant.blank else None)
        symbols = torch.arange(len(dictionary))
        self.register_buffer("is_blank", symbols == dictionary.bos(), persistent=False)
        self.register_buffer("is_unknown", symbols == dictionary.unk(), persistent=False)
        bans = torch.zeros(len(dictionary))
        bans[[dictionary.bos(), dictionary.pad(), dictionary.eos()]] = -torch.inf
        self.register_buffer("bans", bans, persistent=False)

    def forward(
        self,
        encoded: Encoded,
        copies: Tensor,
        width: int,
        rows: Tensor | None = None,
        revealed: Tensor | None = None,
        kernels: Kernels = PLAIN,
    ) -> tuple[Tensor, Tensor]:
        """
        Args:
            copies: [batch, source], from the method of that name; 0 at padding.
            width: the output positions to compute; no row of `copies` may sum to more.
            rows: [batch] each row's sentence in `encoded`, if they do not simply correspond.
            revealed: [batch, width] tokens to read in place of the copies, negative where none.

        Returns:
            Features [batch, width, model width], and [batch, width] booleans, false at the padding
            on their right.
        """
        sentences = torch.arange(copies.size(0), device=copies.device) if rows is None else rows
        copied, real = copy_positions(copies, width)
        places = sentences[:, None] * copies.size(1) + copied  # Among all source tokens.

        def copy(values: Tensor) -> Tensor:
            return nn.functional.embedding(places, values.flatten(0, 1))

        x = copy(encoded.embeddings)
        if self.project_in_dim is not None:
            x = kernels.linear(x, self.project_in_dim)
        if revealed is not None:
            shown = self.embed_scale * nn.functional.embedding(
                revealed.clamp(min=0), self.output_projection.weight
            )
            x = torch.where(revealed[..., None] >= 0, shown, x)
        if self.rich_inputs is not None:
            added = self.rich_inputs(copy(encoded.states), copies, copied, kernels)
            x = x + added + self.positions[:width]
        x = self.dropout_module(x)

        time = torch.arange(width, device=x.device)
        visible = real | (time == 0)  # Even a row of no copies needs one key.
        self_mask = output_mask = visible[:, None, None]
        if not self.variant.no_self_mask:
            # A position is hidden from itself, unless that would leave it nothing to attend to.
            alone = copies.sum(dim=1) <= 1
            self_mask = output_mask & ((time[:, None] != time) | alone[:, None, None, None])
        memory_mask = encoded.real.index_select(0, sentences)[:, None, None]
        masks = (kernels.mask(mask, real) for mask in (self_mask, output_mask, memory_mask))
        times = time + torch.zeros_like(copied)
        context = LayerContext(self.positions, times, encoded.states, rows, *masks)
        for layer in self.layers:
            x = layer(x, context, kernels)
        return self.layer_norm(x), real

    def copies(
        self, fertilities: Tensor, sources: Tensor, limit: int, spare: float | None = None
    ) -> Tensor:
        """How often each token is really copied, for at most `limit` outputs: all [..., source].

        Each word gets `spare` more copies than its fertility, by default as many as in training.
        With a blank, no word goes without a copy, and one that repeats the word before has room for
        a blank too. Aligners link digits poorly, and a number must lose none.
        """
        real = sources != self.dictionary.pad()
        if spare is not None or self.variant.spare_copies:
            spare = self.variant.spare_copies if spare is None else spare
            least = 1 + adjacent_repeats(sources).long() if self.variant.blank else None
            fertilities = spare_copies(fertilities, real, spare, limit, least)
        return uniform_fertilities(fertilities, real) if self.variant.uniform_copy else fertilities

    @torch.no_grad()
    def best_tokens(
        self,
        features: Tensor,
        real: Tensor,
        unkpen: float = 0.0,
        kernels: Kernels = PLAIN,
        also: Also = None,
    ) -> list[Tensor]:
        """The output for the result of `forward`, and `also` its log-probabilities or the `logits`.

        The first two are [batch, width]. End-of-sentence comes last and only there. Padding never
        does, except that logits which have overflowed give it. Beginning-of-sentence is the blank.
        """
        symbols, logits = self.dictionary, self.logits(features, kernels)
        # fairseq-generate adds words to the dictionary as it goes.
        size = self.shortlist.size if self.shortlist else self.output_projection.out_features
        bias = self.bans.float().masked_fill(self.is_unknown, -unkpen)
        if self.blank_penalty is not None:
            bias = torch.where(self.is_blank, -self.blank_penalty.float(), bias)
        best = blocked_argmax(logits.flatten(0, 1), size, bias[:size], symbols.nspecial)
        is_last = real.long().cumsum(dim=1) == real.sum(dim=1, keepdim=True)
        tokens = best.view_as(real).masked_fill(is_last, symbols.eos())
        tokens = tokens.masked_fill(~real | (tokens < 0), symbols.pad())
        if self.shortlist:
            tokens = self.shortlist.tokens[tokens]
        if also == "scores":
            return [tokens, self.log_probs(logits, tokens, real, unkpen)]
        return [tokens, logits] if also else [tokens]

    def logits(self, features: Tensor, kernels: Kernels = PLAIN) -> Tensor:
        """[..., model width] -> [..., vocabulary or shortlist], in single precision."""
        if self.shortlist:
            logits = kernels.chosen(features, self.output_projection, self.shortlist.tokens)
        else:
            logits = kernels.linear(features, self.output_projection)
        # A traced cast would copy a graph's largest output.
        return logits if logits.dtype == torch.float32 else logits.float()

    def log_probs(self, logits: Tensor, tokens: Tensor, real: Tensor, unkpen: float) -> Tensor:
        """Of [batch, width] tokens under the result of `logits`, less penalties; 0 at padding."""
        columns = self.shortlist.columns[tokens] if self.shortlist else tokens
        scores = logits.log_softmax(dim=2).gather(2, columns[..., None])[..., 0]
        scores = torch.where(tokens == self.dictionary.unk(), scores - unkpen, scores)
        if self.blank_penalty is not None:
            scores = scores - self.blank_penalty * (tokens == self.dictionary.bos())
        return scores.masked_fill(~real, 0)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Training may go on with a blank or a shortlist from a student that has none."""
        for name, value in self.named_buffers():
            if name in ("blank_penalty", "shortlist.taught"):
                state.setdefault(prefix + name, torch.zeros_like(value))
        super()._load_from_state_dict(state, prefix, *rest)

    def output_layer(self, features: Tensor) -> Tensor:
        return self.output_projection(features)

    def max_positions(self) -> int:
        return self.max_target_positions
