"""Rules for choosing the next token of a text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_ext.errors import InputError
from fairseq_ext.generate.penalties import (
    DRY_BREAKERS,
    DRY_WINDOW,
    block_ngrams,
    penalize_dry,
    penalize_presence,
    penalize_repetition,
)

SEARCH_HELP = (
    "greedy, beam:N, temperature:T, top-k:N or nucleus:P, each alone or with any of +block:N, "
    "+block-own:N, +repetition_penalty:R, +presence_penalty:R and +dry:R. DRY also takes "
    "+dry_window:N, and top-k and nucleus +temperature:T"
)
_POSITIVE_INTEGER = re.compile(r"[1-9]\d*")
_POSITIVE_DECIMAL = re.compile(
    r"""
    (?=[0.]*[1-9])  # Some digit is not 0.
    \d*\.?\d+
    """,
    re.VERBOSE,
)

_FIRST_NUCLEUS_SIZE = 64  # A CPU looks among so many best tokens first,
_NUCLEUS_GROWTH = 8  # and then among so many times more.


class _Setting(NamedTuple):
    """A `name:value` part of a search's description."""

    field: str
    """The field of `GenerationConfig` that takes the value."""
    kind: type[int] | type[float]

    def accepts(self, value: str) -> bool:
        pattern = _POSITIVE_INTEGER if self.kind is int else _POSITIVE_DECIMAL
        return pattern.fullmatch(value) is not None


_METHODS = {
    "beam": _Setting("beam", int),
    "top-k": _Setting("top_k", int),
    "nucleus": _Setting("top_p", float),
    "temperature": _Setting("temperature", float),
}
_ADDITIONS = {
    "block": _Setting("block", int),
    "block-own": _Setting("block_own", int),
    "repetition_penalty": _Setting("penalty", float),
    "presence_penalty": _Setting("presence_penalty", float),
    "dry": _Setting("dry", float),
    "dry_window": _Setting("dry_window", int),
    "temperature": _Setting("temperature", float),
}


def _read_part(part: str, known: dict[str, _Setting], values: dict[str, Any]) -> None:
    """Add a `name:value` part of a search's description to `values`, under its field."""
    name, _, value = part.partition(":")
    setting = known.get(name)
    if setting is None:
        raise InputError(f"'{name}' is unknown in that place")
    if setting.field in values:
        raise InputError(f"it has {name} twice")
    if not setting.accepts(value):
        kind = "whole number" if setting.kind is int else "number"
        raise InputError(f"{name} needs a {kind} above 0")
    values[setting.field] = setting.kind(value)


def _check_combination(values: dict[str, Any], is_greedy: bool) -> None:
    if values.get("top_p", 0) > 1:
        raise InputError("a nucleus is at most 1")
    if "temperature" in values and (is_greedy or "beam" in values):
        raise InputError("only sampling has a temperature")
    if "dry_window" in values and "dry" not in values:
        raise InputError("dry_window needs dry")


class Generated(NamedTuple):
    """Tokens, and what a rule has noted at each of them. All parts have one shape."""

    tokens: Tensor
    unwanted: Tensor | None = None
    """Greedy search's choice where the rule has found it a repeat, and `NO_TOKEN` elsewhere."""
    alternatives: Tensor | None = None
    """The best token that is no repeat."""

    @classmethod
    def empty_like(cls, tokens: Tensor, rule: "Rule") -> "Generated":
        """Return unfilled parts of the tokens' shape, as many as the rule writes."""
        shape = tokens.shape
        if rule.takes_notes:
            return cls(tokens.new_empty(shape), tokens.new_empty(shape), tokens.new_empty(shape))
        return cls(tokens.new_empty(shape))

    @staticmethod
    def stack(rows: Sequence["Generated"], pad: int) -> "Generated":
        """Stack [length] texts as [rows, longest], padded on the right."""

        def stack_part(*of_each_row: Tensor) -> Tensor:
            return pad_sequence(list(of_each_row), batch_first=True, padding_value=pad)

        first, *others = rows
        return first.map(stack_part, *others)

    def parts(self) -> list[Tensor]:
        """Return the fields that are present."""
        return [part for part in self if part is not None]

    def map(self, function: Callable[..., Tensor], *others: "Generated") -> "Generated":
        """Apply `function` to each part, together with the same part of any `others`."""
        results = []
        for number, part in enumerate(self.parts()):
            other_parts = [other[number] for other in others]
            results.append(function(part, *other_parts))
        return Generated(*results)

    def at(self, *index: int | slice | Tensor) -> "Generated":
        """Index every part alike."""
        return self.map(lambda part: part[index])

    def extend(self, chosen: "Generated", parents: Tensor | None) -> "Generated":
        """Append a step's [rows] choices to the [rows, time] texts, or to their `parents`."""

        def extend_part(part: Tensor, new: Tensor) -> Tensor:
            if parents is not None:
                part = part.index_select(0, parents)
            return torch.cat([part, new[:, None]], dim=1)

        return self.map(extend_part, chosen)


