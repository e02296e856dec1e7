"""The rows of a translator that is no student, once it is known to suit the folder."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from fairseq import utils

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import spread
from fairseq_ext.evaluate.generate_flags import GenerateFlags
from fairseq_ext.evaluate.quality import Score, TranslationTest
from fairseq_ext.evaluate.task_search import TaskSearch, translation_task
from fairseq_ext.languages import UNNAMED
from fairseq_ext.nat.teacher_loading import check_dictionaries, inferred_languages
from fairseq_ext.runtime.batching import translate_rows

_TRIAL_LINES = 100
_TRIAL_BATCH_TOKENS = 1024
_LEAST_RARE_SHARE = 0.1
"""A model must find so many of the rare tokens. Copying the source finds fewer."""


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

    def build_search(self) -> TaskSearch:
        return TaskSearch(self.checkpoint, self.flags, self.folder, self.split, self.placement)

    def run(self, test: TranslationTest, name: str, singles: int | None) -> Score:
        search = self.build_search()
        with utils.set_torch_seed(self.flags.seed):
            score = test.run(name, search, singles, search.lines)
        score.engine = search.engine
        score.signature = search.signature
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
    doubt = _find_doubt(checkpoint, folder)
    rows = {}
    for flags in parsed:
        model = OtherModel(checkpoint, flags, folder, split, placement)
        search = model.build_search()
        if doubt and not _finds_rare_tokens(search, folder, split):
            raise InputError(doubt)
        doubt = None
        rows[search.settings] = model
    return rows


def _find_doubt(checkpoint: Checkpoint, folder: PreparedFolder) -> str | None:
    """Refuse a model that does not suit the folder. If no file can tell, word the doubt."""
    path = checkpoint.path
    ours = folder.source_lang, folder.target_lang
    own = checkpoint.check_direction(*ours)
    if not all(own):
        own = inferred_languages(checkpoint, None, *ours)
    has_dictionaries = check_dictionaries(checkpoint, folder, str(path))
    if own not in (ours, UNNAMED):
        return f"{path} translates {own[0]} to {own[1]}, and not {ours[0]} to {ours[1]}"
    if not has_dictionaries:
        return (
            f"found no dictionary for {path}, and its text does not show that it has that of "
            f"{folder.path}; copy the dict.LANG.txt files that it was trained with beside it"
        )
    return None


def _finds_rare_tokens(search: TaskSearch, folder: PreparedFolder, split: str) -> bool:
    """Tell whether a model writes the rarest quarter of some references' tokens, beyond chance.

    With the same words in another order, a model would load and get a low score that is not its
    own. Dictionaries of one language start alike, so the common tokens tell nothing.
    """
    if not folder.has_targets(split):
        return False
    targets = folder.targets(split, folder.scored_against(split))
    numbers = spread(len(search.lines), _TRIAL_LINES)
    references = [targets[number].tolist() for number in numbers]
    first_rare = np.quantile(np.concatenate(references), 0.75, method="lower")
    wanted = [Counter(token for token in row if token >= first_rare) for row in references]
    lines = [search.lines[number] for number in numbers]
    written = [Counter(one.tokens) for one in translate_rows(search, lines, _TRIAL_BATCH_TOKENS)]

    found = _count_shared(wanted, written)
    by_chance = _count_shared(wanted, written[1:] + written[:1])
    total = sum(tokens.total() for tokens in wanted)
    return found > 2 * by_chance and found >= _LEAST_RARE_SHARE * total


def _count_shared(first: list[Counter[int]], second: list[Counter[int]]) -> int:
    return sum((one & other).total() for one, other in zip(first, second, strict=True))
