"""What generating, scoring and teaching need of an autoregressive model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from fairseq_ext.transformer.direct import Memory


class Prompt(NamedTuple):
    """What a model is given before it writes."""

    tokens: list[int]
    """What the decoder starts from: a prefix, a chat's prompt, or a translation's start token."""
    source: list[int] | None = None
    """What a translator's encoder reads."""

    @property
    def source_length(self) -> int:
        return 0 if self.source is None else len(self.source)


class Step(Protocol):
    """Decoding one batch, usually on a KV cache."""

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the next token's logits in single precision: [rows, time] -> [rows, vocabulary].

        The first call brings the prompts, and each later one the same rows, a token longer.
        """

    def select(self, rows: Tensor) -> None:
        """Go on with these rows."""


StepFactory = Callable[[int, Tensor | None], Step]
"""Makes a batch's `Step`, from the most positions of a row and any [batch, source] tokens."""


class Autoregressive(Protocol):
    """A language model or a translator. The caller decides on gradients and dropout."""

    pad: int
    """A token that is never written, or `NO_TOKEN` if the model has none."""
    takes_left_padding: bool
    """Whether a batch's prompts may differ in length."""

    @property
    def module(self) -> nn.Module:
        """The module that holds the weights."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def max_length(self) -> int:
        """The most tokens of a text, with its prompt."""

    def encode(self, sources: Tensor | None) -> Memory | None:
        """Read a translator's [batch, source] tokens. A language model takes None and gives it."""

    def features(self, tokens: Tensor, memory: Memory | None = None) -> Tensor:
        """Return the [batch, time, any] input of `logits`, for tokens padded on the right."""

    def logits(self, features: Tensor) -> Tensor:
        """Apply the output layer: [..., any] -> [..., vocabulary]."""

    def plain_weight(self) -> Tensor | None:
        """Return the [vocabulary, width] matrix, if the output layer is just a product with it."""

    def cached_steps(self) -> StepFactory:
        """Return a factory of steps on a KV cache, which holds while the weights do not change.

        If the model has no cache, this method or the steps may raise.
        """


def first_weight(model: Autoregressive) -> Tensor:
    """Return one of the model's weights, which shows its device and its precision."""
    return next(model.module.parameters())
