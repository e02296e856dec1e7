"""The prepared folder: a stock `data-bin`, plus distilled targets, fertilities and links.

What is added to the `data-bin` is a *part*, which the manifest lists with digests of its inputs. A
`kind` says which targets are meant: the distilled ones, or the references.
"""

import glob
import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from fairseq_ext.data.manifest import Manifest, Part
from fairseq_ext.data.storage import (
    Row,
    Rows,
    digest_rows,
    has_rows,
    read_rows,
    sentence_lengths,
    write_rows,
)
from fairseq_ext.data.vocabularies import Vocabularies, digest_dictionary
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import (
    ANY_TAG,
    READ_WRITE_BITS,
    find_drafts,
    random_tag,
    remove_path,
    staged,
)
from fairseq_ext.files.text import LineCount, read_lines
from fairseq_ext.ops.fertility import MAX_FERTILITY
from fairseq_ext.tokenization.languages import DATASET_FILE, language_pairs

DISTILLED = "distilled"
REFERENCES = "references"
TARGET_CHOICES = ("auto", DISTILLED, REFERENCES)
EXTRA = "train_extra"
"""The split of source text without references. Once distilled, it is trained on with `train`."""
AGREEMENT = "has no references, so its scores measure agreement with the teacher's translations"
ORDER_TRUSTED = "order-trusted"
"""An empty file, by which later commands know of `prepare --trust-order`."""

_PARTS = "parts"
_SCRATCH_KEY_LENGTH = 16


def dataset_name(split: str, languages: tuple[str, str], suffix: str) -> str:
    """Name a dataset as fairseq does. The suffix is a side's language, or says what a part is."""
    source_lang, target_lang = languages
    return f"{split}.{source_lang}-{target_lang}.{suffix}"


def reference_path(folder: Path, split: str, lang: str) -> Path:
    """Give the path at which a folder keeps one side of a held-out split as text."""
    return folder / "references" / f"{split}.{lang}"


