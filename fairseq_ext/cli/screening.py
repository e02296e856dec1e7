"""The flags for the checks on a teacher's translations, and on the order of pairs."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from fairseq_ext.data.screening import MAX_DROPPED, Screening


def add_screening(parser: ArgumentParser) -> None:
    text = "keep translations that copy their sources, as a corrector's or a summariser's may"
    parser.add_argument("--keep-copies", action="store_true", help=text)
    text = f"stop if a larger share of the translations is blank, loops or copies ({MAX_DROPPED})"
    parser.add_argument(
        "--max-dropped", type=_share, default=MAX_DROPPED, metavar="SHARE", help=text
    )


def _share(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise ArgumentTypeError(f"'{text}' is not a number from 0 to 1")
    return value


def chosen_screening(args: Namespace) -> Screening:
    return Screening(args.keep_copies, args.max_dropped)


def screening_flags(args: Namespace) -> list[str]:
    """The flags that hand the user's choices on to another command. Defaults need none."""
    flags = []
    if args.keep_copies:
        flags.append("--keep-copies")
    if args.max_dropped != MAX_DROPPED:
        flags += ["--max-dropped", str(args.max_dropped)]
    return flags


def add_trust_order(parser: ArgumentParser) -> None:
    text = "take the pairs as they are, even if their lengths say that they are out of order"
    parser.add_argument("--trust-order", action="store_true", help=text)
