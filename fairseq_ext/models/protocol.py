"""What generating, scoring and teaching need of an autoregressive model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from fairseq_ext.transformer.direct import Memory


class Prompt(NamedTuple):
    tokens: list[int]
    """What the decoder starts from: a prefix, a chat's prompt, or a translation's start token."""
    source: list[int] | None = None
    """What a translator's encoder reads."""


class Step(Protocol):
    """Decoding one batch, usually on a KV cache."""

    def __call__(self, tokens: Tensor) -> Tensor:
        """The next token's logits, in single precision: [rows, time] -> [rows, vocabulary].

        The first call brings the prompts, and each later one the same rows, a token longer.
        """

    def select(self, rows: Tensor) -> None:
        """Go on with these rows."""


Steps = Callable[[int, Tensor | None], Step]
"""From the most positions of a row, and any [batch, source] tokens, to a batch's `Step`."""


class Autoregressive(Protocol):
    """A language model or a translator. The caller decides on gradients and dropout."""

    pad: int
    """A token that is never written, or `NO_TOKEN` if the model has none."""
    takes_left_padding: bool
    """Whether a batch's prompts may differ in length."""

    @property
    def module(self) -> nn.Module:
        """It holds the weights."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def max_length(self) -> int:
        """The most tokens of a text, with its prompt."""

    def encode(self, sources: Tensor | None) -> Memory | None:
        """Read a translator's [batch, source] tokens. A language model takes None and gives it."""

    def features(self, tokens: Tensor, memory: Memory | None = None) -> Tensor:
        """[batch, time] tokens, padded on the right -> [batch, time, any], for `logits`."""

    def logits(self, features: Tensor) -> Tensor:
        """[..., any] -> [..., vocabulary]"""

    def plain_weight(self) -> Tensor | None:
        """The [vocabulary, width] matrix, if logits are just the features times its transpose."""

    def cached_steps(self) -> Steps:
        """They hold while the weights stay as they are. Without a cache, this or they may raise."""
