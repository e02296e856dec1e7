"""Continuing prefixes with a stock Transformer. Padding is never chosen."""

from collections.abc import Callable

import torch
from fairseq.models.transformer import TransformerDecoderBase, TransformerModelBase
from torch import Tensor

from fairseq_ext.training.modes import evaluating
from fairseq_ext.unlikelihood.cache import Stepper, stepping
from fairseq_ext.unlikelihood.search import GREEDY, Search, block_ngrams, sample

Chooser = Callable[[Tensor, Tensor], Tensor]
"""From scores [batch, vocabulary] and the text so far [batch, time] to the next tokens [batch]."""


def likeliest(scores: Tensor, _: Tensor) -> Tensor:
    return scores.argmax(dim=1)


def continue_text(
    decoder: TransformerDecoderBase,
    prefixes: Tensor,
    length: int,
    search: Search = GREEDY,
    uniforms: Tensor | None = None,
    choose: Chooser = likeliest,
) -> Tensor:
    """Continue with a language model for exactly `length` tokens, past any end-of-sentence.

    Args:
        prefixes: [batch, time], without padding.
        uniforms: [batch, length] in [0, 1): the random draws, if the search samples.
        choose: how greedy search takes its step.

    Returns:
        [batch, length]
    """
    start, tokens = prefixes.size(1), prefixes
    if search.samples and uniforms is None:
        uniforms = torch.rand(len(prefixes), length, device=prefixes.device)
    with stepping(decoder, start + length - 1) as step:
        if search.beam > 1:
            return _beam_search(step, prefixes, length, search, decoder.padding_idx)[:, start:]
        for time in range(length):
            scores = _allowed(step(tokens), tokens, search, decoder.padding_idx)
            if search.samples and uniforms is not None:
                chosen = sample(scores, search, uniforms[:, time])
            else:
                chosen = choose(scores, tokens)
            tokens = torch.cat([tokens, chosen[:, None]], dim=1)
    return tokens[:, start:]


def continue_translation(
    model: TransformerModelBase,
    sources: Tensor,
    prefixes: Tensor,
    length: int,
    choose: Chooser = likeliest,
) -> Tensor:
    """Translate [batch, source] greedily, from [batch, time] prefixes up to end-of-sentence.

    Returns:
        [batch, at most `length`], padded on the right.
    """
    pad, eos = model.decoder.padding_idx, model.decoder.dictionary.eos()
    with evaluating(model.encoder):
        memory = model.encoder(sources)
    tokens, finished = prefixes, torch.zeros_like(prefixes[:, 0], dtype=torch.bool)
    with stepping(model.decoder, prefixes.size(1) + length - 1, memory) as step:
        for _ in range(length):
            chosen = choose(_allowed(step(tokens), tokens, GREEDY, pad), tokens)
            tokens = torch.cat([tokens, chosen.masked_fill(finished, pad)[:, None]], dim=1)
            finished |= chosen == eos
            if finished.all():
                break
    return tokens[:, prefixes.size(1) :]


def _allowed(scores: Tensor, tokens: Tensor, search: Search, padding_idx: int) -> Tensor:
    scores[:, padding_idx] = -torch.inf
    block_ngrams(scores, tokens, search.block, padding_idx)
    return scores


def _beam_search(
    step: Stepper, tokens: Tensor, length: int, search: Search, padding_idx: int
) -> Tensor:
    """The best of each prefix's beam, prefix included. All have one length, so none is favoured."""
    batch = len(tokens)
    totals = torch.zeros(batch, 1, device=tokens.device)  # [batch, beam so far]
    for _ in range(length):
        log_probs = _allowed(step(tokens).log_softmax(dim=1), tokens, search, padding_idx)
        width, vocabulary = totals.size(1), log_probs.size(1)
        extended = (totals.view(-1, 1) + log_probs).view(batch, -1)
        totals, places = extended.topk(min(search.beam, width * (vocabulary - 1)))
        first_rows = width * torch.arange(batch, device=tokens.device)[:, None]
        rows = (first_rows + places // vocabulary).flatten()
        tokens = torch.cat([tokens[rows], (places % vocabulary).view(-1, 1)], dim=1)
        step.select(rows)
    return tokens[:: totals.size(1)]
