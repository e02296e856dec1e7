"""Cutting a large vocabulary down to what one direction needs, in a teacher and in its folder."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.checkpoints.averaging import write_checkpoint
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.dictionaries import digest_dictionary
from fairseq_ext.data.folder import DISTILLED, REFERENCES, PreparedFolder, reference_path
from fairseq_ext.data.manifest import Manifest
from fairseq_ext.data.storage import Rows, tokens_in, write_rows
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import read_lines
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.text.source import SourceReader
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.joining import is_byte
from fairseq_ext.tokenization.special_ids import EOS, UNK
from fairseq_ext.tokenization.subwords import Subwords
from fairseq_ext.tokenization.tokenizer import Tokenizer, encode
from fairseq_ext.transformer.framed import FramedTransformer

logger = logging.getLogger(__name__)

SIZE = 32_000
_RIDGE = 1e-3


def choose_tokens(embeddings: Tensor, needed: Tensor, size: int) -> Tensor:
    """The `needed` tokens and those most like them, `size` in all, rising.

    A token's embedding shows its language and its frequency. So a linear fit of which tokens the
    text has used also finds those that more text of the same languages would use.

    Args:
        embeddings: [vocabulary, width]
        needed: [vocabulary] booleans. These stay even if they are more than `size`.
    """
    x = torch.nn.functional.pad(embeddings.float(), (0, 1), value=1)
    gram = x.T @ x
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    likeness = (x @ torch.linalg.solve(gram, x[needed].sum(dim=0))).masked_fill(needed, torch.inf)
    return likeness.topk(min(max(size, int(needed.sum())), len(x))).indices.sort().values


def _tables(teacher: Teacher) -> tuple[Any, Any]:
    return teacher.encoder.embed_tokens, teacher.decoder.output_projection


def can_trim(teacher: Teacher) -> bool:
    return all(
        isinstance(table, torch.nn.Embedding | torch.nn.Linear) for table in _tables(teacher)
    )


def trim(
    folder: PreparedFolder,
    teacher_path: Path,
    teacher_dict: Path | None,
    config: TokenizerConfig,
    size: int,
    out: Path,
) -> None:
    """Write a new folder with smaller dictionaries, and the teacher for it as `model.pt`."""
    training = folder.with_extra()
    texts = [*map(folder.sources, training)], [folder.targets(s, DISTILLED) for s in training]
    old = folder.source_dictionary, folder.target_dictionary
    tokenizer = folder.tokenizer(config)
    with new_folder(out) as draft:
        teacher = load_teacher(teacher_path, folder, teacher_dict)
        kept = _kept(teacher, old, texts, tokenizer.subwords, size)
        new = [_dictionary(*own) for own in zip(old, kept, strict=True)]
        _write_folder(folder, new, tokenizer, config, draft)
        checkpoint = Checkpoint(teacher_path)
        checkpoint.weights = _weights(teacher, kept)
        write_checkpoint(checkpoint, draft / "model.pt")
    logger.info("wrote %s: %s of %s symbols", out, [*map(len, new)], [*map(len, old)])


def _kept(
    teacher: Teacher,
    dictionaries: tuple[Dictionary, Dictionary],
    texts: tuple[list[Rows], list[Rows]],
    subwords: Subwords,
    size: int,
) -> list[Tensor]:
    """Each side's tokens. Held-out text has no say, so that it shows what is lost."""
    tables = _tables(teacher)
    if not can_trim(teacher):
        raise InputError("a teacher with adaptive input or softmax cannot be trimmed")
    frames: list[list[int]] = [[], []]
    if isinstance(teacher, FramedTransformer):
        frames = [teacher.encoder.before + teacher.encoder.after, teacher.decoder.start]
    needed = [_needed(*own, subwords) for own in zip(dictionaries, texts, frames, strict=True)]
    if dictionaries[0].symbols == dictionaries[1].symbols:
        return [choose_tokens(tables[0].weight, needed[0] | needed[1], size)] * 2
    return [choose_tokens(t.weight, own, size) for t, own in zip(tables, needed, strict=True)]


