"""The one-pass decoder."""

from typing import Any, NamedTuple

import torch
from fairseq.data import Dictionary
from fairseq.models import FairseqDecoder
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import FairseqDropout, LayerNorm, SinusoidalPositionalEmbedding
from torch import Tensor, nn

from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.nat.student.layer import DecoderLayer, LayerContext
from fairseq_ext.nat.student.ngrams import NgramCounts
from fairseq_ext.nat.student.rich_inputs import RichInputs
from fairseq_ext.nat.student.shortlist import Shortlist
from fairseq_ext.nat.student.variant import Variant
from fairseq_ext.ops.fertility import copy_positions, uniform_fertilities
from fairseq_ext.ops.spare import adjacent_repeats, spare_copies
from fairseq_ext.ops.topk import blocked_top, top
from fairseq_ext.runtime.search.guidance import CANDIDATES
from fairseq_ext.tokenization.special_ids import BOS, EOS, PAD, UNK
from fairseq_ext.transformer.kernels import PLAIN, Kernels

_UNLISTED = -1e30


class Choices(NamedTuple):
    """What the decoder finds for each position. The padding on a row's right gets padding."""

    outputs: Tensor
    """[batch, width], the best tokens. End-of-sentence comes last and only there, and
    beginning-of-sentence is the blank. Logits that have overflowed give padding."""
    logits: Tensor
    """[batch, width, columns], in single precision"""
    columns: Tensor
    """[batch or 1, columns], the token of each logit. The special symbols keep their places."""
    candidates: Tensor
    """[batch, width, candidates], the best first. Only a student with n-grams has several."""
    scores: Tensor
    """[batch, width, candidates], their logits less penalties; -inf where there is no choice."""

    def normalized(self) -> "Choices":
        """With log-probabilities for scores, and 0 at padding."""
        scores = self.scores - self.logits.logsumexp(dim=2, keepdim=True)
        return self._replace(scores=self.scores.where(self.outputs[..., None] == PAD, scores))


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
        width = cfg.decoder.embed_dim
        source_width = cfg.encoder.embed_dim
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
        # Beginning-of-sentence has no other use, so it serves as the blank.
        self.register_buffer("blank_penalty", torch.zeros(()) if variant.blank else None)
        self.register_buffer("symbols", torch.arange(len(dictionary)), persistent=False)
        bans = torch.zeros(len(dictionary))
        bans[[dictionary.bos(), dictionary.pad(), dictionary.eos()]] = -torch.inf
        self.register_buffer("bans", bans, persistent=False)

    def prepare_counts(self, source: Dictionary) -> None:
        """The rest of `__init__`. fairseq builds a decoder without the source's dictionary."""
        self.shortlist = Shortlist(source, self.dictionary) if self.variant.shortlist else None
        self.ngrams = NgramCounts(source, self.dictionary) if self.variant.blank else None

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

    @property
    def is_guided(self) -> bool:
        return self.ngrams is not None and len(self.ngrams.keys) > 0

    @torch.no_grad()
    def choose(
        self,
        features: Tensor,
        real: Tensor,
        sources: Tensor,
        unkpen: float = 0.0,
        kernels: Kernels = PLAIN,
    ) -> Choices:
        """From the result of `forward`, and each row's [batch, source] tokens."""
        logits, columns = self.logits(features, sources, kernels)
        # fairseq-generate adds words to the dictionary as it goes.
        size = self.shortlist.size if self.shortlist else self.output_projection.out_features
        symbols = self.symbols[:size]
        count = CANDIDATES if self.is_guided else 1
        bias = self.bans[:size].float().masked_fill(symbols == UNK, -unkpen)
        if self.blank_penalty is not None:
            bias = torch.where(symbols == BOS, -self.blank_penalty.float(), bias)
        if self.shortlist and self.shortlist.linked is not None:
            bias = torch.cat([bias, torch.zeros_like(columns[0, size:], dtype=torch.float32)])
            scores, best = top((logits + bias).flatten(0, 1), count)
            best = columns.gather(1, best.view(real.size(0), -1))
        else:
            scores, best = blocked_top(logits.flatten(0, 1), count, size, bias, UNK + 1)
            best = self.shortlist.tokens[best] if self.shortlist else best
        scores, best = (x.view(real.size(0), real.size(1), count) for x in (scores, best))

        is_last = real.long().cumsum(dim=1) == real.sum(dim=1, keepdim=True)  # Or beyond it.
        is_last = is_last[..., None]
        real = real[..., None]
        is_sound = scores[..., :1].abs() < torch.inf
        best = best.masked_fill(~is_sound, PAD).where(~is_last, torch.where(real, EOS, PAD))
        only = torch.where(symbols[:count] == 0, 0.0, -torch.inf)
        scores = scores.where(is_sound & ~is_last, only + logits[..., EOS, None].where(real, 0))
        return Choices(best[..., 0], logits, columns, best, scores)

    def logits(
        self, features: Tensor, sources: Tensor, kernels: Kernels = PLAIN
    ) -> tuple[Tensor, Tensor]:
        """The `logits` and `columns` of `Choices`, from [batch, width, model width] features."""
        layer = self.output_projection
        shortlist = self.shortlist
        if not shortlist:
            return _single(kernels.linear(features, layer)), self.symbols[None]
        logits = _single(kernels.chosen(features, layer, shortlist.tokens))
        if shortlist.linked is None:
            return logits, shortlist.tokens[None]
        own = shortlist.own(sources)
        more = _single(features @ nn.functional.embedding(own, layer.weight).transpose(1, 2))
        more = more + torch.where(own == PAD, _UNLISTED, 0.0)[:, None]
        columns = torch.cat([shortlist.tokens + torch.zeros_like(own[:, :1]), own], dim=1)
        return torch.cat([logits, more], dim=2), columns

    def log_probs(self, found: Choices, tokens: Tensor, unkpen: float) -> Tensor:
        """Of any [batch, width] tokens that are listed, less penalties."""
        columns = (found.columns[:, None] == tokens[..., None]).byte().argmax(dim=2, keepdim=True)
        scores = found.logits.log_softmax(dim=2).gather(2, columns)[..., 0]
        scores = torch.where(tokens == UNK, scores - unkpen, scores)
        return (
            scores if self.blank_penalty is None else scores - self.blank_penalty * (tokens == BOS)
        )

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


def _single(logits: Tensor) -> Tensor:
    """A traced cast would copy a graph's largest output."""
    return logits if logits.dtype == torch.float32 else logits.float()
