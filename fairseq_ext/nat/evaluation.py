"""Quality and speed of several ways to translate one split."""

import time
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest
from tqdm import tqdm

from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.runtime.batching import System, translate_rows


@dataclass
class Score:
    translations: list[str]
    bleu: float
    chrf: float
    adjacent_repeats: float
    """The share of output tokens that equal the one before."""
    sentences_per_second: float | None
    tokenized_bleu: float | None = None
    bleu_p: float | None = None
    chrf_p: float | None = None


def without_repeats(row: list[int]) -> list[int]:
    return [token for token, _ in groupby(row)]


def _p_value(result: Any, score: float, baseline: float) -> float:
    """sacreBLEU counts only the resamples with a larger gap, so it finds a tie significant."""
    return 1.0 if score == baseline else result.p_value


class TranslationTest:
    """Scores joined subwords against the original references, where the folder has them."""

    def __init__(self, folder: PreparedFolder, split: str, max_tokens: int) -> None:
        self._folder, self._max_tokens = folder, max_tokens
        sources, rows = folder.sources(split), folder.targets(split, REFERENCES)
        self._sources = [sources[i].numpy() for i in range(len(sources))]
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

    def run(self, name: str, system: System) -> Score:
        translate_rows(system, self._sources[:1], 1)  # An engine prepares itself at its first use.
        with tqdm(desc=name, total=len(self._sources), unit=" sentences") as bar:
            start = time.perf_counter()
            rows = translate_rows(system, self._sources, self._max_tokens, bar.update)
            speed = len(rows) / (time.perf_counter() - start)
        return self.score(rows, speed)

    def score(self, rows: list[list[int]], speed: float | None = None) -> Score:
        """Each row ends in end-of-sentence."""
        texts = [self._folder.target_text(row) for row in rows]
        bleu, chrf = (metric.corpus_score(texts, None).score for metric in (self._bleu, self._chrf))
        repeats = sum(len(row) - len(without_repeats(row)) for row in rows)
        return Score(texts, bleu, chrf, repeats / max(sum(len(row) - 1 for row in rows), 1), speed)

    def add_tokenized_bleu(self, scores: list[Score]) -> None:
        """Cased BLEU on Moses tokens, which is what Gu et al. report."""
        from sacremoses import MosesTokenizer  # Importing it takes a while.

        moses = MosesTokenizer(self._folder.target_lang)

        def cut(lines: list[str]) -> list[str]:
            return [moses.tokenize(line, return_str=True, escape=False) for line in lines]

        metric = BLEU(tokenize="none", force=True, references=[cut(self.references)])
        for score in scores:
            score.tokenized_bleu = metric.corpus_score(cut(score.translations), None).score

    def add_p_values(self, scores: list[Score], baseline: Score) -> None:
        """sacreBLEU's paired bootstrap, of each other score against `baseline`."""
        others = [score for score in scores if score is not baseline]
        systems: Any = [(str(i), s.translations) for i, s in enumerate([baseline, *others])]
        metrics = {"BLEU": self._bleu, "chrF2": self._chrf}
        _, results = PairedTest(systems, metrics, None, test_type="bs")()
        for score, bleu, chrf in zip(
            others, results["BLEU"][1:], results["chrF2"][1:], strict=True
        ):
            score.bleu_p = _p_value(bleu, score.bleu, baseline.bleu)
            score.chrf_p = _p_value(chrf, score.chrf, baseline.chrf)
