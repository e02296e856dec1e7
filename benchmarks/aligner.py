"""Time and alignment error rate of the built-in aligner and of fast_align, with the same flags."""

import subprocess
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

from harness import print_table, time_jobs
from sacremoses import MosesTokenizer

from fairseq_ext.align import aligners, builtin
from fairseq_ext.align.corpus import Corpus, read_pairs
from fairseq_ext.align.links import format_links
from fairseq_ext.files.text import read_lines


def error_rate(link_lines: list[str], gold: Path) -> float:
    """Compute the alignment error rate in percent, on the first lines, which have gold links."""
    hits = 0
    total = 0
    for line, gold_line in zip(link_lines, read_lines(gold), strict=False):
        found = {counted_from_1(link) for link in line.split()}
        sure = {link for link in gold_line.split() if "-" in link}
        possible = set(gold_line.replace("p", "-").split())
        hits += len(found & sure) + len(found & possible)
        total += len(found) + len(sure)
    return 100 * (1 - hits / total)


def counted_from_1(link: str) -> str:
    source, target = link.split("-")
    return f"{int(source) + 1}-{int(target) + 1}"


def tokenize_lines(path: Path, language: str) -> Iterator[str]:
    tokenizer = MosesTokenizer(language)
    for line in read_lines(path):
        yield tokenizer.tokenize(line, return_str=True, escape=False)


def write_corpus(out: Path, gold_pairs: Path, english: Path, french: Path) -> None:
    """Write the pairs that have gold links and then the others, in lower case."""
    lines = list(read_lines(gold_pairs))
    sources = tokenize_lines(english, "en")
    targets = tokenize_lines(french, "fr")
    for source, target in zip(sources, targets, strict=True):
        if source and target:
            lines.append(f"{source} ||| {target}")
    out.write_text("".join(f"{line.lower()}\n" for line in lines), "utf-8")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="lines of 'source ||| target'")
    parser.add_argument("gold", type=Path, help="their links from 1: i-j is sure, ipj possible")
    parser.add_argument("more", type=Path, nargs=2, help="raw English and French, to learn from")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    english, french = args.more
    program = aligners.find_binary()
    if not program:
        parser.error("name fast_align in FAST_ALIGN")

    links: dict[str, list[str]] = {}

    def run_built_in() -> None:
        alignment = builtin.align(Corpus(read_pairs(corpus)))
        links["built-in"] = [format_links(alignment[line]) for line in range(len(alignment))]

    def run_fast_align() -> None:
        command = [program, "-i", corpus, *aligners.FLAGS]
        process = subprocess.run(command, capture_output=True, check=True)
        links["fast_align"] = process.stdout.decode().splitlines()

    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "pairs")
        write_corpus(corpus, args.pairs, english, french)
        jobs = {"built-in": run_built_in, "fast_align": run_fast_align}
        costs = time_jobs(jobs, "cpu", args.rounds)

    table = [
        {
            "aligner": name,
            "pairs": len(links[name]),
            "seconds": cost.seconds,
            "time / binary's": cost.seconds / costs["fast_align"].seconds,
            "error rate": error_rate(links[name], args.gold),
        }
        for name, cost in costs.items()
    ]
    print_table(table)


if __name__ == "__main__":
    main()
