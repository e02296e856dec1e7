"""Loading a student for a prepared folder, once its dictionaries are known to match."""

from pathlib import Path

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.vocabularies import Vocabularies, digest_dictionary
from fairseq_ext.errors import InputError
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.student.settings import Settings, set_default


def bind_dictionaries(args: Settings, folder: Vocabularies) -> None:
    """Note a folder's languages and dictionaries in a new model's settings, or check saved ones."""
    source = folder.source_lang
    target = folder.target_lang
    saved_languages = set_default(args, "nat_languages", [source, target])
    if saved_languages == [target, source]:
        raise InputError(f"this student translates {target} to {source}, the other direction")

    digests = [
        digest_dictionary(folder.source_dictionary),
        digest_dictionary(folder.target_dictionary),
    ]
    saved_digests = set_default(args, "nat_dictionaries", digests)
    if saved_digests != digests:
        raise InputError(
            f"this student was trained with other dictionaries than {folder.path} has; "
            "prepare the data with the student's --dict"
        )


def is_student(checkpoint: Checkpoint) -> bool:
    return issubclass(checkpoint.model_class, FertilityTransformer)


def read_student(path: Path) -> Checkpoint:
    """Read a checkpoint, and refuse it unless it is a student's."""
    checkpoint = Checkpoint(path)
    if not is_student(checkpoint):
        raise InputError(f"{path} is a {checkpoint.architecture} model; --path takes a student")
    return checkpoint


def student_vocabularies(checkpoint: Checkpoint, folder: Path) -> Vocabularies:
    """Open a folder's dictionaries and subwords, in the direction that a student translates.

    An early student from Hydra has stored no languages, and takes the folder's own direction.
    """
    languages = getattr(checkpoint.cfg.model, "nat_languages", None)
    if not languages:
        return PreparedFolder(folder)
    source, target = languages
    return Vocabularies(folder, source, target)


def load_student(checkpoint: Checkpoint, folder: Vocabularies) -> FertilityTransformer:
    """Build a checkpoint's student: frozen, in evaluation mode, and on the CPU."""
    bind_dictionaries(checkpoint.cfg.model, folder)
    return checkpoint.build_model(folder.source_dictionary, folder.target_dictionary)
