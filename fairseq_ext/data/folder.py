"""The prepared folder: a stock `data-bin`, plus distilled targets, fertilities and links."""

import glob
import hashlib
import uuid
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path

import numpy as np
from filelock import FileLock

from fairseq_ext.data.dictionaries import digest_dictionary
from fairseq_ext.data.manifest import Manifest, Part
from fairseq_ext.data.storage import Row, Rows, digest_rows, has_rows, read_rows, write_rows
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import find_drafts, remove, staged
from fairseq_ext.files.text import Extent, read_lines
from fairseq_ext.ops.fertility import MAX_FERTILITY
from fairseq_ext.tokenization.languages import DATASET, language_pairs

DISTILLED = "distilled"
REFERENCES = "references"
TARGET_CHOICES = ("auto", DISTILLED, REFERENCES)
EXTRA = "train_extra"
"""The split of source text without references. Once distilled, it is trained on with `train`."""
AGREEMENT = "has no references, so its scores measure agreement with the teacher's translations"
ORDER_TRUSTED = "order-trusted"
"""An empty file, by which later commands know of `prepare --trust-order`."""


def reference_path(folder: Path, split: str, lang: str) -> Path:
    return folder / "references" / f"{split}.{lang}"


class PreparedFolder(Vocabularies):
    """One direction of a folder from `fairseq-ext prepare` or `fairseq-preprocess`."""

    def __init__(
        self, path: Path, source_lang: str | None = None, target_lang: str | None = None
    ) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder; make it with `fairseq-ext prepare`")
        manifest = Manifest.read(path)
        super().__init__(path, *_languages(path, manifest, source_lang, target_lang))
        self._dictionary_digests = {
            self.source_lang: digest_dictionary(self.source_dictionary),
            self.target_lang: digest_dictionary(self.target_dictionary),
        }
        self._manifest = manifest or Manifest(
            self.source_lang, self.target_lang, self._dictionary_digests
        )
        for lang, digest in self._dictionary_digests.items():
            if self._manifest.dictionaries.get(lang, digest) != digest:
                raise InputError(
                    f"{path}/dict.{lang}.txt is not the dictionary that this folder was encoded "
                    "with; restore it, or prepare a new folder"
                )

    def splits(self, lang: str | None = None) -> list[str]:
        """The splits that have text in `lang`, by default the source language."""
        lang = lang or self.source_lang
        pairs = self._pairs()
        names = filter(None, (DATASET.fullmatch(file.name) for file in self.path.iterdir()))
        return sorted({n["split"] for n in names if n["lang"] == lang and n["pair"] in pairs})

    def with_extra(self, split: str = "train", kind: str = DISTILLED) -> list[str]:
        """The splits that make up this one, where the targets are of this kind."""
        is_extended = split == "train" and kind == DISTILLED and EXTRA in self.splits()
        return [split, EXTRA] if is_extended else [split]

    def has_references(self, split: str) -> bool:
        return split in self.splits(self.target_lang)

    @property
    def is_source_only(self) -> bool:
        prefixes = (self.path / f"train.{pair}.{self.target_lang}" for pair in self._pairs())
        return "train" in self.splits() and not any(map(has_rows, prefixes))

    @property
    def is_order_trusted(self) -> bool:
        return (self.path / ORDER_TRUSTED).exists()

    def source_text(self, tokens: Row) -> str:
        """Source ids as a sentence, with the subwords joined."""
        return self.source_dictionary.string(tokens, self.subword_scheme)

    def scored_lines(self, split: str) -> list[int]:
        """The lines of a held-out split that count: all but those whose target was dropped."""
        if self.scored_against(split) == REFERENCES:
            return list(range(len(self.sources(split))))
        targets = self.targets(split, DISTILLED)
        lines = np.flatnonzero(targets.sizes > 1).tolist()
        if not lines:
            raise InputError(
                f"all the teacher's translations of {split} in {self.path} were dropped, so there "
                "is nothing to score against; distil with a better teacher"
            )
        return lines

    def scored_against(self, split: str) -> str:
        """The kind of a held-out split's targets: its references, or else the teacher's text."""
        return REFERENCES if self.has_references(split) else self.choose_targets(split, "auto")

    def has_targets(self, split: str) -> bool:
        return self.has_references(split) or self.scored_against(split) == DISTILLED

    def awaiting_targets(self) -> list[str]:
        """The splits for a teacher to translate. Held-out ones come first, as they are short."""
        training = self.with_extra()
        if not self.is_source_only:
            return training
        held_out = (split for split in self.splits() if split not in training)
        return [*filterfalse(self.has_references, held_out), *training]

    def sources(self, split: str) -> Rows:
        prefix = self._stock_prefix(split, self.source_lang)
        return read_rows(prefix, self.source_dictionary, ended=True)

    def targets(self, split: str, kind: str) -> Rows:
        """The references, or the distilled targets."""
        if kind == DISTILLED:
            return self._load_part(split, DISTILLED, self._inputs(split), "distill")
        if self.is_source_only and not self.has_targets(split):
            raise InputError(
                f"{self.path} has source text alone; run `fairseq-ext distill {self.path}`"
            )
        prefix = self._stock_prefix(split, self.target_lang)
        rows = read_rows(prefix, self.target_dictionary, ended=True)
        if len(rows) != (expected := len(self.sources(split))):
            raise InputError(
                f"{prefix} has {len(rows)} lines for {expected} sources; prepare the folder again"
            )
        return rows

    def choose_targets(self, split: str, choice: str) -> str:
        """Resolve `auto`: the distilled targets if the folder has them."""
        if choice != "auto":
            return choice
        return DISTILLED if self._name(split, DISTILLED) in self._manifest.parts else REFERENCES

    def distilled_origin(self, split: str) -> str | None:
        """What made the distilled targets, if they are there, whole and up to date."""
        self._manifest = Manifest.read(self.path) or self._manifest
        try:
            self.targets(split, DISTILLED)
        except InputError:
            return None
        return self._part(split, DISTILLED, "distill").origin

    def scratch(self, split: str, origin: str) -> Path:
        """A place for unfinished work on a split. Other sources or another origin get another."""
        key = hashlib.sha256(repr((origin, self._inputs(split))).encode()).hexdigest()[:16]
        return self.path / "parts" / f".{self._name(split, key)}"

    def lock(self, name: str) -> FileLock:
        """One of this folder's own, also where its files are links to those of another."""
        path = self.path / "parts" / name
        if path.is_symlink():
            path.unlink(missing_ok=True)
        return FileLock(path, mode=path.parent.stat().st_mode & 0o666)

    def original_references(self, split: str, given: Path | None = None) -> list[str] | None:
        """The references as they were before encoding: those `given`, or that `prepare` kept."""
        path = given or reference_path(self.path, split, self.target_lang)
        if not (given or path.is_file()):
            return None
        lines = list(read_lines(path))
        rows = (
            self.targets(split, REFERENCES) if self.has_references(split) else self.sources(split)
        )
        extent = Extent.of(lines)
        count = len(rows)
        # A blank line at the end must not stand in for one that is missing further up.
        if not extent.fits(count) or (rows.sizes[extent.filled :] > 1).any():
            raise InputError(
                f"{path} has {extent}, but the {split} split has {count}; they must match"
            )
        return lines[:count]

    def fertilities(self, split: str, kind: str) -> Rows:
        """One number for each source token. A pair that no fertilities can fit has only zeros."""
        command = (
            "align" if kind == self.choose_targets(split, "auto") else f"align --targets {kind}"
        )
        return self._load_part(split, f"{kind}.fertilities", self._inputs(split, kind), command)

    def links(self, split: str, kind: str) -> Rows | None:
        """Each target token's source position, counted from 1, or 0; if `align` has left those."""
        part = self._manifest.parts.get(self._name(split, f"{kind}.links"))
        if part is None or part.inputs != (inputs := self._inputs(split, kind)):
            return None
        return self._load_part(split, f"{kind}.links", inputs, "align")

    def store_links(
        self, split: str, kind: str, rows: Iterable[Row], limit: int, origin: str
    ) -> None:
        name = self._name(split, f"{kind}.links")
        self._store_part(name, rows, limit, origin, self._inputs(split, kind))

    def store_distilled(self, split: str, rows: Iterable[Row], origin: str) -> None:
        limit = len(self.target_dictionary)
        self._store_part(self._name(split, DISTILLED), rows, limit, origin, self._inputs(split))

    def store_fertilities(self, split: str, kind: str, rows: Iterable[Row], origin: str) -> None:
        name = self._name(split, f"{kind}.fertilities")
        self._store_part(name, rows, MAX_FERTILITY + 1, origin, self._inputs(split, kind))

    def _name(self, split: str, part: str) -> str:
        return f"{split}.{self.source_lang}-{self.target_lang}.{part}"

    def _pairs(self) -> tuple[str, str]:
        return f"{self.source_lang}-{self.target_lang}", f"{self.target_lang}-{self.source_lang}"

    def _stock_prefix(self, split: str, lang: str) -> Path:
        for pair in self._pairs():
            prefix = self.path / f"{split}.{pair}.{lang}"
            if has_rows(prefix):
                return prefix
        raise InputError(f"{self.path} has no '{lang}' side of a split named '{split}'")

    def _inputs(self, split: str, kind: str | None = None) -> dict[str, str]:
        """Digests of what a part depends on: the targets too, if their `kind` is given."""
        inputs = {
            "source dictionary": self._dictionary_digests[self.source_lang],
            "target dictionary": self._dictionary_digests[self.target_lang],
            "sources": digest_rows(self._stock_prefix(split, self.source_lang)),
        }
        if kind == REFERENCES:
            inputs["targets"] = digest_rows(self._stock_prefix(split, self.target_lang))
        elif kind == DISTILLED:
            inputs["targets"] = self._part(split, DISTILLED, "distill").digest
        return inputs

    def _part(self, split: str, part: str, command: str) -> Part:
        name = self._name(split, part)
        if name not in self._manifest.parts:
            raise InputError(f"{self.path} has no {name}; run `fairseq-ext {command} {self.path}`")
        return self._manifest.parts[name]

    def _load_part(self, split: str, part: str, inputs: dict[str, str], command: str) -> Rows:
        record = self._part(split, part, command)
        name = self._name(split, part)
        remedy = f"run `fairseq-ext {command} {self.path}` again"
        if changed := [key for key in inputs if record.inputs.get(key) != inputs[key]]:
            sides = {"sources": self.source_lang}
            if part.startswith(REFERENCES):
                sides["targets"] = self.target_lang
            files = [f"{self._stock_prefix(split, sides[k])}.bin" for k in changed if k in sides]
            doubt = f", unless {' or '.join(files)} is damaged" if files else ""
            raise InputError(f"{name} was made for other {' and '.join(changed)}; {remedy}{doubt}")
        prefix = self.path / record.prefix
        if not Path(f"{prefix}.idx").is_file() or digest_rows(prefix) != record.digest:
            raise InputError(
                f"the files of {name} are missing or damaged ({prefix}.bin, {prefix}.idx); {remedy}"
            )
        return read_rows(prefix)

    def _store_part(
        self, name: str, rows: Iterable[Row], limit: int, origin: str, inputs: dict[str, str]
    ) -> None:
        # The rows go to a new folder, and replacing the manifest is the one step that adopts them.
        prefix = Path("parts", f"{name}.{uuid.uuid4().hex[:8]}", "rows")
        # Each such folder has a name of its own, so `staged` cannot find what killed runs left.
        abandoned = find_drafts(self.path / "parts", f"{glob.escape(name)}.{'?' * 8}")
        with staged(self.path / prefix.parent) as draft:
            draft.mkdir()
            write_rows(draft / prefix.name, rows, limit)
        for stale in abandoned:
            remove(stale)
        part = Part(prefix.as_posix(), digest_rows(self.path / prefix), origin, inputs)
        with self.lock(".lock"):
            self._manifest = Manifest.read(self.path) or self._manifest
            replaced = self._manifest.parts.get(name)
            self._manifest.parts[name] = part
            self._manifest.write(self.path)
        # What lies behind a symbolic link may be another folder's part too.
        if replaced and not (self.path / "parts").is_symlink():
            for old in (self.path / "parts").iterdir():
                if old.name == Path(replaced.prefix).parent.name:
                    remove(old)


def _languages(
    path: Path, manifest: Manifest | None, source: str | None, target: str | None
) -> tuple[str, str]:
    """The direction that was asked for, completed from the folder's own."""
    if source and target:
        return source, target
    if manifest:
        pairs = {(manifest.source_lang, manifest.target_lang)}
    else:
        pairs = language_pairs(file.name for file in path.iterdir())
    if source or target:
        pairs |= {(other, one) for one, other in pairs}
        pairs = {pair for pair in pairs if pair[0] == source or pair[1] == target}
    if len(pairs) != 1:
        raise InputError(f"cannot tell which language pair in {path} is meant; give -s and -t")
    return pairs.pop()
