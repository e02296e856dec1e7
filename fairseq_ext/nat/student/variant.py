"""The flags that change the one-pass decoder."""

from dataclasses import dataclass, fields
from typing import Any

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag

_MAX_SPARE = 4


@dataclass
class Variant:
    """The choices for the decoder. Each field is a flag: --nat-uniform-copy and so on."""

    uniform_copy: bool = flag(
        False, "spread the copies evenly; the fertilities only set the length"
    )
    no_positional_attention: bool = flag(False, "leave out the positional attention")
    no_self_mask: bool = flag(False, "let each position attend to itself")
    random_positional_start: bool = flag(
        False,
        "start the positional attention at random, as in the paper, and not at the neighbours",
    )
    rich_inputs: bool = flag(
        False,
        "add to each copy its encoder state, its position, and its place among its token's copies",
    )
    spare_copies: float = flag(0.0, "extra copies a source token, which may stay blank")
    blank: bool = flag(False, "spare copies bring the blank, so this flag changes nothing")
    """Only a stored student can have spare copies and no blank."""
    shortlist: bool = flag(False, "decode with only the tokens that a sentence is likely to need")

    def __post_init__(self) -> None:
        if self.blank and not self.spare_copies:
            raise InputError("--nat-blank needs --nat-spare-copies, such as 0.5")
        if not 0 <= self.spare_copies <= _MAX_SPARE:
            raise InputError(
                f"--nat-spare-copies must be between 0 and {_MAX_SPARE}, got {self.spare_copies}"
            )

    @classmethod
    def read(cls, args: Any) -> "Variant":
        values: list[Any] = [getattr(args, f"nat_{f.name}", None) or f.default for f in fields(cls)]
        return cls(*values)
