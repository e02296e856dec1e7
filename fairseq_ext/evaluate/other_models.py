"""The rows of a translator that is no student, once it is known to suit the folder."""

from dataclasses import dataclass

from fairseq import utils

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.evaluate.generate_flags import GenerateFlags
from fairseq_ext.evaluate.quality import Score, TranslationTest
from fairseq_ext.evaluate.task_search import TaskSearch, translation_task
from fairseq_ext.nat.teacher.loading import check_dictionaries, inferred_languages
from fairseq_ext.tokenization.languages import UNNAMED_LANGUAGES


@dataclass
class OtherModel:
    """A checkpoint with one row's flags.

    Each search has its own copy of the model, which a generator changes. So none is kept, and a
    device holds one such model at a time, however many rows there are.
    """

    checkpoint: Checkpoint
    flags: GenerateFlags
    folder: PreparedFolder
    split: str
    placement: Placement
    doubts: list[str]
    """Why the model may not suit the folder, as notes for its row."""

    def build_search(self) -> TaskSearch:
        return TaskSearch(self.checkpoint, self.flags, self.folder, self.split, self.placement)

    def measure(self, test: TranslationTest, name: str, singles: int | None) -> Score:
        """Translate the test's split under the row's seed, and time and score that."""
        search = self.build_search()
        with utils.set_torch_seed(self.flags.seed):
            score = test.measure_system(name, search, singles, search.lines)
        score.engine = search.engine
        score.signature = search.signature
        score.notes += self.doubts
        return score


def check_other_model(
    checkpoint: Checkpoint,
    flags_of_rows: list[list[str]],
    folder: PreparedFolder,
    split: str,
    placement: Placement,
) -> dict[str, OtherModel]:
    """Try a checkpoint with each row's flags, and return the rows by their settings in words."""
    task = translation_task(checkpoint)
    parsed = [GenerateFlags(words, task, str(checkpoint.path)) for words in flags_of_rows]
    doubts = _check_suits(checkpoint, folder)
    rows = {}
    for flags in parsed:
        model = OtherModel(checkpoint, flags, folder, split, placement, doubts)
        rows[model.build_search().settings] = model
    return rows


def _check_suits(checkpoint: Checkpoint, folder: PreparedFolder) -> list[str]:
    """Refuse a model that does not suit the folder. Return a note on what no file can settle.

    The model's text could not settle it either: a weak model writes as badly as one whose
    dictionary has another order.
    """
    source_lang = folder.source_lang
    target_lang = folder.target_lang
    trained_on = checkpoint.check_direction(source_lang, target_lang)
    if not all(trained_on):
        trained_on = inferred_languages(checkpoint, None, source_lang, target_lang)

    doubts = []
    if not check_dictionaries(checkpoint, folder, str(checkpoint.path)):
        doubts.append(
            "its dictionaries were not found, and its scores hold only if they are those of "
            f"{folder.path}; copy its dict.LANG.txt files beside it to have that checked"
        )
    if trained_on not in ((source_lang, target_lang), UNNAMED_LANGUAGES):
        trained_source, trained_target = trained_on
        doubts.append(
            f"it was trained to translate {trained_source} to {trained_target}, and is scored on "
            f"{source_lang} to {target_lang}"
        )
    return doubts
