"""Showing a few of a teacher's translations, so that a user sees rubbish before the long stages."""

import logging
from collections.abc import Sequence

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.files.display import one_line
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.nat.teacher.search import teacher_search
from fairseq_ext.runtime.batching import translate_rows
from fairseq_ext.runtime.text.faults import find_fault
from fairseq_ext.runtime.text.source import SourceReader
from fairseq_ext.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SHOWN = 3
MAX_TOKENS = 1024
"""The source tokens of a teacher's batch, here and on a CPU."""
_LONGEST = 300  # Characters, since a loop would fill the screen.


def translate_sample(
    teacher: Teacher,
    tokenizer: Tokenizer,
    sentences: Sequence[str],
    placement: Placement,
    beam: int,
) -> list[str]:
    """Translate sentences with a checkpoint's beam search. It moves the teacher."""
    reader = SourceReader(tokenizer)
    rows = [reader.read_paired(sentence).tokens for sentence in sentences]
    search = teacher_search([teacher], placement, None, beam)
    outputs = translate_rows(search, rows, MAX_TOKENS)
    return [tokenizer.text(output.tokens) for output in outputs]


def show_translations(sentences: Sequence[str], translations: Sequence[str]) -> None:
    """Log each sentence with its translation, and name the fault of one that has any."""
    lines = ["The student will learn from translations like these. Stop now if they are wrong."]
    for sentence, translation in zip(sentences, translations, strict=True):
        lines.append(f"  source:  {_shortened(sentence)}")
        lines.append(f"  teacher: {_shortened(translation)}")
        if fault := find_fault(sentence, translation):
            lines.append(f"           (It {fault.value}.)")
    logger.info("\n".join(lines))


def _shortened(text: str) -> str:
    line = one_line(text)
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]} [...]"
