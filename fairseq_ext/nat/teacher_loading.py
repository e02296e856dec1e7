"""Loading a teacher for a prepared folder, once its dictionaries are known to match."""

import logging
from itertools import zip_longest
from pathlib import Path

from fairseq import utils
from fairseq.models.transformer import TransformerModelBase

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.dictionaries import find_dictionary, load_dictionary
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.nat.teacher import build_teacher

logger = logging.getLogger(__name__)


def load_teacher(
    path: Path, folder: Vocabularies, dictionary: Path | None = None
) -> TransformerModelBase:
    """A frozen teacher in evaluation mode, on the CPU."""
    checkpoint = Checkpoint(path)
    languages = folder.source_lang, folder.target_lang
    saved = checkpoint.check_direction(*languages)

    dictionaries = folder.source_dictionary, folder.target_dictionary
    for lang, saved_lang, ours in zip(languages, saved, dictionaries, strict=True):
        file = _find_dictionary(checkpoint, [lang, saved_lang or lang], dictionary)
        if file is None:
            logger.warning(
                "found no '%s' dictionary for %s: its size is compared, but its order is "
                "unchecked; give --teacher-dict",
                lang,
                path,
            )
            continue
        pairs = enumerate(zip_longest(load_dictionary(file).symbols, ours.symbols))
        for index, (their_symbol, our_symbol) in pairs:
            if their_symbol != our_symbol:
                raise InputError(
                    f"the teacher's dictionary {file} differs from {folder.path}/dict.{lang}.txt: "
                    f"symbol {index} is {their_symbol!r}, not {our_symbol!r}; prepare the data "
                    "with the teacher's --dict"
                )
    return build_teacher(checkpoint, *dictionaries)


def _find_dictionary(checkpoint: Checkpoint, langs: list[str], given: Path | None) -> Path | None:
    if given and given.is_file():
        return given
    data = utils.split_paths(getattr(checkpoint.cfg.task, "data", None) or "")[:1]
    places = [given] if given else [checkpoint.path.parent, *map(Path, filter(None, data))]
    file = find_dictionary(places, langs)
    if given and not file:
        raise InputError(
            f"--teacher-dict {given} is no dictionary, and holds no dict.{langs[0]}.txt"
        )
    return file
