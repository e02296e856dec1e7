"""Cutting prefixes from a training batch, and letting the model continue them."""

from typing import Any, NamedTuple

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.ops.padding import right_padded
from fairseq_ext.unlikelihood.continuation import continue_text, continue_translation
from fairseq_ext.unlikelihood.search import GREEDY, TEXT, Rule


class Rollout(NamedTuple):
    prefixes: Tensor
    """[rollouts, prefix length]; a chat model's prompts are padded on the left."""
    record: Tensor
    """[rollouts, lines, continuation length]; a text that has ended is padded after its end."""
    inputs: dict[str, Any]
    """The model's arguments for scoring them: its last outputs then predict `tokens`."""
    may_end: bool = False
    memo: dict[str, Tensor] | None = None
    """Keeps what does not change, for a rollout that several updates learn from."""

    @property
    def tokens(self) -> Tensor:
        return self.record[:, TEXT]


def is_translation(net_input: dict[str, Any]) -> bool:
    return "prev_output_tokens" in net_input


def roll_out(
    model: BaseFairseqModel,
    net_input: dict[str, Any],
    size: int,
    length: int,
    per_row: int | None,
    rule: Rule = GREEDY,
) -> Rollout | None:
    """Continue prefixes of `size` tokens greedily for `length`. None if no row is long enough.

    A row of L tokens gives its first max(1, L // (size + length)) consecutive prefixes, or up to
    `per_row` of them. A translation has one prefix: the start of its target.
    """
    pad, translation = model.decoder.padding_idx, is_translation(net_input)
    text = net_input["prev_output_tokens" if translation else "src_tokens"]
    text = text.gather(1, right_padded(text == pad))
    lengths = (text != pad).sum(dim=1)
    limit = 1 if translation else per_row or (lengths // (size + length)).clamp(min=1)
    counts = (lengths // size).clamp(max=limit)
    most = text.size(1) // size
    rows, places = (torch.arange(most, device=text.device) < counts[:, None]).nonzero().unbind(1)
    if len(rows) == 0:
        return None
    prefixes = text[:, : most * size].unflatten(1, (most, size))[rows, places]

    if translation:
        inputs = {key: net_input[key][rows] for key in ("src_tokens", "src_lengths")}
        length = max(min(length, model.decoder.max_positions() - size + 1), 1)
        record = continue_translation(model, inputs["src_tokens"], prefixes, length, rule)
    else:
        inputs, record = {}, continue_text(model.decoder, prefixes, length, rule)
    text = torch.cat([prefixes, record[:, TEXT, :-1]], dim=1)
    inputs["prev_output_tokens" if translation else "src_tokens"] = text
    return Rollout(prefixes, record, inputs, translation)
