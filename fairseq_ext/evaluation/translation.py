"""Quality and speed of several ways to translate one split."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from sacrebleu.metrics import BLEU, CHRF

from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.generators.batching import translate_rows


class System(NamedTuple):
    generator: Any
    model: Any


@dataclass
class Score:
    bleu: float
    chrf: float
    sentences_per_second: float
    translations: list[str]


class TranslationTest:
    """Scores joined subwords against the original references, where the folder has them."""

    def __init__(self, folder: PreparedFolder, split: str, max_tokens: int) -> None:
        self._folder, self._max_tokens = folder, max_tokens
        self._sources = folder.sources(split)
        rows = folder.targets(split, REFERENCES)
        self.references = folder.original_references(split) or [
            folder.target_text(rows[i], unknown="UNKNOWN") for i in range(len(rows))
        ]
        self._bleu, self._chrf = (kind(references=[self.references]) for kind in (BLEU, CHRF))

    @property
    def signature(self) -> str:
        return str(self._bleu.get_signature())

    def source(self, line: int) -> str:
        return self._folder.source_dictionary.string(
            self._sources[line], self._folder.subword_scheme
        )

    def score(self, name: str, system: System) -> Score:
        start = time.perf_counter()
        rows = list(translate_rows(*system, self._sources, self._max_tokens, name))
        speed = len(rows) / (time.perf_counter() - start)
        texts = [self._folder.target_text(row) for row in rows]
        bleu, chrf = (metric.corpus_score(texts, None).score for metric in (self._bleu, self._chrf))
        return Score(bleu, chrf, speed, texts)
