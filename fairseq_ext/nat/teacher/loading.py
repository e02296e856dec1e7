"""Loading a teacher for a prepared folder, once its dictionaries are known to match."""

from itertools import zip_longest
from pathlib import Path

from fairseq import utils

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.dictionaries import find_dictionary, load_dictionary
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.nat.teacher.check import translates
from fairseq_ext.nat.teacher.model import Teacher, build_teacher
from fairseq_ext.tokenization.languages import UNNAMED, language_pairs


def load_teacher(path: Path, folder: Vocabularies, dictionary: Path | None = None) -> Teacher:
    """A frozen teacher in evaluation mode, on the CPU."""
    checkpoint = Checkpoint(path)
    is_checked = check_dictionaries(checkpoint, folder, "the teacher", dictionary)
    teacher = build_teacher(checkpoint, folder.source_dictionary, folder.target_dictionary)
    if not is_checked:
        _check_on_pairs(teacher, path, folder)
    return teacher


def check_dictionaries(
    checkpoint: Checkpoint, folder: Vocabularies, name: str, dictionary: Path | None = None
) -> bool:
    """Refuse a model of the other direction, or one whose dictionaries are not the folder's.

    The result tells whether both of its dictionaries were found. `name` is for the message.
    """
    languages = folder.source_lang, folder.target_lang
    saved = checkpoint.check_direction(*languages)

    dictionaries = folder.source_dictionary, folder.target_dictionary
    is_checked = True
    for lang, saved_lang, ours in zip(languages, saved, dictionaries, strict=True):
        file = _find_dictionary(checkpoint, [lang, saved_lang or lang], dictionary)
        if file is None:
            is_checked = False
            continue
        pairs = enumerate(zip_longest(load_dictionary(file).symbols, ours.symbols))
        for index, (their_symbol, our_symbol) in pairs:
            if their_symbol != our_symbol:
                raise InputError(
                    f"{name}'s dictionary {file} differs from {folder.path}/dict.{lang}.txt: "
                    f"symbol {index} is {their_symbol!r}, not {our_symbol!r}; prepare the data "
                    f"with {name}'s --dict"
                )
    return is_checked


def teacher_vocabularies(
    checkpoint: Checkpoint, source: str | None, target: str | None, dictionary: Path | None
) -> Vocabularies:
    """Those that it was trained with. Its subwords lie beside those, or beside itself."""
    saved = checkpoint.check_direction(source, target)
    own = [*filter(None, saved)]
    if len(own) < 2:
        own = [*inferred_languages(checkpoint, dictionary, source, target)]
    source = source or own[0]
    target = target or own[1]
    files = []
    for lang, saved_lang in zip((source, target), saved, strict=True):
        if not (file := _find_dictionary(checkpoint, [lang, saved_lang or lang], dictionary)):
            unnamed = ", and its languages as -s and -t" * (lang in UNNAMED)
            raise InputError(
                f"found no dictionary for {checkpoint.path}; give the folder that it was trained "
                f"on as --teacher-dict{unnamed}"
            )
        files.append(file)
    words = Vocabularies(files[0].parent, source, target, files)
    if not words.subword_files:
        words.path = checkpoint.path.parent
    return words


def inferred_languages(
    checkpoint: Checkpoint, dictionary: Path | None, source: str | None, target: str | None
) -> tuple[str, str]:
    """Find a model's languages from its training folder, and refuse the other direction.

    Without --source-lang, fairseq takes the direction of that folder, and does not save it.
    """
    for place in filter(Path.is_dir, _places(checkpoint, dictionary)):
        pairs = language_pairs(file.name for file in place.iterdir())
        if len(pairs) == 1:
            own = pairs.pop()
            if source == own[1] or target == own[0]:
                raise checkpoint.other_direction(*own)
            return own
    return UNNAMED


def _check_on_pairs(teacher: Teacher, path: Path, words: Vocabularies) -> None:
    """With the same words in another order, a teacher would load, and write rubbish."""
    remedy = "give the dictionary that it was trained with as --teacher-dict"
    try:
        folder = PreparedFolder(words.path, words.source_lang, words.target_lang)
        split = next(filter(folder.has_references, ("train", *folder.splits())))
    except (InputError, StopIteration):
        raise InputError(
            f"found no dictionary for {path}, and {words.path} has no pairs to try it on; {remedy}"
        ) from None
    if not translates(teacher, folder, split):
        raise InputError(
            f"{path} cannot translate the pairs of {folder.path}, so its dictionary seems to have "
            f"another order; {remedy}"
        )


def _places(checkpoint: Checkpoint, given: Path | None) -> list[Path]:
    data = utils.split_paths(getattr(checkpoint.cfg.task, "data", None) or "")[:1]
    return [given] if given else [checkpoint.path.parent, *map(Path, filter(None, data))]


def _find_dictionary(checkpoint: Checkpoint, langs: list[str], given: Path | None) -> Path | None:
    if given and given.is_file():
        return given
    file = find_dictionary(_places(checkpoint, given), langs)
    if given and not file:
        raise InputError(
            f"--teacher-dict {given} is no dictionary, and holds no dict.{langs[0]}.txt"
        )
    return file
