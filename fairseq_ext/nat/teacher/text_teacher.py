"""A Hugging Face translator that teaches by its text alone."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from filelock import FileLock

from fairseq_ext.data.screening import Drops, Screening
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.files.staging import digest_files, staged
from fairseq_ext.files.text import count_lines, read_lines
from fairseq_ext.hf.model_files import fingerprint
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.nat.teacher.chunks import ChunkedTranslation, Progress, Shard
from fairseq_ext.runtime.batching import Output, Row, System, in_batches

logger = logging.getLogger(__name__)

CHUNK = 1000
"""The lines of a chunk. With another number, the chunks of a stopped run would not fit."""
_KEY_DIGITS = 16


class TextTeacher:
    """A Hugging Face translator with its beam search, from lines of text to lines of text."""

    def __init__(self, translator: EncoderDecoder, beam: int, max_tokens: int) -> None:
        self._translator = translator
        self._beam = beam
        self._max_tokens = max_tokens

    def translate(self, lines: Sequence[str], progress: Progress = lambda _: None) -> list[str]:
        """Translate each line.

        One that is blank or too long, or whose translation does not end, gets a blank.
        """
        translator = self._translator
        sources: dict[int, list[int]] = {}
        for number, line in enumerate(lines):
            if not line:
                continue
            tokens = translator.encode(line)
            if len(tokens) <= translator.positions:
                sources[number] = tokens
        progress(len(lines) - len(sources))

        def translate_batch(batch: list[Row]) -> list[str]:
            return translator.translate([list(source) for source in batch], self._beam)

        translations = in_batches(
            translate_batch, list(sources.values()), self._max_tokens, progress=progress
        )
        by_number = dict(zip(sources, translations, strict=True))
        return [by_number.get(number, "") for number in range(len(lines))]

    def translate_file(self, source: Path, out: Path, shard: Shard, screening: Screening) -> None:
        """Translate a file, in chunks that outlast a stopped run. The last shard writes `out`.

        It stops if too many translations would be dropped. Else `out` has them all, for the user
        to read, and `prepare --distilled` drops them.
        """
        _FileTranslation(self, source, out, screening).run(shard)

    def translation_key(self, source: Path) -> str:
        """Digest all that the translation of a file depends on.

        A stopped run's chunks are found by it, so it must stay the same from release to release.
        """
        origin = (self._fingerprint, self._translator.direction, self._beam, digest_files([source]))
        return hashlib.sha256(repr(origin).encode()).hexdigest()[:_KEY_DIGITS]

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._translator.name)


class _FileTranslation(ChunkedTranslation[str]):
    """The translation of one text file into another. Neither is ever in memory as a whole."""

    def __init__(self, teacher: TextTeacher, source: Path, out: Path, screening: Screening) -> None:
        self._teacher = teacher
        self._source = source
        self._out = out
        description = f"the translation of {source}"
        super().__init__(source.name, description, count_lines(source), CHUNK, screening)

    @cached_property
    def _scratch(self) -> Path:
        key = self._teacher.translation_key(self._source)
        return self._out.with_name(f".{self._out.name}.{key}")

    def _chunk_path(self, chunk: range) -> Path:
        return self._scratch / str(chunk.start)

    def _lock(self) -> FileLock:
        return FileLock(self._out.with_name(".translate.lock"))

    def _is_stored(self) -> bool:
        return self._out.exists() and not self._scratch.exists()

    def _read_sources(self, lines: Iterable[int]) -> Iterator[tuple[int, str]]:
        """Yield the number and the text of each of these lines, which ascend."""
        numbered_sources = enumerate(read_lines(self._source))
        for wanted in lines:
            for line, source in numbered_sources:
                if line == wanted:
                    yield line, source
                    break

    def _translate_lines(self, lines: Sequence[int], progress: Progress) -> list[str]:
        sources = [source for _, source in self._read_sources(lines)]
        return self._teacher.translate(sources, progress)

    def _translate_chunks(self, chunks: list[range], progress: Progress) -> Iterator[list[str]]:
        numbered_sources = self._read_sources(chain.from_iterable(chunks))
        for chunk in chunks:
            sources = [source for _, source in islice(numbered_sources, len(chunk))]
            yield self._teacher.translate(sources, progress)

    def _write_chunk(self, path: Path, translations: list[str]) -> None:
        text = "".join(f"{translation}\n" for translation in translations)
        path.write_bytes(text.encode())

    def _read_chunks(self, paths: list[Path]) -> Iterator[str]:
        for path in paths:
            yield from read_lines(path)

    def _judge(self, lines: Iterable[int], translations: Iterable[str]) -> Drops:
        numbered_sources = self._read_sources(lines)
        pairs = (
            (line, source, translation)
            for (line, source), translation in zip(numbered_sources, translations, strict=False)
        )
        return self._screening.find_drops(pairs)

    def _store(self, paths: list[Path], drops: Drops) -> None:
        with staged(self._out) as draft, draft.open("wb") as stream:
            for path in paths:
                stream.write(path.read_bytes())
        logger.info("wrote %s", self._out)


class TextSearch(System):
    """A `TextTeacher` from a folder's source ids to its target ids, to compare with a student."""

    source_limit = 2**30  # The teacher has a limit of its own, in its own tokens.

    def __init__(self, teacher: TextTeacher, vocabularies: Vocabularies) -> None:
        self._teacher = teacher
        # It runs from target to source: it spells out source ids, and encodes target text.
        self._reverse_tokenizer = vocabularies.target_tokenizer()

    def translate(self, sources: Sequence[Row]) -> list[Output]:
        tokenizer = self._reverse_tokenizer
        source_texts = [tokenizer.text(source) for source in sources]
        outputs = []
        for translation in self._teacher.translate(source_texts):
            subwords = tokenizer.cut(translation)
            known_subwords = tokenizer.split_unknown(subwords)
            outputs.append(Output(tokenizer.encode(known_subwords)))
        return outputs
