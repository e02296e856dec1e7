"""Aligning a corpus with the fast_align binary, or with the built-in aligner in its place."""

import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_ext.align import builtin
from fairseq_ext.align.corpus import MAX_LENGTH, SEPARATOR, UNLINKED, Corpus, Ragged
from fairseq_ext.align.links import parse_links
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import count_lines, read_lines

logger = logging.getLogger(__name__)

ALIGNERS = ("auto", "fast_align", "builtin")
FLAGS = ("-d", "-o", "-v", "-N")
"""For fast_align: favour the diagonal, fit its tension, use a Dirichlet prior, and no null word."""
_FAST_ALIGN_ROUNDS = 5
_REMEDY = "check the binary, or use --aligner builtin"


class Aligner:
    """The fast_align binary or the built-in aligner. `auto` takes the binary when it is there."""

    def __init__(self, choice: str) -> None:
        self._binary = None if choice == "builtin" else find_binary()
        if choice == "fast_align" and not self._binary:
            raise InputError(
                "fast_align is not on the PATH; name it in FAST_ALIGN, or use --aligner builtin"
            )
        self.name = "fast_align" if self._binary else "builtin"

    def align(self, corpus: Corpus) -> Ragged:
        """Find the source position of each target token, in all pairs that can be aligned."""
        alignable = len(corpus.alignable_pairs())
        logger.info("aligning %d pairs with %s", alignable, self._binary or "the built-in aligner")
        if alignable < len(corpus):
            logger.warning(
                "%d pairs get no links: they were dropped, or have an empty side or one of over %d "
                "tokens",
                len(corpus) - alignable,
                MAX_LENGTH,
            )
        if not alignable:
            return corpus.blank_alignment()
        if self._binary:
            return _align_with_binary(corpus, self._binary)
        return builtin.align(corpus)


def find_binary() -> str | None:
    """Find the program that FAST_ALIGN names, or else `fast_align` on the PATH."""
    named = os.environ.get("FAST_ALIGN")
    found = shutil.which(named or "fast_align")
    if named and not found:
        raise InputError(f"FAST_ALIGN names {named}, which is not a program; correct or unset it")
    return found


def _align_with_binary(corpus: Corpus, binary: str) -> Ragged:
    """Run fast_align, and check that it has linked every target token."""
    pairs = corpus.alignable_pairs()
    with tempfile.TemporaryDirectory() as scratch:
        pairs_file = Path(scratch, "pairs")
        links_file = Path(scratch, "links")
        _write_pairs(corpus, pairs, pairs_file)
        _run_binary(binary, pairs_file, links_file)
        printed = count_lines(links_file)
        if printed != len(pairs):
            raise InputError(f"{binary} printed {printed} lines for {len(pairs)} pairs; {_REMEDY}")
        alignment = parse_links(read_lines(links_file), corpus, pairs, f"the output of {binary}")
    incomplete = sum(UNLINKED in alignment[pair] for pair in pairs)
    if incomplete:
        raise InputError(f"{binary} left {incomplete} pairs blank or partly linked; {_REMEDY}")
    return alignment


def _write_pairs(corpus: Corpus, pairs: np.ndarray, path: Path) -> None:
    """Write fast_align's input. It has only ids and no empty pair, so no text can break it."""
    with path.open("w") as stream:
        for pair in pairs:
            source = corpus.sources[pair].tolist()
            target = corpus.targets[pair].tolist()
            print(*source, SEPARATOR, *target, file=stream)


def _run_binary(binary: str, pairs_file: Path, links_file: Path) -> None:
    """Run fast_align, and show its rounds as a progress bar."""
    command = [binary, "-i", str(pairs_file), *FLAGS]
    last_message = ""
    with (
        links_file.open("wb") as links,
        subprocess.Popen(command, stdout=links, stderr=subprocess.PIPE, errors="replace") as run,
        tqdm(desc="fast_align", total=_FAST_ALIGN_ROUNDS, unit=" rounds") as progress,
    ):
        assert run.stderr is not None
        for line in run.stderr:
            if line.strip():
                last_message = line.strip()
            if line.startswith("ITERATION"):
                progress.update()
    if run.returncode:
        raise InputError(
            f"{binary} failed with status {run.returncode} ({last_message}); {_REMEDY}"
        )
