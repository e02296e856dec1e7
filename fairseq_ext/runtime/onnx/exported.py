"""The folder that `fairseq-ext export` writes: its format, and loading it."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.errors import InputError, newer_format
from fairseq_ext.files.staging import digest_files
from fairseq_ext.runtime.onnx.graphs import GraphEngine, StoredGraph, WeightsFile, usual_threads
from fairseq_ext.runtime.onnx.migration import with_logits
from fairseq_ext.runtime.search.decoding import (
    OPTIONS,
    SETTINGS,
    Decoding,
    check_guide,
    warn_of_numbers,
)
from fairseq_ext.runtime.search.engine import Sharing, Traits
from fairseq_ext.runtime.search.guidance import Guide
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.subwords import (
    SENTENCEPIECE,
    MergeCodes,
    SentencePieces,
    Subwords,
    TokenizerJson,
)
from fairseq_ext.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FORMAT = 6
MANIFEST = "export.json"
MODELS = "models.json"
VOCABULARY = "vocabulary.json"
NGRAMS = "ngrams.npz"

_REMEDY = "copy the folder again, or export again"
_KINDS: dict[str, Any] = {k.stored_as: k for k in (SentencePieces, MergeCodes, TokenizerJson)}
_WORDS = ("tokenizer", "moses_no_dash_splits", "moses_no_escape")


def stages(npd: bool, verify: bool = False) -> dict[str, str]:
    """The stages that have a graph, each with the model that it belongs to."""
    student = dict.fromkeys(("encode", "decode", *("draw", "fit") * npd), "student")
    return student | dict.fromkeys(("read", "rank") * (npd or verify), "teacher")


def graph_files(stage: str) -> tuple[str, str]:
    """The names of a stage's graph and of its weights."""
    return f"{stage}.onnx", f"{stage}.weights"


