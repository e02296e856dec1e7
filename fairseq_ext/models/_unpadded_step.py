"""Decoding a Llama-like model on a CPU without padding. Import it through `require`.

With the cache of `transformers`, a CPU pays for each padded position, so prompts of unlike length
need batches of their own, and each of those reads all the weights at every step. Here the model's
linear layers take all rows at once, and only attention goes by groups of like length. It gets that
attention through `AttentionInterface`, which `transformers` has for this purpose.
"""

import copy
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.runtime.batching import by_total, rounded_up

_ATTENTION = "fairseq_ext_unpadded"
_PROMPT_TOKENS = 1024  # A pass reads so many. The states of more would not stay in a CPU's cache.
_GROUP_PADDING = 1024  # So many padded positions cost about as much as one more group.
_ROOM_STEP = 32  # The fastest products need whole buffers, so those grow by so many positions.


def use_unpadded_attention(network: PreTrainedModel) -> None:
    """Give our attention to a network that `share_weights` has made. The original keeps its own."""
    original = network.config
    config = copy.deepcopy(original)
    config._attn_implementation = _ATTENTION
    for module in network.modules():
        if getattr(module, "config", None) is original:
            module.config = config


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    unpadded_attention: Any,
    **_: Any,
) -> tuple[Tensor, None]:
    """Pass a layer's [batch, heads, time, head width] states on to the step that is running."""
    key = key.to(value.dtype)  # Under autocast, the rotary embedding has widened these two.
    query = query.to(value.dtype)
    return unpadded_attention(layer.layer_idx, query, key, value, scaling).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attend)


