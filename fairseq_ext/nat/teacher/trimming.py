"""Cutting a large vocabulary down to what one direction needs, in a teacher and in its folder."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from fairseq.data import Dictionary
from torch import Tensor, nn
from tqdm import tqdm

from fairseq_ext.checkpoints.averaging import write_checkpoint
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.folder import DISTILLED, REFERENCES, PreparedFolder, reference_path
from fairseq_ext.data.manifest import Manifest
from fairseq_ext.data.storage import Rows, distinct_tokens, write_rows
from fairseq_ext.data.vocabularies import digest_dictionary
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import read_lines
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.text.source import SourceReader
from fairseq_ext.tokenization.joining import is_byte
from fairseq_ext.tokenization.special_ids import EOS, UNK
from fairseq_ext.tokenization.subwords import Subwords
from fairseq_ext.tokenization.tokenizer import Tokenizer, TokenizerConfig, encode_subwords
from fairseq_ext.transformer.special_tokens import SpecialTokensTransformer

logger = logging.getLogger(__name__)

TRIMMED_SIZE = 32_000
"""The tokens that a vocabulary keeps by default."""
_RIDGE = 1e-3
_ASCII = frozenset(chr(code) for code in range(128))


class _Side(NamedTuple):
    """The source's or the target's vocabulary, before and after trimming."""

    lang: str
    old: Dictionary
    new: Dictionary
    kept: Tensor
    """[new vocabulary], each token's old id."""

    @classmethod
    def keeping(cls, kept: Tensor, lang: str, old: Dictionary) -> "_Side":
        new = Dictionary()
        for token in kept[old.nspecial :].tolist():
            new.add_symbol(old[token], old.count[token], overwrite=True)
        return cls(lang, old, new, kept)


def can_trim(teacher: Teacher) -> bool:
    """Return whether a teacher has plain tables of tokens: no adaptive input or softmax."""
    tables = [teacher.encoder.embed_tokens, teacher.decoder.output_projection]
    return all(isinstance(table, nn.Embedding | nn.Linear) for table in tables)


def trim_vocabulary(
    folder: PreparedFolder,
    teacher_path: Path,
    teacher_dict: Path | None,
    config: TokenizerConfig,
    size: int,
    out: Path,
) -> None:
    """Write a new folder with smaller dictionaries, and the teacher for it as `model.pt`."""
    # Held-out text has no say, so that it shows what is lost.
    training_splits = folder.with_extra()
    sources = [folder.sources(split) for split in training_splits]
    targets = [folder.targets(split, DISTILLED) for split in training_splits]
    tokenizer = folder.tokenizer(config)
    with new_folder(out) as draft:
        teacher = load_teacher(teacher_path, folder, teacher_dict)
        if not can_trim(teacher):
            raise InputError("a teacher with adaptive input or softmax cannot be trimmed")
        source, target = _trim_sides(teacher, folder, sources, targets, tokenizer.subwords, size)
        _write_vocabularies(folder, source, target, draft)
        _write_splits(folder, source, target, tokenizer, config, draft)
        checkpoint = Checkpoint(teacher_path)
        checkpoint.weights = _trim_weights(teacher, source, target)
        write_checkpoint(checkpoint, draft / "model.pt")
    new_sizes = [len(source.new), len(target.new)]
    old_sizes = [len(source.old), len(target.old)]
    logger.info("wrote %s: %s of %s symbols", out, new_sizes, old_sizes)


def choose_tokens(embeddings: Tensor, needed: Tensor, size: int) -> Tensor:
    """Return the `needed` tokens and those most like them: `size` in all, rising.

    A token's embedding shows its language and its frequency. So a ridge regression of which tokens
    the text has used also finds those that more text of the same languages would use.

    Args:
        embeddings: [vocabulary, width]
        needed: [vocabulary] booleans. These stay even if they are more than `size`.
    """
    features = nn.functional.pad(embeddings.float(), (0, 1), value=1)  # With an intercept.
    gram = features.T @ features
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    coefficients = torch.linalg.solve(gram, features[needed].sum(dim=0))
    likeness = (features @ coefficients).masked_fill(needed, torch.inf)

    count = max(size, int(needed.sum()))
    chosen = likeness.topk(min(count, len(embeddings))).indices
    return chosen.sort().values


def _trim_sides(
    teacher: Teacher,
    folder: PreparedFolder,
    sources: list[Rows],
    targets: list[Rows],
    subwords: Subwords,
    size: int,
) -> tuple[_Side, _Side]:
    """Choose the source's and the target's tokens for this text. A joint dictionary stays joint."""
    needed_source = _needed_tokens(folder.source_dictionary, sources, subwords)
    needed_target = _needed_tokens(folder.target_dictionary, targets, subwords)
    if isinstance(teacher, SpecialTokensTransformer):
        needed_source[teacher.encoder.prefix + teacher.encoder.suffix] = True
        needed_target[teacher.decoder.prefix] = True

    source_embeddings = teacher.encoder.embed_tokens.weight
    target_embeddings = teacher.decoder.output_projection.weight
    if folder.source_dictionary.symbols == folder.target_dictionary.symbols:
        kept_source = choose_tokens(source_embeddings, needed_source | needed_target, size)
        kept_target = kept_source
    else:
        kept_source = choose_tokens(source_embeddings, needed_source, size)
        kept_target = choose_tokens(target_embeddings, needed_target, size)
    source = _Side.keeping(kept_source, folder.source_lang, folder.source_dictionary)
    target = _Side.keeping(kept_target, folder.target_lang, folder.target_dictionary)
    return source, target


