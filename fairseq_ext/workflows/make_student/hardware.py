"""The cards that `make-student` and the recipes work on, and their precision there."""

from typing import NamedTuple

from fairseq_ext.checkpoints.placement import (
    Placement,
    choose_placement,
    computes_bfloat16,
    count_cards,
)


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
        if fp32 or not computes_bfloat16(gpus):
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
