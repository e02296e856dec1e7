"""From raw parallel text to a prepared folder."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from fairseq.data import Dictionary
from tqdm import tqdm

from fairseq_ext.data.dictionaries import dictionary_text, digest_dictionary, load_dictionary
from fairseq_ext.data.folder import EXTRA, reference_path
from fairseq_ext.data.manifest import Manifest
from fairseq_ext.data.storage import write_rows
from fairseq_ext.data.subwords import train_sentencepiece
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import Extent, find_text, name_lines, read_lines
from fairseq_ext.languages import CODE
from fairseq_ext.runtime.subwords import SENTENCEPIECE, SentencePieces, Subwords
from fairseq_ext.runtime.tokenizer import describe_unknown, encode

logger = logging.getLogger(__name__)

_MAX_UNKNOWN_SHARE = 0.2
_MOST_CHARACTERS = (
    500  # Text from the web has thousands of strays, which would each take a subword.
)


@dataclass
class Vocabulary:
    """The subword model and the joint dictionary to use. What is None is learnt from the text."""

    sentencepiece: Path | None
    dictionary: Path | None
    size: int
    separate: bool = False
    """Learn a dictionary for each language, in place of a joint one."""


def prepare(
    languages: tuple[str, str],
    prefixes: dict[str, str],
    vocabulary: Vocabulary,
    out: Path,
    extra: Path | None = None,
) -> None:
    """Encode PREFIX.LANG of each split into the new folder `out`, line for line.

    `extra` is more source text. It adds nothing to the vocabulary, since the teacher never sees it.
    """
    source, target = languages
    if source == target or not all(map(CODE.fullmatch, languages)):
        raise InputError(
            "-s and -t must differ, and hold only letters, digits, _ and inner hyphens"
        )
    if vocabulary.dictionary and not vocabulary.sentencepiece:
        raise InputError("--dict needs the --sentencepiece model whose pieces it lists")
    if vocabulary.dictionary and vocabulary.separate:
        raise InputError("--dict is a joint dictionary; leave out --separate-dictionaries")
    files = {
        split: [find_text(Path(f"{prefix}.{lang}")) for lang in languages]
        for split, prefix in prefixes.items()
    }
    if extra:
        files[EXTRA] = [find_text(extra)]

    with new_folder(out) as draft:
        counts = {split: _count_lines(*sides) for split, sides in files.items()}
        leaks = _leaks(files) if extra else set()

        def lines_of(file: Path, split: str = "train") -> Iterator[str]:
            return islice(read_lines(file), counts[split])

        def training_lines(step: str, sides: list[Path] = files["train"]) -> Iterator[str]:
            lines = chain.from_iterable(map(lines_of, sides))
            return iter(tqdm(lines, step, len(sides) * counts["train"], unit=" lines"))

        if vocabulary.sentencepiece:
            pieces = SentencePieces(vocabulary.sentencepiece)
            shutil.copyfile(vocabulary.sentencepiece, draft / SENTENCEPIECE)
        else:
            letters = len(set(chain.from_iterable(training_lines("counting characters"))))
            lines = training_lines("learning subwords")
            model = train_sentencepiece(lines, vocabulary.size, letters > _MOST_CHARACTERS)
            (draft / SENTENCEPIECE).write_bytes(model)
            pieces = SentencePieces(draft / SENTENCEPIECE)

        def learn(sides: list[Path]) -> Dictionary:
            lines = training_lines("counting subwords", sides)
            return _build_dictionary(map(pieces.cut, lines), pieces.vocabulary(), len(sides) > 1)

        if vocabulary.dictionary:
            both = [load_dictionary(vocabulary.dictionary)] * 2
            pieces.check_dictionary(both[0].symbols)
        elif vocabulary.separate:
            both = [learn([side]) for side in files["train"]]
        else:
            both = [learn(files["train"])] * 2
        dictionaries = dict(zip(languages, both, strict=True))

        for split, sides in files.items():
            for (lang, dictionary), file in zip(dictionaries.items(), sides, strict=False):
                bar = tqdm(lines_of(file, split), f"{split}.{lang}", counts[split], unit=" lines")
                sentences = _cut_checked(pieces, bar, file, is_target=lang == target)
                if split == EXTRA:
                    sentences = ([] if n in leaks else one for n, one in enumerate(sentences, 1))
                rows = encode_checked(dictionary, sentences, file, split == "train", pieces)
                write_rows(draft / f"{split}.{source}-{target}.{lang}", rows, len(dictionary))
                if split not in ("train", EXTRA):
                    _keep_text(lines_of(file, split), reference_path(draft, split, lang))
        for lang, dictionary in dictionaries.items():
            file = draft / f"dict.{lang}.txt"
            if vocabulary.dictionary:
                file.write_text(dictionary_text(vocabulary.dictionary) + "\n", "utf-8")
            else:
                dictionary.save(str(file))
        digests = {lang: digest_dictionary(dictionaries[lang]) for lang in languages}
        Manifest(source, target, digests).write(draft)
    logger.info("wrote %s: %s lines, %s symbols", out, counts, [len(d) for d in both])


def encode_checked(
    dictionary: Dictionary,
    sentences: Iterable[list[str]],
    file: Path,
    strict: bool = True,
    subwords: Subwords | None = None,
) -> Iterator[list[int]]:
    """Encode a file's sentences, and report the unknown tokens. `strict` refuses very many.

    With `subwords`, a piece that the dictionary lacks is cut into those that it has.
    """
    total = lacking = unknown = 0
    for sentence in sentences:
        row = encode(dictionary.indices, sentence)
        total += len(sentence)
        lacking += row.count(dictionary.unk())
        if subwords and dictionary.unk() in row:
            row = encode(dictionary.indices, subwords.fit(sentence, dictionary.indices))
        unknown += row.count(dictionary.unk())
        yield row
    if strict and lacking > _MAX_UNKNOWN_SHARE * total:
        message = describe_unknown(lacking, total, file)
        raise InputError(f"{message}; the two do not use the same subwords")
    if unknown:
        logger.warning(describe_unknown(unknown, total, file))


def _cut_checked(
    pieces: SentencePieces, lines: Iterable[str], file: Path, is_target: bool
) -> Iterator[list[str]]:
    """Cut lines into subwords. Report the blank ones, and the targets that this changes."""
    blank, changed = [], []
    for number, line in enumerate(lines, 1):
        sentence = pieces.cut(line)
        if not line:
            blank.append(number)
        elif is_target and pieces.join(sentence) != line:
            changed.append(number)
        yield sentence
    if blank:
        logger.warning("%s is blank at %s", file, name_lines(blank))
    if changed:
        logger.warning(
            "the subword model rewrites characters of %s at %s, so no model can write those",
            file,
            name_lines(changed),
        )


def _count_lines(*sides: Path) -> int:
    """Blank lines at the end do not count, unless the other side has text there."""
    extents = [Extent.of(read_lines(file)) for file in sides]
    for file, extent in zip(sides, extents, strict=True):
        if not extent.filled:
            raise InputError(f"{file} is empty")
    count = max(extent.filled for extent in extents)
    if not all(extent.fits(count) for extent in extents):
        raise InputError(
            f"{sides[0]} has {extents[0]} but {sides[1]} has {extents[1]}; they must match"
        )
    return count


def _leaks(files: dict[str, list[Path]]) -> set[int]:
    """The extra lines that are held-out sources, on which a student would then score too well.

    They are stored empty, so that the others keep their numbers.
    """
    sources = (files[split][0] for split in files.keys() - {"train", EXTRA})
    held_out = {line.casefold() for file in sources for line in read_lines(file)} - {""}
    (extra,) = files[EXTRA]
    found = [n for n, line in enumerate(read_lines(extra), 1) if line.casefold() in held_out]
    if found:
        message = "dropped %d validation or test sources from %s, at %s"
        logger.info(message, len(found), extra, name_lines(found))
    return set(found)


def _build_dictionary(
    sentences: Iterable[list[str]], vocabulary: list[str], is_joint: bool
) -> Dictionary:
    """New text may be cut into pieces that the training text never is, so those come in too.

    One language's own dictionary takes the pieces that are written in its characters.
    """
    dictionary, counts = Dictionary(), Counter(chain.from_iterable(sentences))
    characters = set("".join(counts))
    unseen = (piece for piece in vocabulary if is_joint or characters.issuperset(piece))
    for piece, count in (dict.fromkeys(unseen, 0) | counts).items():
        dictionary.add_symbol(piece, count)
    dictionary.finalize()
    return dictionary


def _keep_text(lines: Iterable[str], copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    with copy.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(f"{line}\n" for line in lines)
