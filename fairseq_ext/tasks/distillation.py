"""Adding a teacher's translations to a prepared folder."""

import logging
from typing import Any

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.generators.batching import beam_search, translate_rows

logger = logging.getLogger(__name__)


def distill(folder: PreparedFolder, teacher: Any, beam: int, max_tokens: int, origin: str) -> None:
    """Translate the training sources, and store the result as the distilled targets."""
    sources = folder.sources("train")
    limit = teacher.encoder.max_positions()
    empty, long = int((sources.sizes <= 1).sum()), int((sources.sizes > limit).sum())
    if empty or long:
        logger.warning(
            "%d empty sources, and %d of over %d tokens, get an empty translation",
            empty,
            long,
            limit,
        )
    generator = beam_search(teacher, folder.target_dictionary, beam)
    rows = translate_rows(generator, teacher, sources, max_tokens, "distilling")
    folder.store_distilled("train", rows, f"{origin}, beam {beam}")
