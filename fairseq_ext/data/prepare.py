"""From raw parallel text to a prepared folder."""

import logging
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from fairseq.data import Dictionary
from tqdm import tqdm

from fairseq_ext.data.dictionaries import digest_dictionary, load_dictionary
from fairseq_ext.data.folder import reference_path
from fairseq_ext.data.manifest import Manifest
from fairseq_ext.data.storage import write_rows
from fairseq_ext.data.subwords import train_sentencepiece
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import count_lines, find_text, read_lines
from fairseq_ext.runtime.lexicon import SENTENCEPIECE, encode, load_sentencepiece

logger = logging.getLogger(__name__)

_MAX_UNKNOWN_SHARE = 0.2


@dataclass
class Vocabulary:
    """The subword model and the joint dictionary to use. What is None is learnt from the text."""

    sentencepiece: Path | None
    dictionary: Path | None
    size: int
    separate: bool = False
    """Learn a dictionary for each language, in place of a joint one."""


def prepare(
    languages: tuple[str, str], prefixes: dict[str, str], vocabulary: Vocabulary, out: Path
) -> None:
    """Encode PREFIX.LANG of each split into the new folder `out`, line for line."""
    source, target = languages
    if source == target or not all(re.fullmatch(r"\w+", lang) for lang in languages):
        raise InputError("-s and -t must differ, and hold only letters, digits and underscores")
    if vocabulary.dictionary and not vocabulary.sentencepiece:
        raise InputError("--dict needs the --sentencepiece model whose pieces it lists")
    if vocabulary.dictionary and vocabulary.separate:
        raise InputError("--dict is a joint dictionary; leave out --separate-dictionaries")
    files = {
        split: [find_text(Path(f"{prefix}.{lang}")) for lang in languages]
        for split, prefix in prefixes.items()
    }

    with new_folder(out) as draft:
        counts = {split: _count_pairs(*pair) for split, pair in files.items()}

        def training_lines(step: str, sides: list[Path] = files["train"]) -> Iterator[str]:
            lines = chain.from_iterable(map(read_lines, sides))
            return iter(tqdm(lines, step, len(sides) * counts["train"], unit=" lines"))

        if vocabulary.sentencepiece:
            pieces = load_sentencepiece(vocabulary.sentencepiece)
            shutil.copyfile(vocabulary.sentencepiece, draft / SENTENCEPIECE)
        else:
            model = train_sentencepiece(training_lines("learning subwords"), vocabulary.size)
            (draft / SENTENCEPIECE).write_bytes(model)
            pieces = load_sentencepiece(draft / SENTENCEPIECE)

        def cut(lines: Iterable[str]) -> Iterator[list[str]]:
            return (pieces.encode(line, out_type=str) for line in lines)

        def learn(sides: list[Path]) -> Dictionary:
            return _build_dictionary(cut(training_lines("counting subwords", sides)))

        if vocabulary.dictionary:
            both = [load_dictionary(vocabulary.dictionary)] * 2
        elif vocabulary.separate:
            both = [learn([side]) for side in files["train"]]
        else:
            both = [learn(files["train"])] * 2
        dictionaries = dict(zip(languages, both, strict=True))

        for split, pair in files.items():
            for (lang, dictionary), file in zip(dictionaries.items(), pair, strict=True):
                lines = tqdm(read_lines(file), f"{split}.{lang}", counts[split], unit=" lines")
                rows = encode_checked(dictionary, cut(lines), file, strict=split == "train")
                write_rows(draft / f"{split}.{source}-{target}.{lang}", rows, len(dictionary))
                if split != "train":
                    _keep_text(file, reference_path(draft, split, lang))
        for lang, dictionary in dictionaries.items():
            dictionary.save(str(draft / f"dict.{lang}.txt"))
        digests = {lang: digest_dictionary(dictionaries[lang]) for lang in languages}
        Manifest(source, target, digests).write(draft)
    logger.info("wrote %s: %s pairs, %s symbols", out, counts, [len(d) for d in both])


def encode_checked(
    dictionary: Dictionary, sentences: Iterable[list[str]], file: Path, strict: bool = True
) -> Iterator[list[int]]:
    """Encode a file's sentences, and report the unknown tokens. `strict` refuses very many."""
    total = unknown = 0
    for sentence in sentences:
        row = encode(dictionary.indices, sentence)
        total += len(sentence)
        unknown += row.count(dictionary.unk())
        yield row
    message = f"{unknown} of the {total} tokens in {file} are not in the dictionary"
    if strict and unknown > _MAX_UNKNOWN_SHARE * total:
        raise InputError(f"{message}; the two do not use the same subwords")
    if unknown:
        logger.warning(message)


def _count_pairs(source: Path, target: Path) -> int:
    sources, targets = count_lines(source), count_lines(target)
    if sources != targets:
        raise InputError(
            f"{source} has {sources} lines but {target} has {targets}; they must match"
        )
    if not sources:
        raise InputError(f"{source} and {target} are empty")
    return sources


def _build_dictionary(sentences: Iterable[list[str]]) -> Dictionary:
    dictionary = Dictionary()
    for piece, count in Counter(chain.from_iterable(sentences)).items():
        dictionary.add_symbol(piece, count)
    dictionary.finalize()
    return dictionary


def _keep_text(file: Path, copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    with copy.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(f"{line}\n" for line in read_lines(file))
