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

from harness import report

from fairseq_ext.files.text import count_lines, read_lines

OPENINGS = ("", "And", "But", "So", "Now", "Yet", "Then", "Well", "Still", "Also")

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("teacher")
arguments.add_argument("text", type=Path)
arguments.add_argument("--copies", type=int, nargs="+", choices=range(1, 11), default=[1, 10])
args, flags = arguments.parse_known_args()


def cost(copies: int) -> dict[str, float]:
    """The memory is that of the command and of its training together, polled ten times a second."""
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text")
        peak = 0
        start = time.perf_counter()
        with text.open("w", encoding="utf-8") as stream:
            for word in OPENINGS[:copies]:
                stream.writelines(f"{word} {line}\n" for line in read_lines(args.text))
        command = ["fairseq-ext", "make-student", args.teacher, text, "--max-update", "1", *flags]
        process = subprocess.Popen([*command, "--out", Path(scratch, "out")], stdout=2)
        while process.poll() is None:
            peak = max(peak, resident(process.pid))
            time.sleep(0.1)
        if process.returncode:
            sys.exit("make-student failed")
        minutes = (time.perf_counter() - start) / 60
        size = {"lines": count_lines(text), "text, MB": text.stat().st_size / 2**20}
        return size | {"minutes": minutes, "peak memory, MB": peak / 2**20}


def resident(pid: int) -> int:
    """The bytes of a process and its children."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # It has ended.
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident, map(int, children)))


report([cost(copies) for copies in args.copies])
