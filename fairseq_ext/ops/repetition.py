"""Repeated n-grams: marking them in a batch of tokens, and measuring how many a text has."""

from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from fairseq_ext.ops.padding import NO_TOKEN

ORDERS = (1, 2, 3, 4)
"""The n of the seq-rep-n figures that are reported."""

Text = Iterable[Hashable]
"""Words or token ids, in a list, an array or a tensor."""

_NGRAMS_AT_ONCE = 256  # So many n-grams of a row are compared with the others at a time.


def repeat_mask(
    tokens: Tensor, n: int = 4, *, prefix: Tensor | None = None, onsets_only: bool = False
) -> Tensor:
    """Mark every token of each n-gram that has occurred earlier in its row.

    Args:
        tokens: [batch, time]. An n-gram that holds `NO_TOKEN` is never a repeat.
        prefix: [batch, prefix time] text before `tokens`, whose n-grams count as seen.
        onsets_only: keep just the first token of each marked stretch.

    Returns:
        [batch, time] booleans.
    """
    text = tokens if prefix is None else torch.cat([prefix, tokens], dim=1)
    prefix_length = text.size(1) - tokens.size(1)
    marked = ngram_tokens(repeated_ngrams(text, n), n, text.size(1))
    marked = marked[:, prefix_length:]
    return onsets(marked) if onsets_only else marked


def without_starts(mask: Tensor, count: int) -> Tensor:
    """Unmark the first `count` tokens of each marked stretch of a [batch, time] mask."""
    for _ in range(count):
        mask = mask & ~onsets(mask)
    return mask


def onsets(marked: Tensor) -> Tensor:
    """Keep the first mark of each unbroken stretch in [batch, time] booleans."""
    first = marked.clone()
    first[:, 1:] &= ~marked[:, :-1]
    return first


def ends_repeat(tokens: Tensor, n: int) -> Tensor:
    """Mark each of [batch, time] tokens that ends an n-gram which occurs earlier in its row."""
    marked = torch.zeros_like(tokens, dtype=torch.bool)
    marked[:, n - 1 :] = repeated_ngrams(tokens, n)
    return marked


def repeated_ngrams(tokens: Tensor, n: int) -> Tensor:
    """Mark the n-grams that occur earlier in their row: [batch, time] -> [batch, time - n + 1]."""
    return count_ngrams(tokens, n) > 0


def ngram_tokens(starts: Tensor, n: int, time: int) -> Tensor:
    """Mark all tokens of the marked n-grams: [batch, time - n + 1] -> [batch, time]."""
    marked = starts.new_zeros(len(starts), time)
    for shift in range(n):
        marked[:, shift : shift + starts.size(1)] |= starts
    return marked


def count_ngrams(tokens: Tensor, n: int, others: Tensor | None = None) -> Tensor:
    """Count how often each n-gram has occurred earlier in its row, or occurs in that of `others`.

    [batch, time] -> [batch, time - n + 1], in memory that is linear in the time. An n-gram that
    holds `NO_TOKEN` counts 0.
    """
    _check_order(n)
    ngram_count = tokens.size(1) - n + 1
    counts = []
    for start in range(0, max(ngram_count, 1), _NGRAMS_AT_ONCE):
        end = start + _NGRAMS_AT_ONCE + n - 1
        if others is None:
            matches = _match_ngrams(tokens[:, start:end], tokens[:, :end], n)
            matches.tril_(start - 1)  # Only those that start earlier.
        else:
            matches = _match_ngrams(tokens[:, start:end], others, n)
        counts.append(matches.sum(dim=2))
    return torch.cat(counts, dim=1)


def _match_ngrams(tokens: Tensor, others: Tensor, n: int) -> Tensor:
    """Tell which n-grams of two [batch, any] texts are equal: [batch, n-grams, other n-grams]."""
    rows = max(tokens.size(1) - n + 1, 0)
    columns = max(others.size(1) - n + 1, 0)
    same_token = tokens[:, :, None] == others[:, None, :]
    same_token &= tokens[:, :, None].long() != NO_TOKEN
    matches = same_token[:, :rows, :columns].clone()
    for shift in range(1, n):
        matches &= same_token[:, shift : shift + rows, shift : shift + columns]
    return matches


def seq_rep(texts: Iterable[Text], n: int = 4) -> float | None:
    """Return the mean share of repeated n-grams in the texts, or None if none has an n-gram.

    A text's share is 1 - distinct n-grams / n-grams.

    Args:
        texts: lists of words or ids, or [batch, time] ids with `NO_TOKEN` for padding.
    """
    _check_order(n)
    shares = []
    for text in texts:
        ngrams = _list_ngrams(_plain_tokens(text), n)
        if ngrams:
            shares.append(1 - len(set(ngrams)) / len(ngrams))
    return fmean(shares) if shares else None


def uniq_seq(texts: Iterable[Text]) -> int:
    """Count the distinct tokens over all texts."""
    tokens: set[Hashable] = set()
    for text in texts:
        tokens.update(_plain_tokens(text))
    return len(tokens - {NO_TOKEN})


def _list_ngrams(tokens: Sequence[Hashable], n: int) -> list[tuple[Hashable, ...]]:
    """List the n-grams that hold no `NO_TOKEN`."""
    shifted_copies = [tokens[shift:] for shift in range(n)]
    ngrams = zip(*shifted_copies, strict=False)  # Faster than a slice for each n-gram.
    return [ngram for ngram in ngrams if NO_TOKEN not in ngram]


def _plain_tokens(text: Text) -> Sequence[Hashable]:
    """Return a text as Python values, since a set tells tensors apart by their identity."""
    if hasattr(text, "tolist"):
        return text.tolist()
    return [token.item() if hasattr(token, "item") else token for token in text]


def _check_order(n: int) -> None:
    if n < 1:
        raise ValueError(f"an n-gram has at least 1 token, got n = {n}")
