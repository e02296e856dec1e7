"""The cards that `make-student` and the recipes work on, and their precision there."""

from typing import NamedTuple

import torch

from fairseq_ext.checkpoints.placement import Placement, choose_placement, has_usable_gpu

_FIRST_WITH_BFLOAT16 = 8
"""The compute capability of Ampere. Older cards only emulate bfloat16."""


def count_cards() -> int:
    """Count the visible cards, or give 0 if this PyTorch cannot use them."""
    if not has_usable_gpu():
        return 0
    return torch.cuda.device_count()


def all_have_bfloat16(cards: int) -> bool:
    """Tell whether each of the first so many cards computes in bfloat16."""
    oldest = min(torch.cuda.get_device_capability(card)[0] for card in range(cards))
    return oldest >= _FIRST_WITH_BFLOAT16


class Hardware(NamedTuple):
    gpus: int
    precision: str | None = None
    """`fp16` or `bf16`, or None for single precision."""

    @classmethod
    def choose(cls, cpu: bool = False, fp16: bool = False, fp32: bool = False) -> "Hardware":
        """Take all the cards. Unless the user asks for fp16, the precision cannot overflow."""
        gpus = 0 if cpu else count_cards()
        if not gpus:
            return CPU
        if fp16:
            return cls(gpus, "fp16")
        if fp32 or not all_have_bfloat16(gpus):
            return cls(gpus)
        return cls(gpus, "bf16")

    @property
    def cpu(self) -> bool:
        return self.gpus == 0

    @property
    def fp16(self) -> bool:
        return self.precision == "fp16"

    @property
    def bf16(self) -> bool:
        return self.precision == "bf16"

    @property
    def placement(self) -> Placement:
        return choose_placement(self.cpu, self.fp16, self.bf16)

    @property
    def flags(self) -> list[str]:
        """The flags that place `fairseq-train` on this hardware."""
        if self.cpu:
            return ["--cpu"]
        return [f"--{self.precision}"] if self.precision else []


CPU = Hardware(gpus=0)
