"""Loading a teacher for a prepared folder, once its dictionaries are known to match.

They are compared with the folder's where they can be found. Otherwise the teacher has to show, on
the folder's pairs, that it reads the ids as its own.
"""

from itertools import zip_longest
from pathlib import Path

import numpy as np
from fairseq import utils
from fairseq.data import Dictionary

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.data.vocabularies import Vocabularies, find_dictionary, load_dictionary
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import evenly_spaced
from fairseq_ext.generate.scoring import score_texts
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.nat.teacher.model import Teacher, build_teacher
from fairseq_ext.tokenization.languages import UNNAMED_LANGUAGES, language_pairs
from fairseq_ext.tokenization.special_ids import EOS

_TRIAL_PAIRS = 100
_FREQUENCY_BANDS = 4


def load_teacher(path: Path, folder: Vocabularies, dictionary: Path | None = None) -> Teacher:
    """Load a teacher: frozen, in evaluation mode, and on the CPU.

    `dictionary` is the file or folder of --teacher-dict.
    """
    checkpoint = Checkpoint(path)
    found_both = check_dictionaries(checkpoint, folder, "the teacher", dictionary)
    teacher = build_teacher(checkpoint, folder.source_dictionary, folder.target_dictionary)
    if not found_both:
        _check_on_pairs(teacher, path, folder)
    return teacher


def check_dictionaries(
    checkpoint: Checkpoint, folder: Vocabularies, name: str, dictionary: Path | None = None
) -> bool:
    """Refuse a model of the other direction, or one whose dictionaries are not the folder's.

    The result tells whether both of its dictionaries were found. `name` is for the message.
    """
    saved_source, saved_target = checkpoint.check_direction(folder.source_lang, folder.target_lang)

    def check_side(lang: str, saved_lang: str | None, expected: Dictionary) -> bool:
        file = _find_dictionary(checkpoint, lang, saved_lang, dictionary)
        if file is None:
            return False
        symbol_pairs = zip_longest(load_dictionary(file).symbols, expected.symbols)
        for index, (symbol, expected_symbol) in enumerate(symbol_pairs):
            if symbol != expected_symbol:
                raise InputError(
                    f"{name}'s dictionary {file} differs from {folder.path}/dict.{lang}.txt: "
                    f"symbol {index} is {symbol!r}, not {expected_symbol!r}; prepare the data "
                    f"with {name}'s --dict"
                )
        return True

    found_source = check_side(folder.source_lang, saved_source, folder.source_dictionary)
    found_target = check_side(folder.target_lang, saved_target, folder.target_dictionary)
    return found_source and found_target


def teacher_vocabularies(
    checkpoint: Checkpoint, source: str | None, target: str | None, dictionary: Path | None
) -> Vocabularies:
    """Open the dictionaries and subwords that a teacher was trained with.

    A language that is not given is the teacher's own. Its subword model lies beside its
    dictionaries, or else beside its checkpoint.
    """
    saved_source, saved_target = checkpoint.check_direction(source, target)
    if saved_source and saved_target:
        own_source = saved_source
        own_target = saved_target
    else:
        own_source, own_target = inferred_languages(checkpoint, dictionary, source, target)
    source = source or own_source
    target = target or own_target

    source_file = _require_dictionary(checkpoint, source, saved_source, dictionary)
    target_file = _require_dictionary(checkpoint, target, saved_target, dictionary)
    vocabularies = Vocabularies(source_file.parent, source, target, [source_file, target_file])
    if not vocabularies.subword_files:
        vocabularies.path = checkpoint.path.parent
    return vocabularies


def inferred_languages(
    checkpoint: Checkpoint, dictionary: Path | None, source: str | None, target: str | None
) -> tuple[str, str]:
    """Find a model's languages from its training folder, and refuse the other direction.

    Without --source-lang, fairseq takes the direction of that folder, and does not save it.
    """
    for place in _places_to_search(checkpoint, dictionary):
        if not place.is_dir():
            continue
        directions = language_pairs(file.name for file in place.iterdir())
        if len(directions) != 1:
            continue
        own_source, own_target = directions.pop()
        if source == own_target or target == own_source:
            raise checkpoint.direction_error(own_source, own_target)
        return own_source, own_target
    return UNNAMED_LANGUAGES


