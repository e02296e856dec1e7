"""Time and alignment error rate of the built-in aligner and of fast_align, with the same flags."""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from harness import race, report
from sacremoses import MosesTokenizer

from fairseq_ext.align import binary, builtin
from fairseq_ext.align.corpus import Corpus, read_pairs
from fairseq_ext.align.links import format_links
from fairseq_ext.files.text import read_lines

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("pairs", type=Path, help="lines of 'source ||| target'")
arguments.add_argument("gold", type=Path, help="their links from 1: i-j is sure, ipj possible")
arguments.add_argument("more", type=Path, nargs=2, help="raw English and French, to learn from")
arguments.add_argument("--rounds", type=int, default=3)
args = arguments.parse_args()
program = binary.find_binary() or arguments.error("name fast_align in FAST_ALIGN")


def error_rate(lines: list[str]) -> float:
    hits = total = 0
    for line, gold in zip(lines, read_lines(args.gold), strict=False):
        found = {"-".join(str(int(n) + 1) for n in link.split("-")) for link in line.split()}
        sure = {link for link in gold.split() if "-" in link}
        hits += len(found & sure) + len(found & {*gold.replace("p", "-").split()})
        total += len(found) + len(sure)
    return 100 * (1 - hits / total)


def ours(path: Path) -> None:
    alignment = builtin.align(Corpus(read_pairs(path)))
    links["built-in"] = [format_links(alignment[i]) for i in range(len(alignment))]


def theirs(path: Path) -> None:
    run = subprocess.run([program, "-i", path, *binary.FLAGS], capture_output=True, check=True)
    links["fast_align"] = run.stdout.decode().splitlines()


links: dict[str, list[str]] = {}
sides = [
    map(partial(MosesTokenizer(lang).tokenize, return_str=True, escape=False), read_lines(path))
    for lang, path in zip(("en", "fr"), args.more, strict=True)
]
lines = [*read_lines(args.pairs), *(f"{e} ||| {f}" for e, f in zip(*sides, strict=True) if e and f)]
with tempfile.TemporaryDirectory() as scratch:
    text = Path(scratch, "pairs")
    text.write_text("".join(f"{line.lower()}\n" for line in lines), "utf-8")
    jobs = {"built-in": partial(ours, text), "fast_align": partial(theirs, text)}
    found = race(jobs, "cpu", args.rounds)
report(
    [
        {
            "aligner": name,
            "pairs": len(links[name]),
            "seconds": seconds,
            "time / binary's": seconds / found["fast_align"][0],
            "error rate": error_rate(links[name]),
        }
        for name, (seconds, _) in found.items()
    ]
)