def _needed_tokens(dictionary: Dictionary, texts: list[Rows], subwords: Subwords) -> Tensor:
    """Mark the texts' tokens, and those that spell any word of their alphabet: [vocabulary]."""
    used = torch.cat([distinct_tokens(rows, len(dictionary)) for rows in texts]).tolist()
    letters: set[str] = set()
    for token in used:
        if token > UNK:
            letters.update(subwords.surface(dictionary[token]))
    other_case = {letter.swapcase() for letter in letters}
    alphabet = letters | other_case | _ASCII | {""}  # A bare word boundary has no letter.

    def is_in_alphabet(symbol: str) -> bool:
        return is_byte(symbol) or subwords.surface(symbol) in alphabet

    needed = torch.tensor([is_in_alphabet(symbol) for symbol in dictionary.symbols])
    needed[: dictionary.nspecial] = True
    needed[used] = True
    return needed


def _trim_weights(teacher: Teacher, source: _Side, target: _Side) -> dict[str, Tensor]:
    """Return the teacher's weights with only the kept tokens' rows. Tied ones stay one tensor."""
    weights = teacher.state_dict()
    trimmed_by_address: dict[int, Tensor] = {}
    for name, weight in weights.items():
        stack, module = name.split(".")[:2]
        if module not in ("embed_tokens", "output_projection"):
            continue
        side = target if stack == "decoder" else source
        weights[name] = trimmed_by_address.setdefault(weight.data_ptr(), weight[side.kept])
    return weights


def _write_vocabularies(folder: PreparedFolder, source: _Side, target: _Side, draft: Path) -> None:
    """Write the new dictionaries and their manifest, and copy the subwords and the references."""
    digests = {}
    for side in (source, target):
        side.new.save(str(draft / f"dict.{side.lang}.txt"))
        digests[side.lang] = digest_dictionary(side.new)
    Manifest(source.lang, target.lang, digests).write(draft)
    for file in folder.subword_files:
        shutil.copyfile(file, draft / file.name)
    if (folder.path / REFERENCES).is_dir():
        shutil.copytree(folder.path / REFERENCES, draft / REFERENCES)


def _write_splits(
    folder: PreparedFolder,
    source: _Side,
    target: _Side,
    tokenizer: Tokenizer,
    config: TokenizerConfig,
    draft: Path,
) -> None:
    """Write every split's sources, references and distilled targets in the new ids."""
    subwords = tokenizer.subwords
    languages = (source.lang, target.lang)
    trimmed_folder = PreparedFolder(draft)
    trimmed_tokenizer = Tokenizer(
        subwords, source.new.symbols, target.new.symbols, languages, config, source.new.count
    )
    old_reader = SourceReader(tokenizer)
    new_reader = SourceReader(trimmed_tokenizer)

    for split in folder.splits():
        stem = f"{split}.{source.lang}-{target.lang}"
        source_name = f"{stem}.{source.lang}"
        sources = _recut_rows(folder.sources(split), source, subwords, source_name)
        sources = _reread_sources(folder, split, sources, old_reader, new_reader)
        write_rows(draft / source_name, sources, len(source.new))

        if folder.has_references(split):
            target_name = f"{stem}.{target.lang}"
            stored = folder.targets(split, REFERENCES)
            references = _recut_rows(stored, target, subwords, target_name)
            write_rows(draft / target_name, references, len(target.new))

        origin = folder.distilled_origin(split)
        if origin:
            stored = folder.targets(split, DISTILLED)
            distilled = _recut_rows(stored, target, subwords, f"{split}.{DISTILLED}")
            trimmed_folder.store_distilled(split, distilled, origin)


def _recut_rows(rows: Rows, side: _Side, subwords: Subwords, label: str) -> Iterator[list[int]]:
    """Yield stored rows in the new ids. A subword that has gone is cut into smaller ones."""
    old_symbols = side.old.symbols
    new_ids = side.new.indices
    for line in tqdm(range(len(rows)), label, unit=" lines"):
        symbols = [old_symbols[token] for token in rows[line].tolist() if token != EOS]
        yield encode_subwords(new_ids, subwords.split_unknown(symbols, new_ids))


def _reread_sources(
    folder: PreparedFolder,
    split: str,
    recut: Iterator[list[int]],
    old_reader: SourceReader,
    new_reader: SourceReader,
) -> Iterator[list[int]]:
    """Yield a split's sources as `translate` reads them with the smaller dictionary.

    That differs from their `recut` tokens only in held-out text, which may have characters that are
    gone. A source that was not stored as `old_reader` reads it stays `recut`, and so true to its
    target.
    """
    stored = folder.sources(split)
    sentences = _read_kept_text(folder, split, folder.source_lang)
    targets = _read_kept_text(folder, split, folder.target_lang)
    if len(sentences) != len(stored):
        yield from recut
        return

    def encode_line(reader: SourceReader, line: int) -> list[int]:
        if len(targets) == len(sentences):
            return reader.read_paired(sentences[line], targets[line]).tokens
        return reader.read_sentence(sentences[line]).tokens

    for line, recut_row in enumerate(recut):
        if encode_line(old_reader, line) == stored[line].tolist():
            yield encode_line(new_reader, line)
        else:
            yield recut_row


def _read_kept_text(folder: PreparedFolder, split: str, lang: str) -> list[str]:
    """Read the lines that `prepare` has kept of a split, if it has kept any."""
    file = reference_path(folder.path, split, lang)
    return list(read_lines(file)) if file.is_file() else []
