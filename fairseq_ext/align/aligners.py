"""Choosing an aligner."""

import logging

from fairseq_ext.align import binary, builtin
from fairseq_ext.align.corpus import MAX_LENGTH, Corpus, Ragged
from fairseq_ext.errors import InputError

logger = logging.getLogger(__name__)

ALIGNERS = ("auto", "fast_align", "builtin")


class Aligner:
    """The fast_align binary or the built-in aligner. `auto` takes the binary when it is there."""

    def __init__(self, choice: str) -> None:
        self._binary = None if choice == "builtin" else binary.find_binary()
        if choice == "fast_align" and not self._binary:
            raise InputError(
                "fast_align is not on the PATH; name it in FAST_ALIGN, or use --aligner builtin"
            )
        self.name = "fast_align" if self._binary else "builtin"

    def __call__(self, corpus: Corpus) -> Ragged:
        count = len(corpus.alignable())
        logger.info("aligning %d pairs with %s", count, self._binary or "the built-in aligner")
        if count < len(corpus):
            logger.warning(
                "%d pairs get no links: they were dropped, or have an empty side or one of over %d "
                "tokens",
                len(corpus) - count,
                MAX_LENGTH,
            )
        if not count:
            return corpus.blank_alignment()
        return binary.align(corpus, self._binary) if self._binary else builtin.align(corpus)
