"""Processor time and peak memory of each data step, on a corpus and on several copies of it."""

import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

from harness import KILOBYTES_PER_MEGABYTE, Cost, print_table

from fairseq_ext.files.text import count_lines, read_lines

WMT14_PAIRS = 4_500_000
LOAD_FIRST_BATCH = """
import sys, fairseq_ext
from fairseq import options, tasks
flags = "--task translation_distill --arch nat_fertility --criterion nat_fertility_loss"
args = options.parse_args_and_arch(options.get_training_parser(), [sys.argv[1], *flags.split()])
task = tasks.setup_task(args)
task.build_criterion(args)
task.load_dataset("train")
next(task.get_batch_iterator(task.dataset("train"), max_tokens=4096).next_epoch_itr())
"""


def measure_process(command: list[str]) -> Cost:
    """Measure the processor time and peak memory of a process, its start included."""
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / KILOBYTES_PER_MEGABYTE)


def write_copies(text: Path, out: Path, copies: int) -> None:
    with out.open("w", encoding="utf-8") as stream:
        for _ in range(copies):
            stream.writelines(f"{line}\n" for line in read_lines(text))


def measure_steps(source: Path, target: Path, copies: int) -> dict[str, Cost]:
    """Measure each step from the text to the first batch, on so many copies of the corpus."""
    with tempfile.TemporaryDirectory() as scratch:
        text = f"{scratch}/train"
        data = f"{scratch}/data"
        write_copies(source, Path(f"{text}.s"), copies)
        write_copies(target, Path(f"{text}.t"), copies)
        languages = ["-s", "s", "-t", "t"]
        commands = {
            "prepare": ["fairseq-ext", "prepare", *languages, "--train", text, "--out", data],
            "distill": ["fairseq-ext", "distill", data, "--from", f"{text}.t"],
            "align": ["fairseq-ext", "align", data, "--aligner", "builtin"],
            "load": [sys.executable, "-c", LOAD_FIRST_BATCH, data],
        }
        return {step: measure_process(command) for step, command in commands.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--copies", type=int, default=10)
    args = parser.parse_args()

    pairs = count_lines(args.source)
    small_costs = measure_steps(args.source, args.target, 1)
    large_costs = measure_steps(args.source, args.target, args.copies)
    copies_in_wmt14 = WMT14_PAIRS / pairs
    table = []
    for step, small in small_costs.items():
        large = large_costs[step]
        megabytes_per_copy = (large.megabytes - small.megabytes) / (args.copies - 1)
        projected_megabytes = small.megabytes + (copies_in_wmt14 - 1) * megabytes_per_copy
        table.append(
            {
                "step": step,
                f"seconds, {pairs} pairs": small.seconds,
                f"seconds, × {args.copies}": large.seconds,
                "MB": small.megabytes,
                f"MB, × {args.copies}": large.megabytes,
                "MB, projected for WMT14": projected_megabytes,
            }
        )
    print_table(table)


if __name__ == "__main__":
    main()
