"""Running a Hugging Face model's blocks otherwise than it would: fewer of them, or twice.

Under `--lora-last-blocks` the lower blocks are frozen. Decoding has computed their output, so a
pass over the decoded text can start above them. Under `--checkpoint-activations` a block keeps only
its input, and runs again in the backward pass.

Both make a second tree of modules on the same weights, and leave the model as it is.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.training.fast_cpu import SinglePrecisionAttention
from fairseq_ext.training.modes import in_mode
from fairseq_ext.transformer.weight_sharing import share_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def find_blocks(network: "PreTrainedModel") -> list[nn.Module]:
    """Return the blocks that write text, from the lowest up, or none if they are not one list."""
    count = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    for module in network.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    return []


class _StandIn(nn.Module):
    """Takes a block's place, and has its attributes, which a model's loop may read."""

    def __init__(self, block: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.block = block
        self._run = run

    def __getattr__(self, name: str) -> Any:
        block = super().__getattr__("block")
        return block if name == "block" else getattr(block, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


class LowerBlocks(NamedTuple):
    """The frozen blocks below the first that trains."""

    blocks: list[nn.Module]
    output_length: int | None
    """The length of the tuple that a block returns, or None if it returns its states alone."""

    def as_output(self, states: Tensor) -> Tensor | tuple[Tensor | None, ...]:
        """Put [batch, time, width] states into the form in which a block returns them."""
        if self.output_length is None:
            return states
        nothing_else = [None] * (self.output_length - 1)
        return (states, *nothing_else)


def states_in(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Take the [batch, time, width] states out of what a block has returned."""
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def outputs_of(module: nn.Module) -> Iterator[list[Any]]:
    """Collect what a module returns, each time that it is called."""
    outputs: list[Any] = []
    with module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        yield outputs


def skip_lower_blocks(lower: LowerBlocks, states: Tensor) -> dict[nn.Module, nn.Module]:
    """Make stand-ins for the lower blocks, which give [batch, time, width] states at once."""
    output = lower.as_output(states)
    return {block: _StandIn(block, lambda *_, **__: output) for block in lower.blocks}


def checkpoint_blocks(blocks: list[nn.Module]) -> dict[nn.Module, nn.Module]:
    """Make stand-ins that run the blocks again in the backward pass.

    The checkpointing of `transformers` works only in training mode, where there is dropout.
    """
    stand_ins: dict[nn.Module, nn.Module] = {}
    for block in blocks:
        run = partial(_run_as_now, block, block.training)
        stand_ins[block] = _StandIn(block, partial(checkpoint, run, use_reentrant=False))
    return stand_ins


def _run_as_now(block: nn.Module, training: bool, *args: Any, **kwargs: Any) -> Any:
    """Run a block under the settings of the forward pass, which are gone by the backward pass."""
    with ExitStack() as stack:
        stack.enter_context(in_mode(block, training))
        stack.enter_context(without_cudnn_attention())
        if torch.is_autocast_enabled("cpu"):
            stack.enter_context(SinglePrecisionAttention())
        return block(*args, **kwargs)


def with_stand_ins(
    network: "PreTrainedModel", blocks: list[nn.Module], stand_ins: dict[nn.Module, nn.Module]
) -> "PreTrainedModel":
    """Return a network with stand-ins for some of its `blocks`, and the others as they are."""
    if not stand_ins:
        return network
    replacements = {block: stand_ins.get(block, block) for block in blocks}
    return share_weights(network, lambda _name, module: replacements.get(module))


class _DecodedRow(NamedTuple):
    """One row of a decoding batch, in the pieces that its steps have read."""

    tokens: list[int]
    states: list[Tensor]
    """Each is [piece, width]."""


class StateRecord:
    """The output of the lower blocks for each text that was decoded. It is kept on the CPU."""

    def __init__(self) -> None:
        self._rows: list[_DecodedRow] = []

    def new_batch(self, size: int) -> "BatchRecord":
        rows = [_DecodedRow([], []) for _ in range(size)]
        self._rows += rows
        return BatchRecord(rows)

    def states_of(self, tokens: list[int]) -> Tensor | None:
        """Return the [time, width] states of a text, or None if no decoded row begins with it."""
        for row in self._rows:
            if row.tokens[: len(tokens)] == tokens:
                return torch.cat(row.states)[: len(tokens)]
        return None


class BatchRecord:
    """The part of a `StateRecord` that one decoding batch fills. It serves no beam search."""

    def __init__(self, rows: list[_DecodedRow]) -> None:
        self._rows = rows

    def add(self, tokens: Tensor, states: Tensor) -> None:
        """Add a step's [rows, new] tokens, and the [tokens, width] states of the real ones."""
        pieces = [[token for token in row if token != NO_TOKEN] for row in tokens.tolist()]
        piece_states = states.cpu().split([len(piece) for piece in pieces])
        for row, piece, own_states in zip(self._rows, pieces, piece_states, strict=True):
            row.tokens.extend(piece)
            row.states.append(own_states)

    def select(self, rows: Tensor) -> None:
        """Go on with these rows."""
        self._rows = [self._rows[row] for row in rows.tolist()]
