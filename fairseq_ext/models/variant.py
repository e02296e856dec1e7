"""The flags that change the one-pass decoder."""

from argparse import ArgumentParser
from dataclasses import dataclass, field, fields
from typing import Any


def _switch(text: str) -> Any:
    return field(default=False, metadata={"help": text})


@dataclass
class Variant:
    """Departures from the paper's decoder. Each field is a flag: --nat-uniform-copy and so on."""

    uniform_copy: bool = _switch("spread the copies evenly; the fertilities only set the length")
    no_positional_attention: bool = _switch("leave out the positional attention")
    no_self_mask: bool = _switch("let each position attend to itself")
    rich_inputs: bool = _switch(
        "add to each copy its encoder state, its position, and its place among its token's copies"
    )

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        for switch in fields(cls):
            name = f"--nat-{switch.name.replace('_', '-')}"
            parser.add_argument(name, action="store_true", help=switch.metadata["help"])

    @classmethod
    def read(cls, args: Any) -> "Variant":
        return cls(*(getattr(args, f"nat_{switch.name}", False) for switch in fields(cls)))
