"""Loading a student for a prepared folder, once its dictionaries are known to match."""

from argparse import Namespace
from pathlib import Path

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.dictionaries import digest_dictionary
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.nat.student.arguments import set_default
from fairseq_ext.nat.student.model import FertilityTransformer


def bind_dictionaries(args: Namespace, folder: Vocabularies) -> None:
    """Note languages and dictionaries in a new model's saved arguments; check an old model's."""
    languages = [folder.source_lang, folder.target_lang]
    if set_default(args, "nat_languages", languages) == languages[::-1]:
        raise InputError(
            f"this student translates {languages[1]} to {languages[0]}, the other direction"
        )
    digests = [digest_dictionary(d) for d in (folder.source_dictionary, folder.target_dictionary)]
    if set_default(args, "nat_dictionaries", digests) != digests:
        raise InputError(
            f"this student was trained with other dictionaries than {folder.path} has; "
            "prepare the data with the student's --dict"
        )


def is_student(checkpoint: Checkpoint) -> bool:
    return issubclass(checkpoint.kind, FertilityTransformer)


def read_student(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path)
    if not is_student(checkpoint):
        raise InputError(f"{path} is a {checkpoint.architecture} model; --path takes a student")
    return checkpoint


def student_vocabularies(checkpoint: Checkpoint, folder: Path) -> Vocabularies:
    """Those of the student's own direction. An early one from Hydra has none: then the folder's."""
    languages = getattr(checkpoint.cfg.model, "nat_languages", None)
    return Vocabularies(folder, *languages) if languages else PreparedFolder(folder)


def load_student(checkpoint: Checkpoint, folder: Vocabularies) -> FertilityTransformer:
    """A frozen student in evaluation mode, on the CPU."""
    bind_dictionaries(checkpoint.cfg.model, folder)
    return checkpoint.build(folder.source_dictionary, folder.target_dictionary)