def describe(
    folder: Path,
    tokenizer: Tokenizer,
    tokenizer_config: TokenizerConfig,
    models: dict[str, Traits],
    decoding: Decoding,
    **notes: str,
) -> None:
    """Add to a folder of graphs all else that it needs. The `notes` include the languages."""
    subwords = tokenizer.subwords
    if subwords.path:
        (folder / subwords.stored_as).write_bytes(subwords.path.read_bytes())
    text = {
        "subwords": subwords.stored_as,
        **{name: getattr(tokenizer_config, name) for name in _WORDS},
    }
    vocabulary = {
        "source": tokenizer.source,
        "target": tokenizer.target,
        "source_counts": tokenizer.source_counts,
    }
    # These have no line ends, which a copy through git or Windows might change.
    for name, content in (
        (VOCABULARY, vocabulary),
        (MODELS, {role: asdict(traits) for role, traits in models.items()}),
    ):
        (folder / name).write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    settings = {option.name: getattr(decoding, option.name) for option in SETTINGS}
    manifest = {
        "format": FORMAT,
        "text": text,
        **notes,
        "decoding": settings | {"verify": decoding.slack},  # JSON has no infinity.
        "files": {file.name: digest_files([file]) for file in sorted(folder.iterdir())},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")


class _Manifest(NamedTuple):
    format: int
    languages: tuple[str, str]
    precision: str
    subwords: str
    """The name of their file."""
    tokenizer_config: TokenizerConfig
    decoding: Decoding
    digests: dict[str, str]

    @property
    def sharing(self) -> Sharing:
        if self.precision != "int8":
            return Sharing.ANY
        return Sharing.NONE if self.format < 4 else Sharing.SAME_SHAPE


def load_export(folder: Path, overrides: dict[str, Any]) -> tuple[Tokenizer, Search]:
    """Check every file, and build the search of the stored settings with these changes."""
    manifest = _read_manifest(folder)
    decoding = replace(manifest.decoding, **overrides)
    digests = manifest.digests
    if decoding.nat_onnx or decoding.nat_bf16:
        raise InputError(
            f"{folder} runs in the --precision that it was exported with; leave out --nat-onnx "
            "and --nat-bf16"
        )

    def checked(name: str) -> Path:
        file = folder / name
        if name not in digests:
            raise InputError(f"{folder / MANIFEST} is damaged: it does not list {name}; {_REMEDY}")
        if not file.is_file():
            raise InputError(f"{file} is missing; {_REMEDY}")
        if digest_files([file]) != digests[name]:
            raise InputError(f"{file} is damaged or incomplete; {_REMEDY}")
        return file

    models, symbols = (json.loads(checked(n).read_text("utf-8")) for n in (MODELS, VOCABULARY))
    threads = usual_threads()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(checked, (n for s in stages("teacher" in models) for n in graph_files(s))))
    if (flag := decoding.needs_teacher) and "teacher" not in models:
        raise InputError(f"{flag} needs a teacher in {folder}; export again with --teacher")
    if decoding.slack is not None and manifest.format < 5:
        raise InputError(f"{folder} is too old for --verify; export again with --teacher")
    has_ngrams = NGRAMS in digests
    guides = {"student": Guide.load(checked(NGRAMS))} if has_ngrams else {}

    weights_names = [graph_files(stage)[1] for stage in stages("teacher" in models)]
    weights = [WeightsFile(folder / name, digests[name]) for name in weights_names]

    def find(stage: str) -> StoredGraph:
        content = (folder / graph_files(stage)[0]).read_bytes()
        if stage == "decode" and manifest.format < 4:
            content = with_logits(content)
        # A graph may also use the weights of an earlier one, such as its embeddings.
        used = [file for file in weights if file.path.name.encode() in content]
        return StoredGraph(content, used)

    engines = {
        role: GraphEngine(Traits(**traits), find, threads, manifest.sharing, guides.get(role))
        for role, traits in models.items()
    }
    check_guide(decoding, engines["student"].traits, has_ngrams)
    for stage, role in stages(decoding.npd_samples > 0, decoding.slack is not None).items():
        try:
            engines[role].load(stage)
        except Exception as error:  # ONNX Runtime's errors share no other base.
            file = folder / graph_files(stage)[0]
            cause = " ".join(str(error).split())
            raise InputError(f"ONNX Runtime cannot load {file}: {cause}") from None
    if manifest.sharing is Sharing.NONE:
        logger.info("%s takes one sentence at a time; export it again for faster batches", folder)
    kind = manifest.subwords
    languages = manifest.languages
    subwords = _KINDS[kind](checked(kind)) if kind else Subwords()
    tokenizer = Tokenizer(
        subwords,
        symbols["source"],
        symbols["target"],
        languages,
        manifest.tokenizer_config,
        symbols.get("source_counts", ()),
    )
    warn_of_numbers(decoding, engines["student"].traits)
    return tokenizer, Search(decoding, **engines)


def _read_manifest(folder: Path) -> _Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(
            f"{path} is missing; give a whole folder from `fairseq-ext export`, or else a prepared "
            "folder and the student's --path"
        )
    with _reading(path):
        manifest = json.loads(path.read_text("utf-8-sig"))
        version = manifest["format"]
    if version not in range(1, FORMAT + 1):
        raise newer_format(path, version, FORMAT)
    with _reading(path):
        text = {"subwords": SENTENCEPIECE} if version == 1 else dict(manifest["text"])
        if (kind := text.pop("subwords")) and kind not in _KINDS:
            raise KeyError(kind)
        settings = dict(manifest["decoding"])
        for name in sorted(settings.keys() - {option.name for option in OPTIONS}):
            logger.warning("%s has the setting %r, which this release does not know", path, name)
            del settings[name]
        return _Manifest(
            version,
            (manifest["source_lang"], manifest["target_lang"]),
            manifest["precision"],
            kind,
            TokenizerConfig(**text),
            Decoding(**settings),
            dict(manifest["files"]),
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}); {_REMEDY}") from None
