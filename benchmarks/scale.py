"""Processor time and peak memory of each data step, on a corpus and on several copies of it."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import report

from fairseq_ext.files.text import count_lines, read_lines

WMT14_PAIRS = 4_500_000
LOAD = """
import sys, fairseq_ext
from fairseq import options, tasks
flags = "--task translation_distill --arch nat_fertility --criterion nat_fertility_loss"
args = options.parse_args_and_arch(options.get_training_parser(), [sys.argv[1], *flags.split()])
task = tasks.setup_task(args)
task.build_criterion(args)
task.load_dataset("train")
next(task.get_batch_iterator(task.dataset("train"), max_tokens=4096).next_epoch_itr())
"""

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("source", type=Path)
arguments.add_argument("target", type=Path)
arguments.add_argument("--copies", type=int, default=10)
args = arguments.parse_args()


def cost(command: list) -> tuple[float, float]:
    """Processor seconds and peak megabytes of a process, its start included."""
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def steps(copies: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        text = f"{scratch}/train"
        data = f"{scratch}/data"
        for lang, path in (("s", args.source), ("t", args.target)):
            with open(f"{text}.{lang}", "w", encoding="utf-8") as stream:
                stream.writelines(f"{line}\n" for _ in range(copies) for line in read_lines(path))
        commands = {
            "prepare": ["-s", "s", "-t", "t", "--train", text, "--out", data],
            "distill": [data, "--from", f"{text}.t"],
            "align": [data, "--aligner", "builtin"],
        }
        costs = {name: cost(["fairseq-ext", name, *flags]) for name, flags in commands.items()}
        return costs | {"load": cost([sys.executable, "-c", LOAD, data])}


pairs = count_lines(args.source)
small = steps(1)
large = steps(args.copies)
reach = (WMT14_PAIRS / pairs - 1) / (args.copies - 1)
report(
    [
        {
            "step": name,
            f"seconds, {pairs} pairs": small[name][0],
            f"seconds, × {args.copies}": large[name][0],
            "MB": small[name][1],
            f"MB, × {args.copies}": large[name][1],
            "MB, projected for WMT14": small[name][1] + reach * (large[name][1] - small[name][1]),
        }
        for name in small
    ]
)
