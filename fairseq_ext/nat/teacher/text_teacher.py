"""A Hugging Face translator that teaches by its text alone."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from fairseq_ext.data.screening import Screening
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.files.staging import digest_files, staged
from fairseq_ext.files.text import count_lines, read_lines
from fairseq_ext.hf.model_files import fingerprint
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.nat.teacher.distillation import Shard
from fairseq_ext.runtime.batching import Output, Row, System, in_batches

logger = logging.getLogger(__name__)

CHUNK = 1000


class TextTeacher:
    def __init__(self, translator: EncoderDecoder, beam: int, max_tokens: int) -> None:
        self._translator = translator
        self._beam = beam
        self._max_tokens = max_tokens

    def translate(
        self, lines: Sequence[str], progress: Callable[[int], object] = lambda _: None
    ) -> list[str]:
        """A line that is blank or too long, or whose translation does not end, gets a blank."""
        translator = self._translator
        rows = {i: translator.encode(line) for i, line in enumerate(lines) if line}
        rows = {i: row for i, row in rows.items() if len(row) <= translator.positions}
        progress(len(lines) - len(rows))

        def work(batch: Any) -> list[str]:
            return translator.translate(batch, self._beam)

        texts = in_batches(work, [*rows.values()], self._max_tokens, progress=progress)
        found = dict(zip(rows, texts, strict=True))
        return [found.get(i, "") for i in range(len(lines))]

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._translator.name)

    def translate_file(self, source: Path, out: Path, shard: Shard, screening: Screening) -> None:
        """Translate in chunks that outlast a stopped run. The shard that ends last writes `out`.

        It stops if too many translations would be dropped. Else `out` has them all, for the user
        to read, and `prepare --distilled` drops them.
        """
        translator = self._translator
        total = count_lines(source)
        origin = self._fingerprint, translator.direction, self._beam
        key = hashlib.sha256(repr((*origin, digest_files([source]))).encode()).hexdigest()[:16]
        scratch = out.with_name(f".{out.name}.{key}")
        lines = read_lines(source)
        sizes = {
            scratch / str(start): min(CHUNK, total - start) for start in range(0, total, CHUNK)
        }
        mine = {path for path in list(sizes)[shard.number :: shard.total] if not path.exists()}
        if mine:
            self._try_sample(source, screening.trial_lines(total), screening)
        with tqdm(desc=source.name, total=sum(sizes[p] for p in mine), unit=" sentences") as bar:
            for path, size in sizes.items():
                chunk = list(islice(lines, size))
                if path in mine:
                    texts = self.translate(chunk, bar.update)
                    with staged(path) as draft:
                        draft.write_bytes("".join(f"{text}\n" for text in texts).encode())
        with FileLock(out.with_name(".translate.lock")):
            if all(path.exists() for path in sizes):
                translations = chain.from_iterable(map(read_lines, sizes))
                drops = screening.judge(zip(count(), read_lines(source), translations))
                drops.check(f"the translation of {source}")
                with staged(out) as draft, draft.open("wb") as stream:
                    stream.writelines(path.read_bytes() for path in sizes)
                shutil.rmtree(scratch, ignore_errors=True)
                logger.info("wrote %s", out)

    def _try_sample(self, source: Path, lines: list[int], screening: Screening) -> None:
        """Stop before the long work if too many translations of these lines would be dropped."""
        if not lines:
            return
        wanted = set(lines)
        sample = [text for line, text in enumerate(read_lines(source)) if line in wanted]
        with tqdm(desc="trying the teacher", total=len(sample), unit=" sentences") as bar:
            translations = self.translate(sample, bar.update)
        drops = screening.judge(zip(lines, sample, translations, strict=True))
        drops.check(f"in a trial, the translation of {source}")


class TextSearch(System):
    """The same teacher between a folder's ids, for comparing it with a student."""

    source_limit = 2**30

    def __init__(self, teacher: TextTeacher, words: Vocabularies) -> None:
        self._teacher = teacher
        self._reverse = words.target_tokenizer()

    def translate(self, sources: Sequence[Row]) -> list[Output]:
        reverse = self._reverse
        texts = self._teacher.translate([reverse.text(source) for source in sources])
        return [Output(reverse.encode(reverse.fit(reverse.cut(text)))) for text in texts]