class Progress(NamedTuple):
    """What a rule knows of the texts so far."""

    text: Tensor
    """[rows, time] up to the latest token, with the prompt. It may be padded on the left."""
    continuation: Tensor
    """The same without the prompt."""
    uniforms: Tensor
    """[rows] this step's draws in [0, 1), if the rule samples."""
    totals: Tensor
    """[batch, hypotheses so far] summed log-probabilities, under beam search."""


class Choice(NamedTuple):
    """What a rule has decided in one step."""

    chosen: Generated
    """[rows], each row's next token."""
    totals: Tensor
    """[batch, hypotheses], as in `Progress`, after that token."""
    parents: Tensor | None = None
    """[rows] the row that each one continues, under beam search."""


class Rule(Protocol):
    """A way to choose the next token.

    It is hashable and has no state. On a GPU it reads nothing back, so that a graph can hold it.
    """

    def __hash__(self) -> int: ...

    @property
    def beam(self) -> int:
        """The number of hypotheses for each prompt."""

    @property
    def takes_notes(self) -> bool:
        """Whether its choices have all the parts of `Generated`."""

    @property
    def samples(self) -> bool:
        """Whether it needs uniform draws."""

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        """Choose each row's next token from [rows, vocabulary] logits, which it may overwrite."""


@dataclass(frozen=True)
class GenerationConfig:
    """A `Rule`: greedy search, a beam or sampling."""

    beam: int = 1
    top_k: int = 0
    top_p: float = 0.0
    block: int = 0
    """No n-gram of this length may come twice in prefix and continuation. 0 allows all."""
    block_own: int = 0
    """The same for the continuation alone, which may then quote its prefix."""
    penalty: float = 1.0
    """The `repetition_penalty` of `transformers`, on each token of prefix and continuation."""
    presence_penalty: float = 0.0
    """That of vLLM, which each token of the continuation loses."""
    dry: float = 0.0
    """The multiplier of llama.cpp's DRY sampler. 0 stands for none."""
    dry_window: int = DRY_WINDOW
    """DRY looks for repeats in so many last tokens of prefix and continuation."""
    dry_breakers: tuple[int, ...] = ()
    """The tokens at which DRY's repeats stop. `for_vocabulary` finds them."""
    temperature: float = 0.0
    """It divides the logits before a draw. 0 stands for none."""

    takes_notes = False

    @classmethod
    def parse(cls, text: str) -> "GenerationConfig":
        """Read a description such as `nucleus:0.9+block:4`. `SEARCH_HELP` has the forms."""
        method, *additions = text.split("+")
        values: dict[str, Any] = {}
        try:
            if method != "greedy":
                _read_part(method, _METHODS, values)
            for addition in additions:
                _read_part(addition, _ADDITIONS, values)
            _check_combination(values, is_greedy=method == "greedy")
        except InputError as cause:
            message = f"'{text}' is not a search, since {cause}; give {SEARCH_HELP}"
            raise InputError(message) from None
        return cls(**values)

    def for_vocabulary(self, size: int, text_of: Callable[[list[int]], str]) -> "GenerationConfig":
        """Fit the search to a model, whose tokens `text_of` writes as text."""
        if not self.dry:
            return self
        breakers = []
        for token in range(size):
            text = text_of([token])
            if any(sign in text for sign in DRY_BREAKERS):
                breakers.append(token)
        return replace(self, dry_breakers=tuple(breakers))

    @property
    def samples(self) -> bool:
        return bool(self.top_k or self.top_p or self.temperature)

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        if self.beam > 1:
            scores = scores.log_softmax(dim=1)
        scores[:, padding_idx].fill_(-torch.inf)
        if self.penalty != 1:
            penalize_repetition(scores, progress.text, self.penalty)
        if self.presence_penalty:
            penalize_presence(scores, progress.continuation, self.presence_penalty)
        if self.dry:
            recent = progress.text[:, -self.dry_window :]
            penalize_dry(scores, recent, self.dry, self.dry_breakers, padding_idx)
        block_ngrams(scores, progress.text, self.block, padding_idx)
        block_ngrams(scores, progress.continuation, self.block_own, padding_idx)

        if self.beam > 1:
            return _extend_beam(scores, progress.totals, self.beam)
        if self.samples:
            tokens = sample_tokens(scores, self, progress.uniforms)
        else:
            tokens = scores.argmax(dim=1)
        return Choice(Generated(tokens), progress.totals)


