"""Loading a student for a prepared folder, once its dictionaries are known to match."""

from pathlib import Path
from typing import Any

from fairseq_ext.data.dictionaries import digest_dictionary
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.generators.decoding import Decoding, speed_up
from fairseq_ext.models.checkpoint import Checkpoint
from fairseq_ext.models.device import Placement
from fairseq_ext.models.nat_fertility import FertilityTransformer


def bind_dictionaries(args: Any, folder: Vocabularies) -> None:
    """Note languages and dictionaries in a new model's saved arguments; check an old model's."""
    languages = [folder.source_lang, folder.target_lang]
    if vars(args).setdefault("nat_languages", languages) == languages[::-1]:
        raise InputError(
            f"this student translates {languages[1]} to {languages[0]}, the other direction"
        )
    digests = [digest_dictionary(d) for d in (folder.source_dictionary, folder.target_dictionary)]
    if vars(args).setdefault("nat_dictionaries", digests) != digests:
        raise InputError(
            f"this student was trained with other dictionaries than {folder.path} has; "
            "prepare the data with the student's --dict"
        )


def read_student(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path)
    if not issubclass(checkpoint.kind, FertilityTransformer):
        raise InputError(f"{path} is a {checkpoint.architecture} model; --path takes a student")
    return checkpoint


def load_student(
    checkpoint: Checkpoint, folder: Vocabularies, placement: Placement, decoding: Decoding
) -> FertilityTransformer:
    """The student, ready to decode."""
    bind_dictionaries(checkpoint.cfg.model, folder)
    model = checkpoint.build(folder.source_dictionary, folder.target_dictionary)
    return speed_up(model.to(*placement), decoding)
