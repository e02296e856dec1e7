"""Print a training's command for the cards at hand, one word a line.

    spread.py NODES CARDS PRECISION COMMAND...

CARDS counts those of one node. COMMAND is written for a single process, and keeps its batch: the
cards share either the batches of an update, or the rows of each batch, whichever lets more work.
"""

import socket
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

LEAST_TOKENS = 256
"""No card gets a smaller share of a batch, which is about eight sentences."""
SHARING_CRITERIONS = (
    "unlikelihood_token",
    "unlikelihood_seq",
    "nat_fertility_loss",
    "nat_finetune",
)
PRECISION_FLAGS = {
    "fp32": [],
    "bf16": ["--bf16"],
    # With this, the optimizer's state has the form that it has in bfloat16.
    "fp16": ["--fp16", "--fp16-no-flatten-grads"],
}
_PRECISION_NAMES = (
    "--fp16",
    "--bf16",
    "--amp",
    "--memory-efficient-fp16",
    "--memory-efficient-bf16",
)


class Cards(NamedTuple):
    """So many cards on each of so many nodes."""

    nodes: int
    per_node: int

    @property
    def total(self) -> int:
        return self.nodes * self.per_node


def read_flags(command: list[str]) -> Namespace:
    """Read the flags of `fairseq-train` that bear on the cards."""
    parser = ArgumentParser("fairseq-train", add_help=False, allow_abbrev=False)
    parser.add_argument("--save-dir", type=Path, required=True)
    parser.add_argument("--task")
    parser.add_argument("--criterion")
    parser.add_argument("--max-tokens", type=int, default=0)
    parser.add_argument("--batch-size", "--max-sentences", type=int)
    parser.add_argument("--tokens-per-sample", type=int, default=1024)
    parser.add_argument("--update-freq", default="1")
    parser.add_argument("--distributed-world-size", type=int)
    parser.add_argument("--ddp-backend")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument(*_PRECISION_NAMES, dest="names_precision", action="store_true")
    flags, _ = parser.parse_known_args(command)
    return flags


def choose_cards(at_hand: Cards, suits: Callable[[int], bool]) -> Cards:
    """Choose the most cards whose number suits, with as many on each node, on the fewest nodes."""
    best = Cards(1, 1)
    for nodes in range(1, at_hand.nodes + 1):
        for per_node in range(1, at_hand.per_node + 1):
            if per_node == 1 and at_hand.per_node > 1:
                continue  # fairseq gives all the cards of a node to a task that is alone there.
            cards = Cards(nodes, per_node)
            if cards.total > best.total and suits(cards.total):
                best = cards
    return best


def count_batch_shares(flags: Namespace) -> int:
    """Count the cards that can share the rows of one batch."""
    if flags.criterion not in SHARING_CRITERIONS:
        return 1
    tokens_per_card = LEAST_TOKENS
    if flags.task == "language_modeling":
        tokens_per_card = max(LEAST_TOKENS, flags.tokens_per_sample)
    shares = flags.max_tokens // tokens_per_card
    if flags.batch_size:
        shares = min(shares, flags.batch_size)
    return max(shares, 1)


def share_update(at_hand: Cards, flags: Namespace) -> tuple[Cards, list[str]]:
    """Choose the cards, and the flags under which they make the update of a single process."""
    # A list gives the epochs different numbers of batches, so those are not dealt out.
    batches = int(flags.update_freq) if flags.update_freq.isdigit() else 1
    by_batches = choose_cards(at_hand, lambda total: batches % total == 0)
    by_rows = choose_cards(at_hand, lambda total: total <= count_batch_shares(flags))
    if by_rows.total > by_batches.total:
        return by_rows, ["--share-batches"]
    if by_batches.total > 1:
        return by_batches, ["--update-freq", str(batches // by_batches.total)]
    return by_batches, []


def precision_flags(precision: str, flags: Namespace) -> list[str]:
    """Choose the precision. A stopped training needs one that can load its optimizer's state."""
    if flags.names_precision:
        return []
    last = flags.save_dir / "checkpoint_last.pt"
    if not last.is_file():
        return PRECISION_FLAGS[precision]

    from fairseq_ext.checkpoints.reading import read_state  # It takes seconds to import.

    saved = read_state(last)["cfg"]["common"]
    if saved["fp16"] and not saved["fp16_no_flatten_grads"]:
        return ["--fp16"]
    if not (saved["fp16"] or saved["bf16"]):
        if precision != "fp32":
            print("== this training began in fp32, so it goes on in that", file=sys.stderr)
        return PRECISION_FLAGS["fp32"]
    if precision == "fp32":
        return PRECISION_FLAGS["bf16"]  # It runs on a CPU too.
    return PRECISION_FLAGS[precision]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
        return port


def add_ranks(command: list[str], cards: Cards) -> list[str]:
    """Add what starts a rank on each card: fairseq's own spawning on one node, and else srun."""
    command = [*command, "--distributed-world-size", str(cards.total)]
    if cards.total == 1:
        return command
    if cards.nodes == 1:
        # Without an address, fairseq would take the size of a SLURM job that it runs in.
        return [*command, "--distributed-init-method", f"tcp://127.0.0.1:{free_port()}"]
    tasks = [f"--nodes={cards.nodes}", f"--ntasks={cards.total}"]
    tasks += [f"--ntasks-per-node={cards.per_node}", "--kill-on-bad-exit=1"]
    # fairseq checks its ranks against these, so they must count this step, and not the whole job.
    step = ["env", f"SLURM_NNODES={cards.nodes}", f"SLURM_NTASKS_PER_NODE={cards.per_node}"]
    return ["srun", *tasks, *step, *command, "--distributed-port", str(free_port())]


def spread_command(command: list[str], at_hand: Cards, precision: str) -> list[str]:
    """Give a command for a single process the cards and the precision, unless it names its own."""
    flags = read_flags(command)
    if flags.cpu:
        at_hand = Cards(1, 0)
        precision = "fp32"
    command = [*command, *precision_flags(precision, flags)]
    if flags.distributed_world_size:
        return command

    cards, sharing = share_update(at_hand, flags)
    command += sharing
    if cards.total > 1 and not flags.ddp_backend:
        command += ["--ddp-backend", "legacy_ddp"]  # It lets a rank cut up what does not fit.
    if at_hand.total > 1:
        message = f"== training on {cards.total} of {at_hand.total} cards"
        if cards.total < at_hand.total:
            message += ", since no more can share the batch"
        print(message, file=sys.stderr)
    return add_ranks(command, cards)


def main() -> None:
    nodes, per_node, precision, *command = sys.argv[1:]
    at_hand = Cards(int(nodes), int(per_node))
    print(*spread_command(command, at_hand, precision), sep="\n")


if __name__ == "__main__":
    main()