GREEDY = GenerationConfig()


def _extend_beam(log_probs: Tensor, totals: Tensor, beam: int) -> Choice:
    """Keep the best extensions of [batch, hypotheses] totals by [rows, vocabulary] scores."""
    batch, hypotheses = totals.shape
    words = log_probs.size(1)
    extended = (totals.view(-1, 1) + log_probs).view(batch, -1)  # [batch, hypotheses * words]
    possible = hypotheses * (words - 1)  # Padding is no choice.
    best_totals, places = extended.topk(min(beam, possible))
    first_rows = hypotheses * torch.arange(batch, device=log_probs.device)[:, None]
    tokens = (places % words).flatten()
    parents = (first_rows + places // words).flatten()
    return Choice(Generated(tokens), best_totals, parents)


def sample_tokens(scores: Tensor, search: GenerationConfig, uniforms: Tensor) -> Tensor:
    """Draw a token for each row: [batch, vocabulary] and [batch] in [0, 1) -> [batch]."""
    if search.temperature:
        scores = (scores - scores.amax(dim=1, keepdim=True)) / search.temperature
    probabilities = scores.softmax(dim=1)
    if not (search.top_k or search.top_p):
        # These are unsorted, so a draw of 0 could land on a token that is ruled out.
        return _invert_distribution(probabilities, 1 - uniforms)[:, 0]
    kept, tokens = _truncate(probabilities, search)
    return tokens.gather(1, _invert_distribution(kept, uniforms))[:, 0]


def _truncate(probabilities: Tensor, search: GenerationConfig) -> tuple[Tensor, Tensor]:
    """Return the highest probabilities, best first and 0 outside the nucleus, and their tokens."""
    vocabulary = probabilities.size(1)
    if search.top_k:
        size = search.top_k
    elif probabilities.is_cpu:
        size = _FIRST_NUCLEUS_SIZE
    else:
        size = vocabulary  # A GPU would have to wait, to see whether fewer are enough.
    best, tokens = probabilities.topk(min(size, vocabulary))
    if not search.top_p:
        return best, tokens
    while size < vocabulary and best.sum(dim=1).min() < search.top_p:  # Cheaper than a sort.
        size *= _NUCLEUS_GROWTH
        best, tokens = probabilities.topk(min(size, vocabulary))
    mass_before = best.cumsum(dim=1) - best
    return best.masked_fill(mass_before >= search.top_p, 0), tokens


def _invert_distribution(weights: Tensor, shares: Tensor) -> Tensor:
    """Return the [batch, 1] columns at which [batch, any] weights reach [batch] shares of all."""
    cumulative = weights.cumsum(dim=1)
    return torch.searchsorted(cumulative, shares[:, None] * cumulative[:, -1:])
