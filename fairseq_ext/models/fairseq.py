"""fairseq's own language models and translators, as `Autoregressive` models."""

from functools import partial

import torch
from fairseq.models import BaseFairseqModel
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import AdaptiveSoftmax
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.models.protocol import StepFactory, first_weight
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.transformer.attention import KVCache
from fairseq_ext.transformer.direct import DirectDecoder, DirectEncoder, Memory
from fairseq_ext.transformer.kernels import Kernels, frozen_kernels
from fairseq_ext.transformer.special_tokens import add_special_tokens

_NO_LIMIT = 2**31


class FairseqModel:
    """Any fairseq model that has a decoder, run through its own `forward`.

    A stock Transformer's decoder can stop short of its output layer. Of any other, the features are
    whatever it returns.
    """

    takes_left_padding = False

    def __init__(self, model: BaseFairseqModel) -> None:
        self.module = model
        self.decoder = model.decoder
        self.encoder = getattr(model, "encoder", None)
        self.pad: int = self.decoder.dictionary.pad()
        self.vocabulary_size = len(self.decoder.dictionary)
        self.is_stock = type(self.decoder).forward is TransformerDecoderBase.forward

    @property
    def max_length(self) -> int:
        """The most tokens of a text, with its prompt.

        A language model with sinusoidal positions can go past the length that it trained on.
        """
        if self.encoder is not None or not self.is_stock:
            return self.decoder.max_positions() + 1
        positions = self.decoder.embed_positions
        return _NO_LIMIT if positions is None else positions.max_positions + 1

    def encode(self, sources: Tensor | None) -> Memory | None:
        return None if sources is None else self.encode_sources(sources)

    def encode_sources(self, sources: Tensor) -> Memory:
        """Run a translator's encoder on [batch, source] tokens."""
        if not isinstance(self.encoder, TransformerEncoderBase):
            raise InputError("to decode its own translations, a model must be a Transformer")
        states = self.encoder(sources)["encoder_out"][0].transpose(0, 1)
        return Memory(states, self.source_mask(sources))

    def source_mask(self, sources: Tensor) -> Tensor:
        """Return the `real` field of the `Memory` of [batch, source] tokens: false at padding."""
        assert self.encoder is not None
        return add_special_tokens(self.encoder, sources) != self.encoder.padding_idx

    def features(self, tokens: Tensor, memory: Memory | None = None) -> Tensor:
        options: dict[str, object] = {}
        if self.is_stock:
            options["features_only"] = True
        if memory is not None:
            states = memory.states.transpose(0, 1)
            padding = ~memory.real
            options["encoder_out"] = {"encoder_out": [states], "encoder_padding_mask": [padding]}
        return self.decoder(tokens, **options)[0]

    def logits(self, features: Tensor) -> Tensor:
        adaptive = getattr(self.decoder, "adaptive_softmax", None)
        if adaptive is not None:
            return _adaptive_log_probs(adaptive, features)
        if self.is_stock:
            return self.decoder.output_layer(features)
        return features

    def plain_weight(self) -> Tensor | None:
        if not self.is_stock or self.decoder.adaptive_softmax is not None:
            return None
        layer = self.decoder.output_projection
        is_overridden = type(self.decoder).output_layer is not TransformerDecoderBase.output_layer
        if is_overridden or type(layer) is not nn.Linear or layer.bias is not None:
            return None
        return layer.weight

    def cached_steps(self) -> StepFactory:
        kernels = frozen_kernels(first_weight(self))
        return partial(_CachedStep, self.module, kernels)


def _adaptive_log_probs(adaptive: AdaptiveSoftmax, features: Tensor) -> Tensor:
    """Return an adaptive softmax's [..., vocabulary] log-probabilities of all words.

    fairseq's own `get_log_prob` scores only the target's cluster, or else cannot be differentiated.
    """
    features = adaptive.dropout_module(features)
    head = adaptive.head(features).log_softmax(-1, dtype=torch.float32)
    head_words = adaptive.cutoff[0]  # After them, the head has a column for each cluster.
    tails = []
    for cluster, tail in enumerate(adaptive.tail):
        within_cluster = tail(features).log_softmax(-1, dtype=torch.float32)
        tails.append(within_cluster + head[..., head_words + cluster, None])
    return torch.cat([head[..., :head_words], *tails], dim=-1)


class DirectModel(FairseqModel):
    """A plain Transformer's own layers on `kernels`, for rows of up to so many `positions`."""

    def __init__(self, model: BaseFairseqModel, kernels: Kernels, positions: int) -> None:
        super().__init__(model)
        self.layers = DirectDecoder(self.decoder, kernels, positions)
        # The layers have a module of their own, so this object keeps no model from being freed.
        self.module = self.layers.module
        self.decoder = self.layers.module
        self._encoder: DirectEncoder | None = None
        if self.encoder is not None and DirectEncoder.suits(self.encoder):
            self._encoder = DirectEncoder(self.encoder, kernels)

    def encode_sources(self, sources: Tensor) -> Memory:
        if self._encoder is None:
            return self.layers.project_memory(super().encode_sources(sources))
        return self.layers.project_memory(self._encoder(sources))

    def features(
        self, tokens: Tensor, memory: Memory | None = None, cache: KVCache | None = None
    ) -> Tensor:
        """Return the input of `logits`. With a cache, `tokens` are only those at its places."""
        if cache is None:
            places = torch.arange(tokens.size(1), device=tokens.device)
            cache = KVCache(places[None])
        return self.layers(tokens, memory, cache)

    def new_cache(self, rows: int, capacity: int) -> Tensor:
        """Return an unfilled [parts, rows, capacity, width] tensor, for a `KVCache`'s `past`."""
        weight = first_weight(self)
        shape = (self.layers.cache_parts, rows, capacity, self.layers.width)
        return weight.new_empty(shape, dtype=working_dtype(weight))


class _CachedStep:
    """A `Step` on a KV cache with room for `capacity` positions."""

    def __init__(
        self, model: BaseFairseqModel, kernels: Kernels, capacity: int, sources: Tensor | None
    ) -> None:
        self._model = DirectModel(model, kernels, capacity)
        self._capacity = capacity
        self._used = 0
        self._memory = self._model.encode(sources)

    def __call__(self, tokens: Tensor) -> Tensor:
        start = self._used
        self._used = tokens.size(1)
        if start == 0:
            self._past = self._model.new_cache(len(tokens), self._capacity)
        places = torch.arange(start, self._used, device=tokens.device)[None]
        cache = KVCache(places, self._past[:, :, : self._used].unbind(), in_place=True)
        features = self._model.features(tokens[:, start:], self._memory, cache)
        return self._model.logits(features[:, -1]).float()

    def select(self, rows: Tensor) -> None:
        kept = self._past[:, rows, : self._used]
        if len(rows) != self._past.size(1):
            self._past = self._model.new_cache(len(rows), self._capacity)
        self._past[:, :, : self._used] = kept
        if self._memory is not None:
            self._memory = self._memory.select(rows)
