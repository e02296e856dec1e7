"""Continuing prefixes with a stock Transformer. Padding is never chosen."""

from functools import partial

import torch
from fairseq.models.transformer import TransformerDecoderBase, TransformerModelBase
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.training.modes import evaluating
from fairseq_ext.transformer.direct import Memory
from fairseq_ext.unlikelihood.cache import Stepper
from fairseq_ext.unlikelihood.captured import captured_walk, step_path, walk_difference
from fairseq_ext.unlikelihood.output_layer import is_stock
from fairseq_ext.unlikelihood.search import GREEDY, TEXT, Progress, Rule, first_record, has_ended


def continue_text(
    decoder: TransformerDecoderBase,
    prefixes: Tensor,
    length: int,
    rule: Rule = GREEDY,
    uniforms: Tensor | None = None,
    memory: Memory | None = None,
) -> Tensor:
    """Continue with a language model for exactly `length` tokens, past any end-of-sentence.

    Args:
        prefixes: [batch, time], without padding.
        uniforms: [batch, length] in [0, 1): the random draws, if the rule samples.
        memory: a translation model's sources. With it, decoding stops once every row has ended.

    Returns:
        [batch, lines, length]: the rule's record, whose line `TEXT` has the tokens.
    """
    check_decoder(decoder, prefixes.size(1) + length - 1)
    if rule.samples and uniforms is None:
        uniforms = torch.rand(length, len(prefixes), device=prefixes.device).T
    dtype = working_dtype(next(decoder.parameters()))
    task = prefixes, length, rule, uniforms, memory
    fast = partial(captured_walk, decoder, dtype, *task)
    with evaluating(decoder):
        record = step_path(decoder).run(
            prefixes.device,
            dtype,
            (rule, memory is None),
            lambda: walk_difference(decoder, *fast(), memory),
            lambda: fast()[0],
            partial(plain_walk, decoder, *task),
        )
    return record[..., prefixes.size(1) :]


def continue_translation(
    model: TransformerModelBase, sources: Tensor, prefixes: Tensor, length: int, rule: Rule = GREEDY
) -> Tensor:
    """Translate [batch, source] without a beam, from [batch, time] prefixes to end-of-sentence.

    Returns:
        [batch, lines, at most `length`], as from `continue_text` but padded on the right.
    """
    with evaluating(model.encoder):
        memory = model.encoder(sources)
    record = continue_text(model.decoder, prefixes, length, rule, memory=memory)
    ends = (record[:, TEXT] == model.decoder.dictionary.eos()).long()
    over = ends.cumsum(dim=1) > ends
    record = record.masked_fill(over[:, None], model.decoder.padding_idx)
    return record[..., : int((~over).sum(dim=1).max())]


def plain_walk(
    decoder: TransformerDecoderBase,
    prefixes: Tensor,
    length: int,
    rule: Rule,
    uniforms: Tensor | None,
    memory: Memory | None,
) -> Tensor:
    """The best record of each prefix, that included: [batch, lines, time + at most `length`]."""
    step, pad = Stepper(decoder, prefixes.size(1) + length - 1, memory), decoder.padding_idx
    record = first_record(prefixes, rule, pad)
    totals = torch.zeros(len(prefixes), 1, device=prefixes.device)
    for time in range(length):
        draws = totals[:, 0] if uniforms is None else uniforms[:, time]
        choice = rule.choose(step(record[:, TEXT]), Progress(record, draws, totals), pad)
        record, totals = choice.extend(record), choice.totals
        if choice.parents is not None:
            step.select(choice.parents)
        if memory is not None and has_ended(record[:, TEXT, -time - 1 :], decoder.dictionary.eos()):
            break
    return record[:: totals.size(1)]


def check_decoder(decoder: TransformerDecoderBase, positions: int) -> None:
    if not is_stock(decoder) or decoder.cross_self_attention:
        raise InputError(
            "continuing text needs a stock Transformer decoder, without --cross-self-attention"
        )
    limit = getattr(decoder.embed_positions, "max_positions", positions)
    if positions > limit:
        raise InputError(
            f"prefix and continuation need {positions} positions, but the model has {limit}; "
            "shorten them"
        )