def _needed(words: Dictionary, texts: list[Rows], frame: list[int], subwords: Subwords) -> Tensor:
    """[vocabulary] booleans: the text's tokens, and what spells any word of its alphabet."""
    used = torch.cat([tokens_in(rows, len(words)) for rows in texts]).tolist()
    letters = {*"".join(subwords.surface(words[token]) for token in used if token > UNK)}
    letters = {"", *letters, *map(str.swapcase, letters), *map(chr, range(128))}
    needed = torch.tensor([is_byte(s) or subwords.surface(s) in letters for s in words.symbols])
    needed[[*range(words.nspecial), *frame, *used]] = True
    return needed


def _dictionary(old: Dictionary, kept: Tensor) -> Dictionary:
    new = Dictionary()
    for token in kept[old.nspecial :].tolist():
        new.add_symbol(old[token], old.count[token], overwrite=True)
    return new


def _weights(teacher: Teacher, kept: list[Tensor]) -> dict[str, Tensor]:
    """Tied weights stay one tensor."""
    weights = teacher.state_dict()
    cut = dict[int, Tensor]()
    for name, weight in weights.items():
        side, layer = name.split(".")[:2]
        if layer in ("embed_tokens", "output_projection"):
            weights[name] = cut.setdefault(weight.data_ptr(), weight[kept[side == "decoder"]])
    return weights


def _write_folder(
    folder: PreparedFolder,
    new: list[Dictionary],
    tokenizer: Tokenizer,
    config: TokenizerConfig,
    draft: Path,
) -> None:
    subwords = tokenizer.subwords
    languages = folder.source_lang, folder.target_lang
    old = folder.source_dictionary, folder.target_dictionary

    def recut(rows: Rows, side: int, name: str) -> Iterator[list[int]]:
        """A piece that has gone is cut into smaller ones."""
        known = new[side].indices
        symbols = old[side].symbols
        for line in tqdm(range(len(rows)), name, unit=" lines"):
            pieces = [symbols[token] for token in rows[line].tolist() if token != EOS]
            yield encode(known, subwords.fit(pieces, known))

    for lang, dictionary in zip(languages, new, strict=True):
        dictionary.save(str(draft / f"dict.{lang}.txt"))
    digests = dict(zip(languages, map(digest_dictionary, new), strict=True))
    Manifest(*languages, digests).write(draft)
    for file in folder.subword_files:
        shutil.copyfile(file, draft / file.name)
    if (folder.path / REFERENCES).is_dir():
        shutil.copytree(folder.path / REFERENCES, draft / REFERENCES)
    trimmed = PreparedFolder(draft)
    smaller = Tokenizer(subwords, new[0].symbols, new[1].symbols, languages, config, new[0].count)
    readers = SourceReader(tokenizer), SourceReader(smaller)
    for split in folder.splits():
        sides = [folder.sources(split)]
        if folder.has_references(split):
            sides.append(folder.targets(split, REFERENCES))
        for side, rows in enumerate(sides):
            name = f"{split}.{'-'.join(languages)}.{languages[side]}"
            encoded = recut(rows, side, name)
            if side == 0:
                encoded = _read_again(folder, split, encoded, *readers)
            write_rows(draft / name, encoded, len(new[side]))
        if origin := folder.distilled_origin(split):
            rows = recut(folder.targets(split, DISTILLED), 1, f"{split}.{DISTILLED}")
            trimmed.store_distilled(split, rows, origin)


def _read_again(
    folder: PreparedFolder,
    split: str,
    recut: Iterator[list[int]],
    old: SourceReader,
    new: SourceReader,
) -> Iterator[list[int]]:
    """Yield a split's sources as `translate` reads them with the smaller dictionary.

    That differs from their `recut` tokens only in held-out text, which may have characters that are
    gone. A source that was not stored as `old` reads it stays `recut`, and so true to its target.
    """
    stored = folder.sources(split)
    sentences = _kept_text(folder, split, folder.source_lang)
    targets = _kept_text(folder, split, folder.target_lang)
    if len(sentences) != len(stored):
        yield from recut
        return

    def read(reader: SourceReader, line: int) -> list[int]:
        if len(targets) == len(sentences):
            return reader.read_paired(sentences[line], targets[line]).tokens
        return reader.read(sentences[line]).tokens

    for line, row in enumerate(recut):
        yield read(new, line) if read(old, line) == stored[line].tolist() else row


def _kept_text(folder: PreparedFolder, split: str, lang: str) -> list[str]:
    """Read the lines that `prepare` has kept of a split, if it has kept any."""
    file = reference_path(folder.path, split, lang)
    return list(read_lines(file)) if file.is_file() else []