def _places_to_search(checkpoint: Checkpoint, given: Path | None) -> list[Path]:
    """Return where a model's dictionaries may be: as given, or beside it or with its data."""
    if given:
        return [given]
    places = [checkpoint.path.parent]
    data = getattr(checkpoint.cfg.task, "data", None)
    if data:
        first_folder = utils.split_paths(data)[0]
        if first_folder:
            places.append(Path(first_folder))
    return places


def _find_dictionary(
    checkpoint: Checkpoint, lang: str, saved_lang: str | None, given: Path | None
) -> Path | None:
    """Find a model's dictionary of one side, under our name for its language or the saved one."""
    if given and given.is_file():
        return given
    file = find_dictionary(_places_to_search(checkpoint, given), [lang, saved_lang or lang])
    if given and not file:
        raise InputError(f"--teacher-dict {given} is no dictionary, and holds no dict.{lang}.txt")
    return file


def _require_dictionary(
    checkpoint: Checkpoint, lang: str, saved_lang: str | None, given: Path | None
) -> Path:
    file = _find_dictionary(checkpoint, lang, saved_lang, given)
    if file is not None:
        return file
    message = (
        f"found no dictionary for {checkpoint.path}; give the folder that it was trained on as "
        "--teacher-dict"
    )
    if lang in UNNAMED_LANGUAGES:
        message += ", and its languages as -s and -t"
    raise InputError(message)


def _check_on_pairs(teacher: Teacher, path: Path, vocabularies: Vocabularies) -> None:
    """Refuse a teacher that cannot translate the folder's pairs.

    With the same words in another order, it would load, and write rubbish.
    """
    remedy = "give the dictionary that it was trained with as --teacher-dict"
    found = _find_pairs(vocabularies)
    if found is None:
        raise InputError(
            f"found no dictionary for {path}, and {vocabularies.path} has no pairs to try it on; "
            f"{remedy}"
        )
    folder, split = found
    if not _beats_token_frequencies(teacher, folder, split):
        raise InputError(
            f"{path} cannot translate the pairs of {folder.path}, so its dictionary seems to have "
            f"another order; {remedy}"
        )


def _find_pairs(vocabularies: Vocabularies) -> tuple[PreparedFolder, str] | None:
    """Return the prepared folder of these dictionaries and a split of it that has references."""
    try:
        folder = PreparedFolder(
            vocabularies.path, vocabularies.source_lang, vocabularies.target_lang
        )
        for split in ["train", *folder.splits()]:
            if folder.has_references(split):
                return folder, split
    except InputError:  # It may hold nothing but dictionaries.
        pass
    return None


def _beats_token_frequencies(teacher: Teacher, folder: PreparedFolder, split: str) -> bool:
    """Return whether a teacher predicts references better than their tokens' frequencies alone do.

    Dictionaries of one language start alike, so common and rare tokens are judged apart.
    """
    sources = folder.sources(split)
    targets = folder.targets(split, REFERENCES)
    source_limit, target_limit = teacher.max_positions()
    fitting = np.flatnonzero((sources.sizes <= source_limit) & (targets.sizes <= target_limit))
    lines = fitting[evenly_spaced(len(fitting), _TRIAL_PAIRS)]
    prompts = [Prompt([EOS], sources[line].tolist()) for line in lines]
    references = [targets[line].tolist() for line in lines]
    tokens = []
    for reference in references:
        tokens.extend(reference)
    if not tokens:
        return False

    scored = score_texts(FairseqModel(teacher), prompts, references, "the teacher")
    teacher_log_probs = -np.concatenate([reference.losses for reference in scored])
    frequencies = np.bincount(tokens) / len(tokens)
    gains = teacher_log_probs - np.log(frequencies[tokens])
    gains_by_id = gains[np.argsort(tokens)]
    bands = np.array_split(gains_by_id, min(_FREQUENCY_BANDS, len(tokens)))
    return all(band.mean() > 0 for band in bands)
