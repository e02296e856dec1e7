"""The distilled corpus as a plain `data-bin`, for models and tasks that know nothing of ours."""

import logging
import shutil
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_ext.data.folder import DISTILLED, PreparedFolder, reference_path
from fairseq_ext.data.storage import joined_rows, write_rows
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import read_exact_lines

logger = logging.getLogger(__name__)


def write_distilled_corpus(folder: PreparedFolder, out: Path) -> None:
    """Write the distilled pairs as `train`, the extra ones last, and then the other splits.

    A held-out split loses only the lines whose translation by the teacher was dropped.
    """
    languages = (folder.source_lang, folder.target_lang)
    parts = folder.with_extra()
    dictionaries = folder.source_dictionary, folder.target_dictionary
    targets = joined_rows(folder.targets(part, DISTILLED) for part in parts)
    splits = {"train": [joined_rows(map(folder.sources, parts)), targets]}
    for split in (split for split in folder.splits() if split not in parts):
        splits[split] = [folder.sources(split)]
        if folder.has_targets(split):
            splits[split].append(folder.targets(split, folder.scored_against(split)))
    # Our own task leaves these out, but a stock one would learn to write nothing.
    usable = np.flatnonzero((splits["train"][0].sizes > 1) & (targets.sizes > 1)).tolist()
    kept = {split: folder.scored_lines(split) for split in splits if split != "train"}
    kept["train"] = usable

    with new_folder(out) as draft:
        for split, sides in splits.items():
            for lang, dictionary, rows in zip(languages, dictionaries, sides, strict=False):
                name = f"{split}.{'-'.join(languages)}.{lang}"
                chosen = (rows[i] for i in tqdm(kept[split], name, unit=" lines"))
                write_rows(draft / name, chosen, len(dictionary))
        copies = {draft / file.name: file for file in folder.subword_files}
        for lang, file in zip(languages, folder.files, strict=True):
            copies[draft / f"dict.{lang}.txt"] = file
        for copy, original in copies.items():
            shutil.copyfile(original, copy)
        for split in splits.keys() - {"train"}:
            for lang in languages:
                original = reference_path(folder.path, split, lang)
                dropped = set(range(len(splits[split][0]))).difference(kept[split])
                _copy_without(original, dropped, reference_path(draft, split, lang))
    empty = len(targets) - len(usable)
    logger.info("wrote %s: %d training pairs; %d had an empty side", out, len(usable), empty)


def _copy_without(original: Path, dropped: set[int], copy: Path) -> None:
    """Copy a text file, if it is there, without these lines."""
    if not original.is_file():
        return
    copy.parent.mkdir(exist_ok=True)
    with copy.open("w", encoding="utf-8", newline="") as stream:
        for line, text in enumerate(read_exact_lines(original)):
            if line not in dropped:
                stream.write(text)
