"""The distilled corpus as a plain `data-bin`, for models and tasks that know nothing of ours."""

import logging
import shutil
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_ext.data.folder import DISTILLED, PreparedFolder, reference_path
from fairseq_ext.data.storage import joined_rows, write_rows
from fairseq_ext.files.staging import new_folder

logger = logging.getLogger(__name__)


def write_distilled_corpus(folder: PreparedFolder, out: Path) -> None:
    """`train` gets the distilled pairs, the extra ones last. The other splits stay as they are."""
    languages, parts = (folder.source_lang, folder.target_lang), folder.with_extra()
    dictionaries = folder.source_dictionary, folder.target_dictionary
    targets = joined_rows(folder.targets(part, DISTILLED) for part in parts)
    splits = {"train": [joined_rows(map(folder.sources, parts)), targets]}
    for split in (split for split in folder.splits() if split not in parts):
        splits[split] = [folder.sources(split)]
        if folder.has_targets(split):
            splits[split].append(folder.targets(split, folder.scored_against(split)))
    # Our own task leaves these out, but a stock one would learn to write nothing.
    usable = np.flatnonzero((splits["train"][0].sizes > 1) & (targets.sizes > 1)).tolist()

    with new_folder(out) as draft:
        for split, sides in splits.items():
            lines = usable if split == "train" else range(len(sides[0]))
            for lang, dictionary, rows in zip(languages, dictionaries, sides, strict=False):
                name = f"{split}.{'-'.join(languages)}.{lang}"
                chosen = (rows[i] for i in tqdm(lines, name, unit=" lines"))
                write_rows(draft / name, chosen, len(dictionary))
        copies = {draft / file.name: file for file in folder.subword_files}
        for lang, file in zip(languages, folder.files, strict=True):
            copies[draft / f"dict.{lang}.txt"] = file
            for split in splits.keys() - {"train"}:
                copies[reference_path(draft, split, lang)] = reference_path(
                    folder.path, split, lang
                )
        for copy, original in copies.items():
            if original.is_file():
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(original, copy)
    empty = len(targets) - len(usable)
    logger.info("wrote %s: %d training pairs; %d had an empty side", out, len(usable), empty)
