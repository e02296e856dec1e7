"""The flags that change the one-pass decoder."""

from argparse import ArgumentParser
from dataclasses import dataclass, field, fields
from typing import Any

from fairseq_ext.errors import InputError

_MAX_SPARE = 4


def _switch(text: str) -> Any:
    return field(default=False, metadata={"help": text})


@dataclass
class Variant:
    """The choices for the decoder. Each field is a flag: --nat-uniform-copy and so on."""

    uniform_copy: bool = _switch("spread the copies evenly; the fertilities only set the length")
    no_positional_attention: bool = _switch("leave out the positional attention")
    no_self_mask: bool = _switch("let each position attend to itself")
    random_positional_start: bool = _switch(
        "start the positional attention at random, as in the paper, and not at the neighbours"
    )
    rich_inputs: bool = _switch(
        "add to each copy its encoder state, its position, and its place among its token's copies"
    )
    spare_copies: float = field(
        default=0.0,
        metadata={"help": "extra copies a source token, which may stay blank"},
    )
    blank: bool = _switch("spare copies bring the blank, so this flag changes nothing")
    """Only a stored student can have spare copies and no blank."""
    shortlist: bool = _switch("decode with only the tokens that a sentence is likely to need")

    def __post_init__(self) -> None:
        if self.blank and not self.spare_copies:
            raise InputError("--nat-blank needs --nat-spare-copies, such as 0.5")
        if not 0 <= self.spare_copies <= _MAX_SPARE:
            raise InputError(
                f"--nat-spare-copies must be between 0 and {_MAX_SPARE}, got {self.spare_copies}"
            )

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        for switch in fields(cls):
            name = f"--nat-{switch.name.replace('_', '-')}"
            kind: Any = {"action": "store_true"} if switch.type is bool else {"type": switch.type}
            parser.add_argument(name, help=switch.metadata["help"], **kind)

    @classmethod
    def read(cls, args: Any) -> "Variant":
        values: list[Any] = [getattr(args, f"nat_{f.name}", None) or f.default for f in fields(cls)]
        return cls(*values)