class _Group:
    """The keys and values of some neighbouring rows of like length.

    Each layer has them as [rows, key heads, room, head width], with each text from position 0.
    """

    def __init__(self, lengths: list[int]) -> None:
        self.lengths = torch.tensor(lengths)
        self._room = rounded_up(max(lengths) + 1, _ROOM_STEP)
        self._keys: dict[int, Tensor] = {}
        self._values: dict[int, Tensor] = {}

    def store_prompt(self, layer: int, row: int, key: Tensor, value: Tensor) -> None:
        """Keep one prompt's [key heads, length, head width] keys and values."""
        for buffers, states in ((self._keys, key), (self._values, value)):
            heads, length, width = states.shape
            if layer not in buffers:
                buffers[layer] = states.new_zeros(len(self.lengths), heads, self._room, width)
            buffers[layer][row, :, :length] = states

    def begin_step(self) -> None:
        """Make room for one more token in each row."""
        self._rows = torch.arange(len(self.lengths))
        self._places = self.lengths
        self.lengths = self.lengths + 1
        if self.lengths.max() > self._room:
            self._room += _ROOM_STEP
            for buffers in (self._keys, self._values):
                for layer, buffer in buffers.items():
                    buffers[layer] = F.pad(buffer, (0, 0, 0, _ROOM_STEP))
        is_unused = torch.arange(self._room) >= self.lengths[:, None]
        self._is_unused = is_unused[:, None, None]

    def attend(self, layer: int, queries: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Add a token's [rows, key heads, head width] key and value, and attend over each text.

        The scaled `queries` and the result are [rows, key heads, queries a key, head width].
        """
        keys = self._keys[layer]
        values = self._values[layer]
        keys[self._rows, :, self._places] = key
        values[self._rows, :, self._places] = value
        scores = (queries @ keys.mT).masked_fill_(self._is_unused, -torch.inf)
        return scores.softmax(dim=-1) @ values

    def select(self, rows: list[int]) -> None:
        self.lengths = self.lengths[rows]
        self._room = min(self._room, rounded_up(int(self.lengths.max()) + 1, _ROOM_STEP))
        index = torch.tensor(rows)
        for buffers in (self._keys, self._values):
            for layer, buffer in buffers.items():
                buffers[layer] = buffer[:, :, : self._room].index_select(0, index)


def _group_rows(lengths: list[int]) -> list[_Group]:
    """Cut rows into groups, in their order. That works best if they are sorted by length."""
    runs: list[list[int]] = [[]]
    for length in lengths:
        grown = [*runs[-1], length]
        padding = max(grown) * len(grown) - sum(grown)
        if padding > _GROUP_PADDING:
            runs.append([])
        runs[-1].append(length)
    return [_Group(run) for run in runs]


class UnpaddedStep:
    """A `Step` for a network that has been given to `use_unpadded_attention`."""

    def __init__(self, network: PreTrainedModel, _capacity: int, _sources: Tensor | None) -> None:
        self._network = network
        self._groups: list[_Group] = []

    @torch.inference_mode()
    def __call__(self, tokens: Tensor) -> Tensor:
        if not self._groups:
            return self._read_prompts(tokens).float()
        positions = torch.cat([group.lengths for group in self._groups])
        for group in self._groups:
            group.begin_step()
        logits = self._run(tokens[:, -1:], positions[:, None], self._attend_to_past)
        return logits[:, 0].float()

    def _run(self, tokens: Tensor, positions: Tensor, attention: Any, **options: Any) -> Tensor:
        output = self._network(
            input_ids=tokens,
            position_ids=positions,
            use_cache=False,
            return_dict=True,
            unpadded_attention=attention,
            **options,
        )
        return output.logits

    def _places(self) -> list[tuple[_Group, int]]:
        """List each row's group, and its number there."""
        return [(group, row) for group in self._groups for row in range(len(group.lengths))]

    def _read_prompts(self, tokens: Tensor) -> Tensor:
        """Fill the cache from [rows, time] prompts, and return [rows, vocabulary] logits."""
        prompts = [row[row != NO_TOKEN] for row in tokens]
        lengths = [len(prompt) for prompt in prompts]
        self._groups = _group_rows(lengths)
        places = self._places()
        logits = []
        for rows in by_total(lengths, _PROMPT_TOKENS):
            logits.append(self._read_joined(prompts[rows], places[rows]))
        return torch.cat(logits)

    def _read_joined(self, prompts: list[Tensor], places: list[tuple[_Group, int]]) -> Tensor:
        """Read some prompts as one row, within which each attends only to itself."""
        lengths = [len(prompt) for prompt in prompts]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            split = [states.split(lengths, dim=2) for states in (query, key, value)]
            results = []
            for (group, row), queries, keys, values in zip(places, *split, strict=True):
                group.store_prompt(layer, row, keys[0], values[0])
                results.append(
                    F.scaled_dot_product_attention(
                        queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
                    )
                )
            return torch.cat(results, dim=2)

        positions = torch.cat([torch.arange(length) for length in lengths])
        last_tokens = torch.tensor(lengths).cumsum(dim=0) - 1
        joined = torch.cat(prompts)
        return self._run(joined[None], positions[None], attend, logits_to_keep=last_tokens)[0]

    def _attend_to_past(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Attend from one token a row. All four tensors are [rows, heads, 1, head width]."""
        rows, key_heads, _, width = key.shape
        queries = (query * scale).reshape(rows, key_heads, -1, width)
        sizes = [len(group.lengths) for group in self._groups]
        split = [states.split(sizes) for states in (queries, key[:, :, 0], value[:, :, 0])]
        results = []
        for group, *own_states in zip(self._groups, *split, strict=True):
            results.append(group.attend(layer, *own_states))
        return torch.cat(results).view(query.shape)

    @torch.inference_mode()
    def select(self, rows: Tensor) -> None:
        """Go on with these rows, among which the prompts must keep their order."""
        places = self._places()
        kept = [places[row] for row in rows.tolist()]
        self._groups = []
        for group, own_places in groupby(kept, key=lambda place: place[0]):
            own_rows = [row for _, row in own_places]
            if own_rows != list(range(len(group.lengths))):
                group.select(own_rows)
            self._groups.append(group)
