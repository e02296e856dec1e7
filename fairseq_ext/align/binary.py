"""Running the fast_align binary."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tqdm import tqdm

from fairseq_ext.align.corpus import Corpus, Ragged
from fairseq_ext.align.links import parse_links
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import count_lines, read_lines

FLAGS = ("-d", "-o", "-v", "-N")
_ROUNDS = 5
_REMEDY = "check the binary, or use --aligner builtin"


def find_binary() -> str | None:
    """The program that FAST_ALIGN names, or else `fast_align` on the PATH."""
    named = os.environ.get("FAST_ALIGN")
    found = shutil.which(named or "fast_align")
    if named and not found:
        raise InputError(f"FAST_ALIGN names {named}, which is not a program; correct or unset it")
    return found


def align(corpus: Corpus, binary: str) -> Ragged:
    """The binary sees only ids, and no empty pair: no text can break its format."""
    pairs = corpus.alignable()
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "pairs")
        links = Path(scratch, "links")
        with text.open("w") as stream:
            for i in pairs:
                print(*corpus.sources[i].tolist(), "|||", *corpus.targets[i].tolist(), file=stream)
        _run([binary, "-i", str(text), *FLAGS], links)
        if (count := count_lines(links)) != len(pairs):
            raise InputError(f"{binary} printed {count} lines for {len(pairs)} pairs; {_REMEDY}")
        alignment = parse_links(read_lines(links), corpus, pairs, f"the output of {binary}")
    if unlinked := sum(bool((alignment[i] < 0).any()) for i in pairs):
        raise InputError(f"{binary} left {unlinked} pairs blank or partly linked; {_REMEDY}")
    return alignment


def _run(command: list[str], output: Path) -> None:
    last = ""
    with (
        output.open("wb") as stdout,
        subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, errors="replace") as run,
        tqdm(desc="fast_align", total=_ROUNDS, unit=" rounds") as progress,
    ):
        for line in run.stderr or ():
            last = line.strip() or last
            progress.update(line.startswith("ITERATION"))
    if run.returncode:
        raise InputError(f"{command[0]} failed with status {run.returncode} ({last}); {_REMEDY}")
