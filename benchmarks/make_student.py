"""Time and peak memory of `make-student`, on a text and on one that is several times as long.

Each copy of a sentence gets another first word, so that it is no repeat. Training stops after one
update, since its memory does not grow after that.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import print_table

from fairseq_ext.files.text import count_lines, read_lines

OPENINGS = ("", "And", "But", "So", "Now", "Yet", "Then", "Well", "Still", "Also")
MEGABYTE = 2**20
POLL_SECONDS = 0.1

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("teacher")
arguments.add_argument("text", type=Path)
arguments.add_argument(
    "--copies", type=int, nargs="+", choices=range(1, len(OPENINGS) + 1), default=[1, 10]
)
args, flags = arguments.parse_known_args()


def measure_cost(copies: int) -> dict[str, float]:
    """Run `make-student` on so many copies of the text, and return its time and memory."""
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text")
        start = time.perf_counter()
        write_copies(text, copies)
        command = ["fairseq-ext", "make-student", args.teacher, text, "--max-update", "1", *flags]
        peak = run_for_peak_memory([*command, "--out", Path(scratch, "out")])
        minutes = (time.perf_counter() - start) / 60
        return {
            "lines": count_lines(text),
            "text, MB": text.stat().st_size / MEGABYTE,
            "minutes": minutes,
            "peak memory, MB": peak / MEGABYTE,
        }


def write_copies(path: Path, copies: int) -> None:
    with path.open("w", encoding="utf-8") as stream:
        for word in OPENINGS[:copies]:
            stream.writelines(f"{word} {line}\n" for line in read_lines(args.text))


def run_for_peak_memory(command: list[str | Path]) -> int:
    """Run the command, and return the most bytes that it and its training held together."""
    process = subprocess.Popen(command, stdout=sys.stderr)
    peak = 0
    while process.poll() is None:
        peak = max(peak, resident_bytes(process.pid))
        time.sleep(POLL_SECONDS)
    if process.returncode:
        sys.exit("make-student failed")
    return peak


def resident_bytes(pid: int) -> int:
    """Return the memory that a process and its children hold."""
    try:
        _, resident_pages, *_ = Path(f"/proc/{pid}/statm").read_text().split()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # It has ended.
        return 0
    own = int(resident_pages) * os.sysconf("SC_PAGE_SIZE")
    return own + sum(resident_bytes(int(child)) for child in children)


print_table([measure_cost(copies) for copies in args.copies])
