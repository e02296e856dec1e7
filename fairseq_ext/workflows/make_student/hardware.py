"""The cards that `make-student` and the recipes work on, and their precision there."""

from argparse import ArgumentParser, Namespace
from typing import Any, NamedTuple

import torch

from fairseq_ext.checkpoints.placement import Placement, choose_placement, has_usable_gpu

_FIRST_WITH_BFLOAT16 = 8
"""The compute capability of Ampere. Older cards only emulate bfloat16."""


def add_hardware(parser: ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    precision = parser.add_mutually_exclusive_group()
    text = "on a GPU, work in half precision, which can overflow"
    precision.add_argument("--fp16", action="store_true", help=text)
    text = "on a GPU, work in single precision (default: bfloat16 if the card has it)"
    precision.add_argument("--fp32", action="store_true", help=text)


def count_cards() -> int:
    """Count the visible cards, or give 0 if this PyTorch cannot use them."""
    if not has_usable_gpu():
        return 0
    return torch.cuda.device_count()


def all_have_bfloat16(cards: int) -> bool:
    """Whether each of the first so many cards computes in bfloat16."""
    oldest = min(torch.cuda.get_device_capability(card)[0] for card in range(cards))
    return oldest >= _FIRST_WITH_BFLOAT16


class Hardware(NamedTuple):
    gpus: int
    precision: str | None = None
    """`fp16` or `bf16`, or None for single precision."""

    @classmethod
    def choose(cls, args: Namespace) -> "Hardware":
        """Take all the cards. Unless the user asks for fp16, the precision cannot overflow."""
        gpus = 0 if args.cpu else count_cards()
        if not gpus:
            return CPU
        if args.fp16:
            return cls(gpus, "fp16")
        if args.fp32 or not all_have_bfloat16(gpus):
            return cls(gpus)
        return cls(gpus, "bf16")

    @property
    def placement(self) -> Placement:
        return choose_placement(not self.gpus, self.precision == "fp16", self.precision == "bf16")

    @property
    def flags(self) -> list[Any]:
        """The flags that place a command on this hardware."""
        if not self.gpus:
            return ["--cpu"]
        return [f"--{self.precision}"] if self.precision else []


CPU = Hardware(gpus=0)
