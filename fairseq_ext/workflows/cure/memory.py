"""Counting the memory that a cure's training needs, and fitting that to a card."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from fairseq_ext.hf.pretrained import Network
from fairseq_ext.models.blocks import find_blocks
from fairseq_ext.ops.chunks import GPU_BYTES

_SINGLE_BYTES = 4
_OPTIMIZER_COPIES = 3  # A weight that trains has a gradient, and Adam's two moments.
_PROGRAM_BYTES = 10**9  # For Python and its libraries, or for CUDA's context and its waste.
_USABLE_SHARE = 0.9  # The allocator leaves holes.
_LEAST_CACHE_POSITIONS = 1024


class Shape(NamedTuple):
    """What decides the memory that a model takes. All of these count values, not bytes."""

    weights: int
    blocks: int
    """A model whose blocks are not one list counts as a single block."""
    width: int
    vocabulary: int
    block_states: int
    """The inputs and outputs of one block's linear layers, for a token.

    That is about what the block keeps for the backward pass, and the size of an adapter of rank 1.
    """
    block_cache: int
    """One block's key and value, for a token."""

    @classmethod
    def of(cls, network: Network) -> "Shape":
        config = network.config.get_text_config()
        blocks = find_blocks(network) or [network]
        vocabulary, width = network.get_input_embeddings().weight.shape
        states = 0
        for weight in nn.ModuleList(blocks).parameters():
            if weight.dim() > 1:  # Of a stack of experts, this counts one.
                states += sum(weight.shape[-2:])
        heads = getattr(config, "num_attention_heads", None) or 1
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_width = getattr(config, "head_dim", None) or width // heads
        return cls(
            weights=sum(weight.numel() for weight in network.parameters()),
            blocks=len(blocks),
            width=width,
            vocabulary=vocabulary,
            block_states=states // len(blocks),
            block_cache=2 * key_heads * head_width,
        )


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """One training process, as far as its memory goes."""

    shape: Shape
    value_bytes: int
    """The size of a weight or a state: 2 in half precision, and else 4."""
    lora_rank: int
    """0 if all the weights train."""
    trained_blocks: int
    batch_tokens: int
    """The positions of the largest batch of an update, with its rehearsals."""
    round_positions: int
    """The positions of a round's prompts, and of their longest possible answers.

    A card pads each prompt to the longest.
    """
    prompt_share: float
    """The prompts' share of those."""
    on_cpu: bool
    checkpoints_activations: bool
    cache_positions: int
    """The most positions of a decoding batch."""

    @property
    def total(self) -> int:
        """The bytes at the peak. Decoding and an update take turns."""
        return _PROGRAM_BYTES + self.held + max(self.decoding, self.update)

    @property
    def held(self) -> int:
        """The bytes of the weights and the optimizer."""
        shape = self.shape
        loaded = shape.weights * self.value_bytes
        if not self.lora_rank:  # The starting model is a second copy.
            return 2 * loaded + _OPTIMIZER_COPIES * _SINGLE_BYTES * shape.weights
        adapters = self.lora_rank * shape.block_states * self.trained_blocks
        return loaded + (1 + _OPTIMIZER_COPIES) * _SINGLE_BYTES * adapters

    @property
    def decoding(self) -> int:
        """The bytes of the KV cache, and of one block's states as it reads the prompts."""
        shape = self.shape
        positions = min(self.cache_positions, self.round_positions)
        values = positions * shape.blocks * shape.block_cache
        values += round(self.prompt_share * positions * shape.block_states)
        if self.on_cpu:  # It decodes with a packed copy of the weights.
            values += shape.weights
        return values * self.value_bytes

    @property
    def update(self) -> int:
        """The bytes of what the backward pass needs."""
        shape = self.shape
        if self.checkpoints_activations:  # One block at a time has its states and their gradients.
            each_token = self.trained_blocks * shape.width + 2 * shape.block_states
        else:
            each_token = (self.trained_blocks + 1) * shape.block_states
        logits = GPU_BYTES  # A loss takes them in chunks.
        if not self.lora_rank:
            logits = max(logits, _SINGLE_BYTES * shape.vocabulary * shape.width)
        return self.batch_tokens * each_token * self.value_bytes + logits

    def fits(self, available: int) -> bool:
        return self.total <= _USABLE_SHARE * available

    def fitted_to(self, available: int) -> "MemoryPlan":
        """Give up speed for memory until the plan fits so many bytes, or nothing more helps."""
        plan = self
        while not plan.fits(available):
            if plan.update > plan.decoding and not plan.checkpoints_activations:
                plan = replace(plan, checkpoints_activations=True)
            elif plan.decoding >= plan.update and plan.cache_positions > _LEAST_CACHE_POSITIONS:
                plan = replace(plan, cache_positions=plan.cache_positions // 2)
            else:
                break
        return plan
