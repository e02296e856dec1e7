"""`--nat-shortlist`: decoding with only the tokens that a sentence is likely to need.

Those are tokens of the training targets. If the aligner's links are known, a sentence gets the
common ones, and those that its own source tokens were most often linked to. So its translation
does not depend on its batch.
"""

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.data import Dictionary
from torch import Tensor, nn

from fairseq_ext.nat.student.counts import Counts
from fairseq_ext.nat.student.ngrams import namesakes
from fairseq_ext.ops.spare import adjacent_repeats
from fairseq_ext.tokenization.frequency import frequency_order
from fairseq_ext.tokenization.special_ids import PAD

_BLOCK = 64  # `blocked_top` needs a length with many divisors.
_LINKED = 7  # Tokens for each source token, besides the one that is spelled like it.
_MOST_LINKS = 150_000
_FREQUENT = 128  # These are common in any case, so that they take no place among the linked.
_MISSED = 0.02
"""The share of a new text's tokens that may be unlisted. A student would write few of those."""


def link_keys(sources: np.ndarray, targets: np.ndarray, size: int) -> np.ndarray:
    """The keys of [links] pairs of tokens, and of each target token alone."""
    return np.concatenate([targets, (sources * size + targets)[sources > PAD]])


class Shortlist(nn.Module):
    """A joint dictionary holds many tokens that only the source language has."""

    taught: Tensor
    """[vocabulary], above 0 for the tokens of the training targets. So a mean is a union."""
    tokens: Tensor
    """[listed] for every sentence, rising, and so with the special symbols first. All, until some
    are taught."""
    linked: Tensor | None
    """[source vocabulary, linked], the further tokens that each one brings, or padding."""

    def __init__(self, source: Dictionary, target: Dictionary) -> None:
        super().__init__()
        self._special = target.nspecial
        self.size = len(target)
        self._namesakes = namesakes(source, target)
        self._by_frequency = frequency_order(target.symbols, target.count)
        self.links = Counts(self.size, _MOST_LINKS)
        self.register_buffer("taught", torch.zeros(self.size))
        self.register_buffer("tokens", torch.arange(self.size), persistent=False)
        self.register_buffer("linked", None, persistent=False)
        self.register_load_state_dict_post_hook(Shortlist.renew)

    def add(self, tokens: Tensor) -> None:
        self.taught[tokens.to(self.taught.device)] = 1
        self.renew()

    def own(self, sources: Tensor) -> Tensor:
        """What [batch, source] tokens add to `tokens`: [batch, any], with padding for repeats."""
        assert self.linked is not None
        found = F.embedding(sources, self.linked).flatten(1).sort(dim=1)[0]
        return found.masked_fill(adjacent_repeats(found), PAD)

    def renew(self, _: object = None) -> None:
        taught = (self.taught > 0).cpu().numpy()
        listed = self._common(taught) if len(self.links.keys) else taught | ~taught.any()
        listed[: self._special] = True
        self._fill_last_block(listed)
        self.tokens = torch.from_numpy(listed.nonzero()[0]).to(self.taught.device)
        self.linked = None
        self.size = len(self.tokens)
        if len(self.links.keys) and (taught & ~listed).any():
            same = np.where(listed[self._namesakes], PAD, self._namesakes)
            linked = np.column_stack([self._best_links(listed)[0], same])
            self.linked = torch.from_numpy(linked).to(self.taught.device)

    def _fill_last_block(self, listed: np.ndarray) -> None:
        """Add the most frequent other tokens to [vocabulary] booleans, up to whole blocks."""
        missing = -listed.sum() % _BLOCK
        others = self._by_frequency[~listed[self._by_frequency]]
        listed[others[:missing]] = True

    def _common(self, taught: np.ndarray) -> np.ndarray:
        """[vocabulary] booleans: the tokens that links explain worst, until few are missed."""
        keys = self.links.keys
        counts = self.links.counts
        size = self.links.size
        totals = np.bincount(keys[keys < size], counts[keys < size], size)
        common = np.zeros(size, bool)
        common[np.argsort(-totals, kind="stable")[:_FREQUENT]] = True
        missed = (totals - self._best_links(common)[1]) * ~common
        order = np.argsort(missed, kind="stable")
        common[order[missed[order].cumsum() > _MISSED * totals.sum()]] = True
        return taught & (common | (totals == 0))

    def _best_links(self, listed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each source token's unlisted tokens [source vocabulary, linked], and how often they give
        each token [vocabulary]. A link's first use does not count, since in new text it is missed.
        """
        sources, targets = np.divmod(self.links.keys, self.links.size)
        (order,) = np.nonzero((sources > 0) & ~listed[targets])
        order = order[np.lexsort((-self.links.counts[order], sources[order]))]
        ranks = np.arange(len(order)) - sources[order].searchsorted(sources[order])
        order = order[ranks < _LINKED]
        ranks = ranks[ranks < _LINKED]
        linked = np.full((len(self._namesakes), _LINKED), PAD)
        linked[sources[order], ranks] = targets[order]
        return linked, np.bincount(targets[order], self.links.counts[order] - 1, len(listed))
