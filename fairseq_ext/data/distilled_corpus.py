"""The distilled corpus as a plain `data-bin`, for models and tasks that know nothing of ours."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_ext.data.folder import DISTILLED, PreparedFolder, dataset_name, reference_path
from fairseq_ext.data.storage import Rows, joined_rows, sentence_lengths, write_rows
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import read_exact_lines

logger = logging.getLogger(__name__)


@dataclass
class _Split:
    name: str
    sources: Rows
    targets: Rows | None
    kept_lines: list[int]


def write_distilled_corpus(folder: PreparedFolder, out: Path) -> None:
    """Write the distilled pairs as `train`, the extra ones last, and then the other splits.

    A held-out split loses only the lines whose translation by the teacher was dropped.
    """
    train = _load_training(folder)
    held_out = [_load_held_out(folder, name) for name in folder.held_out_splits()]

    with new_folder(out) as draft:
        _write_datasets(folder, train, draft)
        for split in held_out:
            _write_datasets(folder, split, draft)
            _copy_references(folder, split, draft)
        for file in folder.subword_files:
            shutil.copyfile(file, draft / file.name)
        source_file, target_file = folder.files
        shutil.copyfile(source_file, draft / f"dict.{folder.source_lang}.txt")
        shutil.copyfile(target_file, draft / f"dict.{folder.target_lang}.txt")

    kept = len(train.kept_lines)
    empty = len(train.sources) - kept
    logger.info("wrote %s: %d training pairs; %d had an empty side", out, kept, empty)


def _load_training(folder: PreparedFolder) -> _Split:
    """Join the distilled training splits, and choose the pairs that have text on both sides.

    Our own task leaves the others out, but a stock one would learn to write nothing.
    """
    names = folder.with_extra()
    targets = joined_rows(folder.targets(name, DISTILLED) for name in names)
    sources = joined_rows(folder.sources(name) for name in names)
    has_both_sides = (sentence_lengths(sources) > 0) & (sentence_lengths(targets) > 0)
    return _Split("train", sources, targets, np.flatnonzero(has_both_sides).tolist())


def _load_held_out(folder: PreparedFolder, name: str) -> _Split:
    sources = folder.sources(name)
    targets = None
    if folder.has_targets(name):
        targets = folder.targets(name, folder.scored_against(name))
    return _Split(name, sources, targets, folder.scored_lines(name))


def _write_datasets(folder: PreparedFolder, split: _Split, out: Path) -> None:
    """Write the kept lines of each side that a split has."""
    languages = (folder.source_lang, folder.target_lang)

    def write_side(rows: Rows, lang: str, limit: int) -> None:
        name = dataset_name(split.name, languages, lang)
        kept_rows = (rows[line] for line in tqdm(split.kept_lines, name, unit=" lines"))
        write_rows(out / name, kept_rows, limit)

    write_side(split.sources, folder.source_lang, len(folder.source_dictionary))
    if split.targets is not None:
        write_side(split.targets, folder.target_lang, len(folder.target_dictionary))


def _copy_references(folder: PreparedFolder, split: _Split, out: Path) -> None:
    """Copy a held-out split's text, where the folder has it, without the dropped lines."""
    dropped = set(range(len(split.sources))) - set(split.kept_lines)
    for lang in (folder.source_lang, folder.target_lang):
        original = reference_path(folder.path, split.name, lang)
        if not original.is_file():
            continue
        copy = reference_path(out, split.name, lang)
        copy.parent.mkdir(exist_ok=True)
        with copy.open("w", encoding="utf-8", newline="") as stream:
            for line, text in enumerate(read_exact_lines(original)):
                if line not in dropped:
                    stream.write(text)
