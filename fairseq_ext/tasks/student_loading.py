"""Loading a student for a prepared folder, once its dictionaries are known to match."""

from pathlib import Path
from typing import Any

from fairseq_ext.data.dictionaries import digest_dictionary
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.models.checkpoint import Checkpoint
from fairseq_ext.models.nat_fertility import FertilityTransformer


def bind_dictionaries(args: Any, folder: PreparedFolder) -> None:
    """Note the dictionaries in a new model's arguments, which are saved; check an old model's."""
    digests = [digest_dictionary(d) for d in (folder.source_dictionary, folder.target_dictionary)]
    if vars(args).setdefault("nat_dictionaries", digests) != digests:
        raise InputError(
            f"this student was trained with other dictionaries than {folder.path} has; "
            "prepare the data with the student's --dict"
        )


def load_student(path: Path, folder: PreparedFolder) -> FertilityTransformer:
    """A frozen student in evaluation mode, on the CPU."""
    checkpoint = Checkpoint(path)
    if not issubclass(checkpoint.kind, FertilityTransformer):
        raise InputError(f"{path} is a {checkpoint.architecture} model; --path takes a student")
    bind_dictionaries(checkpoint.cfg.model, folder)
    return checkpoint.build(folder.source_dictionary, folder.target_dictionary)