class PreparedFolder(Vocabularies):
    """One direction of a folder from `fairseq-ext prepare` or `fairseq-preprocess`."""

    def __init__(
        self, path: Path, source_lang: str | None = None, target_lang: str | None = None
    ) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder; make it with `fairseq-ext prepare`")
        manifest = Manifest.read(path)
        source_lang, target_lang = _choose_direction(path, manifest, source_lang, target_lang)
        super().__init__(path, source_lang, target_lang)
        self._dictionary_digests = {
            source_lang: digest_dictionary(self.source_dictionary),
            target_lang: digest_dictionary(self.target_dictionary),
        }
        if manifest is None:
            manifest = Manifest(source_lang, target_lang, self._dictionary_digests)
        self._manifest = manifest
        for lang, digest in self._dictionary_digests.items():
            if lang in manifest.dictionaries and manifest.dictionaries[lang] != digest:
                raise InputError(
                    f"{path}/dict.{lang}.txt is not the dictionary that this folder was encoded "
                    "with; restore it, or prepare a new folder"
                )

    # What the folder has.

    def splits(self, lang: str | None = None) -> list[str]:
        """List the splits that have text in `lang`, by default the source language."""
        lang = lang or self.source_lang
        directions = self._both_directions()
        splits = set()
        for file in self.path.iterdir():
            dataset = DATASET_FILE.fullmatch(file.name)
            if dataset and dataset["lang"] == lang and dataset["pair"] in directions:
                splits.add(dataset["split"])
        return sorted(splits)

    def with_extra(self, split: str = "train", kind: str = DISTILLED) -> list[str]:
        """List a split, and after it the extra split if that is trained on with these targets."""
        if split == "train" and kind == DISTILLED and EXTRA in self.splits():
            return [split, EXTRA]
        return [split]

    def held_out_splits(self) -> list[str]:
        return [split for split in self.splits() if split not in ("train", EXTRA)]

    def splits_to_distill(self) -> list[str]:
        """List the splits for a teacher to translate. Held-out ones are short, and come first."""
        if not self.is_source_only:
            return self.with_extra()
        held_out = [split for split in self.held_out_splits() if not self.has_references(split)]
        return held_out + self.with_extra()

    @property
    def is_source_only(self) -> bool:
        """Whether there is a training split, and it has no references."""
        return "train" in self.splits() and self._find_side("train", self.target_lang) is None

    @property
    def is_order_trusted(self) -> bool:
        return (self.path / ORDER_TRUSTED).exists()

    def has_references(self, split: str) -> bool:
        return split in self.splits(self.target_lang)

    def has_targets(self, split: str) -> bool:
        """Whether a split has references, or else distilled targets."""
        return self.has_references(split) or self._has_part(split, DISTILLED)

    def choose_targets(self, split: str, choice: str) -> str:
        """Turn a choice of targets into a kind. `auto` is the distilled ones if there are any."""
        if choice != "auto":
            return choice
        return DISTILLED if self._has_part(split, DISTILLED) else REFERENCES

    def scored_against(self, split: str) -> str:
        """Give the kind of a held-out split's targets: its references, or else the teacher's."""
        if self.has_references(split):
            return REFERENCES
        return self.choose_targets(split, "auto")

    def scored_lines(self, split: str) -> list[int]:
        """List the lines of a held-out split that count: all but those whose target was dropped."""
        if self.scored_against(split) == REFERENCES:
            return list(range(len(self.sources(split))))
        target_lengths = sentence_lengths(self.targets(split, DISTILLED))
        lines = np.flatnonzero(target_lengths > 0).tolist()
        if not lines:
            raise InputError(
                f"all the teacher's translations of {split} in {self.path} were dropped, so there "
                "is nothing to score against; distil with a better teacher"
            )
        return lines

    def distilled_origin(self, split: str) -> str | None:
        """Say what made the distilled targets, if they are there, whole and up to date."""
        self._reload_manifest()
        try:
            self.targets(split, DISTILLED)
        except InputError:
            return None
        return self._listed_part(split, DISTILLED, command="distill").origin

    # Reading.

    def sources(self, split: str) -> Rows:
        prefix = self._side_prefix(split, self.source_lang)
        return read_rows(prefix, self.source_dictionary, ended=True)

    def source_text(self, tokens: Row) -> str:
        """Turn source ids into a sentence, with the subwords joined."""
        return self.source_dictionary.string(tokens, self.subword_scheme)

    def targets(self, split: str, kind: str) -> Rows:
        """Open a split's references, or its distilled targets."""
        if kind == DISTILLED:
            return self._load_part(split, DISTILLED, self._input_digests(split), command="distill")
        if self.is_source_only and not self.has_targets(split):
            raise InputError(
                f"{self.path} has source text alone; run `fairseq-ext distill {self.path}`"
            )
        prefix = self._side_prefix(split, self.target_lang)
        references = read_rows(prefix, self.target_dictionary, ended=True)
        source_count = len(self.sources(split))
        if len(references) != source_count:
            raise InputError(
                f"{prefix} has {len(references)} lines for {source_count} sources; "
                "prepare the folder again"
            )
        return references

    def original_references(self, split: str, given: Path | None = None) -> list[str] | None:
        """Read the references as they were before encoding, from `given` or as `prepare` kept them.

        The result is None if there is neither.
        """
        path = given
        if path is None:
            path = reference_path(self.path, split, self.target_lang)
            if not path.is_file():
                return None
        lines = list(read_lines(path))
        line_count = LineCount.of(lines)
        if self.has_references(split):
            lengths = sentence_lengths(self.targets(split, REFERENCES))
        else:
            lengths = sentence_lengths(self.sources(split))
        # A blank line at the end must not stand in for one that is missing further up.
        ends_too_early = (lengths[line_count.filled :] > 0).any()
        if ends_too_early or not line_count.fits(len(lengths)):
            raise InputError(
                f"{path} has {line_count}, but the {split} split has {len(lengths)}; "
                "they must match"
            )
        return lines[: len(lengths)]

    def fertilities(self, split: str, kind: str) -> Rows:
        """Open the fertility of each source token. A pair that none can fit has only zeros."""
        command = "align"
        if kind != self.choose_targets(split, "auto"):
            command += f" --targets {kind}"
        inputs = self._input_digests(split, kind)
        return self._load_part(split, f"{kind}.fertilities", inputs, command)

    def links(self, split: str, kind: str) -> Rows | None:
        """Open each target token's source position, counted from 1, with 0 for no link.

        The result is None unless `align` has left links for these very targets.
        """
        suffix = f"{kind}.links"
        part = self._manifest.parts.get(self._part_name(split, suffix))
        if part is None:
            return None
        inputs = self._input_digests(split, kind)
        if part.inputs != inputs:
            return None
        return self._load_part(split, suffix, inputs, command="align")

    # Writing. Each `origin` names the teacher, file or aligner that the rows come from.

    def store_distilled(self, split: str, rows: Iterable[Row], origin: str) -> None:
        name = self._part_name(split, DISTILLED)
        limit = len(self.target_dictionary)
        self._store_part(name, rows, limit, origin, self._input_digests(split))

    def store_fertilities(self, split: str, kind: str, rows: Iterable[Row], origin: str) -> None:
        name = self._part_name(split, f"{kind}.fertilities")
        self._store_part(name, rows, MAX_FERTILITY + 1, origin, self._input_digests(split, kind))

    def store_links(
        self, split: str, kind: str, rows: Iterable[Row], limit: int, origin: str
    ) -> None:
        """Store rows of source positions, which are all below `limit`."""
        name = self._part_name(split, f"{kind}.links")
        self._store_part(name, rows, limit, origin, self._input_digests(split, kind))

    def scratch(self, split: str, origin: str) -> Path:
        """Give the path for unfinished work on a split. Other sources or origins get another."""
        job = repr((origin, self._input_digests(split)))
        key = hashlib.sha256(job.encode()).hexdigest()[:_SCRATCH_KEY_LENGTH]
        return self.path / _PARTS / f".{self._part_name(split, key)}"

    def lock(self, name: str) -> FileLock:
        """Make a lock that is this folder's own, also where its files are links to another's."""
        path = self.path / _PARTS / name
        if path.is_symlink():
            path.unlink(missing_ok=True)
        return FileLock(path, mode=path.parent.stat().st_mode & READ_WRITE_BITS)

    # The datasets of the stock `data-bin`.

    def _both_directions(self) -> tuple[str, str]:
        """Give the two ways in which a file's name may hold the languages, this direction first."""
        return f"{self.source_lang}-{self.target_lang}", f"{self.target_lang}-{self.source_lang}"

    def _find_side(self, split: str, lang: str) -> Path | None:
        """Find the prefix of the dataset that has a split's text in `lang`."""
        for direction in self._both_directions():
            prefix = self.path / f"{split}.{direction}.{lang}"
            if has_rows(prefix):
                return prefix
        return None

    def _side_prefix(self, split: str, lang: str) -> Path:
        prefix = self._find_side(split, lang)
        if prefix is None:
            raise InputError(f"{self.path} has no '{lang}' side of a split named '{split}'")
        return prefix

    # The added parts. Each `command` is the one that makes the part, for a message.

    def _part_name(self, split: str, suffix: str) -> str:
        return dataset_name(split, (self.source_lang, self.target_lang), suffix)

    def _has_part(self, split: str, suffix: str) -> bool:
        return self._part_name(split, suffix) in self._manifest.parts

    def _reload_manifest(self) -> None:
        """Take in the parts that other processes have added."""
        stored = Manifest.read(self.path)
        if stored is not None:
            self._manifest = stored

    def _input_digests(self, split: str, kind: str | None = None) -> dict[str, str]:
        """Compute the digests of what a part depends on: the targets too, if `kind` is given."""
        inputs = {
            "source dictionary": self._dictionary_digests[self.source_lang],
            "target dictionary": self._dictionary_digests[self.target_lang],
            "sources": digest_rows(self._side_prefix(split, self.source_lang)),
        }
        if kind == REFERENCES:
            inputs["targets"] = digest_rows(self._side_prefix(split, self.target_lang))
        elif kind == DISTILLED:
            inputs["targets"] = self._listed_part(split, DISTILLED, command="distill").digest
        return inputs

    def _listed_part(self, split: str, suffix: str, command: str) -> Part:
        """Get the manifest's entry for a part that must be there."""
        name = self._part_name(split, suffix)
        if name not in self._manifest.parts:
            raise InputError(f"{self.path} has no {name}; run `fairseq-ext {command} {self.path}`")
        return self._manifest.parts[name]

    def _load_part(self, split: str, suffix: str, inputs: dict[str, str], command: str) -> Rows:
        """Open a part, once it is known to be whole and to have been made from these inputs."""
        part = self._listed_part(split, suffix, command)
        name = self._part_name(split, suffix)
        remedy = f"run `fairseq-ext {command} {self.path}` again"
        changed = [key for key, digest in inputs.items() if part.inputs.get(key) != digest]
        if changed:
            message = f"{name} was made for other {' and '.join(changed)}; {remedy}"
            suspects = self._changed_files(split, suffix, changed)
            if suspects:
                message += f", unless {' or '.join(suspects)} is damaged"
            raise InputError(message)
        prefix = self.path / part.prefix
        if not Path(f"{prefix}.idx").is_file() or digest_rows(prefix) != part.digest:
            raise InputError(
                f"the files of {name} are missing or damaged ({prefix}.bin, {prefix}.idx); {remedy}"
            )
        return read_rows(prefix)

    def _changed_files(self, split: str, suffix: str, changed_inputs: list[str]) -> list[str]:
        """Name the stock datasets among a part's changed inputs. Damage changes a digest too."""
        langs = []
        if "sources" in changed_inputs:
            langs.append(self.source_lang)
        if "targets" in changed_inputs and suffix.startswith(REFERENCES):
            langs.append(self.target_lang)
        return [f"{self._side_prefix(split, lang)}.bin" for lang in langs]

    def _store_part(
        self, name: str, rows: Iterable[Row], limit: int, origin: str, inputs: dict[str, str]
    ) -> None:
        """Write rows to a new subfolder, and adopt them in one step, by replacing the manifest."""
        prefix = Path(_PARTS, f"{name}.{random_tag()}", "rows")
        # Each such folder has a name of its own, so `staged` cannot find what killed runs left.
        abandoned = find_drafts(self.path / _PARTS, f"{glob.escape(name)}.{ANY_TAG}")
        with staged(self.path / prefix.parent) as draft:
            draft.mkdir()
            write_rows(draft / prefix.name, rows, limit)
        for stale in abandoned:
            remove_path(stale)

        part = Part(prefix.as_posix(), digest_rows(self.path / prefix), origin, inputs)
        with self.lock(".lock"):
            self._reload_manifest()
            replaced = self._manifest.parts.get(name)
            self._manifest.parts[name] = part
            self._manifest.write(self.path)
        if replaced:
            self._remove_part(replaced)

    def _remove_part(self, part: Part) -> None:
        """Remove a part's subfolder. Whatever the manifest says, nothing outside `parts` goes."""
        parts_folder = self.path / _PARTS
        if parts_folder.is_symlink():  # What lies behind it may be another folder's part too.
            return
        name = Path(part.prefix).parent.name
        for subfolder in parts_folder.iterdir():
            if subfolder.name == name:
                remove_path(subfolder)


def _choose_direction(
    path: Path, manifest: Manifest | None, source: str | None, target: str | None
) -> tuple[str, str]:
    """Complete the languages that were asked for from the folder's own."""
    if source and target:
        return source, target
    if manifest:
        directions = {(manifest.source_lang, manifest.target_lang)}
    else:
        directions = language_pairs(file.name for file in path.iterdir())
    if source or target:  # One language may also ask for the opposite direction.
        directions |= {(second, first) for first, second in directions}
        directions = {
            (first, second) for first, second in directions if first == source or second == target
        }
    if len(directions) != 1:
        raise InputError(f"cannot tell which language pair in {path} is meant; give -s and -t")
    return directions.pop()
