"""Translation speed and BLEU against the teacher, in fairseq and in CTranslate2.

Times run from subword ids to subword ids. BLEU is on the whole split. CTranslate2 has rows if it is
installed.
"""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from cold_start import cold_start
from frontier import plot_frontier
from harness import parser, race, report

from fairseq_ext import cli
from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.evaluate.quality import TranslationTest
from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.engines.generator import BeamSearch
from fairseq_ext.nat.student.loading import load_student, read_student
from fairseq_ext.nat.student.shortlist import Shortlist
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.training.dataset import load_pairs
from fairseq_ext.nat.training.statistics import teach_shortlist
from fairseq_ext.ops.products import has_bfloat16
from fairseq_ext.runtime.batching import Output, Row, translate_rows
from fairseq_ext.runtime.onnx.exported import load_export
from fairseq_ext.runtime.search.decoding import PRECISIONS, Decoding
from fairseq_ext.tokenization.special_ids import PAD
from fairseq_ext.tokenization.subwords import SENTENCEPIECE

if has_ctranslate2 := bool(find_spec("ctranslate2")):
    import ctranslate2

Engine = Callable[[list[Row], int], list[Output]]
"""From sources and the tokens a batch to outputs. With 1 token, each sentence is a batch."""

arguments = parser(__doc__, rounds=3)
arguments.add_argument("folder", type=Path, help="a prepared folder")
arguments.add_argument("teacher", type=Path)
arguments.add_argument("student", type=Path)
arguments.add_argument("--fast", type=Path, help="a second student, which gets the ONNX rows")
arguments.add_argument("--shallow", type=Path, help="an autoregressive student, for CTranslate2")
arguments.add_argument("--plot", type=Path, help="an image of BLEU against speed")
arguments.add_argument("--scored-on", type=Path, help="the folder with the split, if it is another")
arguments.add_argument("--split", default="test")
arguments.add_argument("--singles", type=int, default=100, help="sentences timed one at a time")
arguments.add_argument("--batched", type=int, help="sentences timed in batches (all)")
arguments.add_argument("--repeat", type=int, default=1, help="times that those are taken")
arguments.add_argument("--npd-max-tokens", type=int, default=4096, help="as in decoding")
arguments.add_argument("--max-tokens", type=int, nargs="+", default=[1024, 4096], help="best wins")
arguments.add_argument("--npd", type=int, nargs="*", default=[10, 100], help="candidates")
arguments.add_argument("--verify", type=float, nargs="*", default=[3], help="slacks")
arguments.add_argument("--nat-extra-copies", type=float, default=0.0, help="as in decoding")
arguments.add_argument("--only", default="", help="a pattern for the rows, or for 'cold start'")
args = arguments.parse_args()

folder = PreparedFolder(args.folder)
on_cpu = args.device == "cpu"
placement = Placement(torch.device(args.device), torch.float32 if on_cpu else torch.float16)
precision = "float32" if on_cpu else "float16"
scored = PreparedFolder(args.scored_on) if args.scored_on else folder
test = TranslationTest(scored, args.split, 2048)
stored = scored.sources(args.split)
sources = [stored[i].tolist() for i in range(len(stored))]
threads = torch.get_num_threads()
scratch = tempfile.TemporaryDirectory()
DECODING = {
    "fertility_decoding": "running",
    "nat_remove_repeats": True,
    "nat_extra_copies": args.nat_extra_copies,
    "npd_max_tokens": args.npd_max_tokens,
}


def student(path: Path = args.student, frozen: bool = True, **flags: Any) -> Engine:
    decoding = Decoding(**DECODING, **flags)
    model = load_student(read_student(path), folder).to(*placement)
    ranker = load_teacher(args.teacher, folder) if decoding.needs_teacher else None
    return partial(translate_rows, Engines(model, frozen).search(decoding, ranker))


def export(kind: str, path: Path = args.student) -> Path:
    out = Path(scratch.name, f"export-{kind}-{path == args.student}")
    flags = [args.folder, "--path", path, "--teacher", args.teacher, "--precision", kind]
    if not out.exists() and cli.main(["export", *map(str, flags), "--out", str(out)]):
        sys.exit(1)
    return out


def graphs(kind: str, path: Path = args.student, **flags: Any) -> Engine:
    """An export, or the same graphs through --nat-onnx if the folder has no subword model."""
    if not folder.subword_files:
        return student(path, nat_onnx=kind, **flags)
    return partial(translate_rows, load_export(export(kind, path), DECODING | flags)[1])


def batch_a_thread(kind: str, **flags: Any) -> Engine:
    """As `OMP_NUM_THREADS=1 fairseq-ext translate --workers THREADS`."""
    with one_thread():
        return partial(graphs(kind, **flags), workers=threads)


@contextmanager
def one_thread() -> Iterator[None]:
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        yield
    torch.set_num_threads(threads)


def stock(beam: int) -> Engine:
    model = load_teacher(args.teacher, folder).to(*placement)
    return partial(translate_rows, BeamSearch([model], folder.target_dictionary, beam))


@cache
def shortlist(kind: str) -> Path:
    """CTranslate2's form of --nat-shortlist: from the links, or fixed for all sentences."""
    pairs = load_pairs(folder, "train", folder.choose_targets("train", "auto"), training=True)
    pairs.links = pairs.links if kind == "linked" else None
    ours = Shortlist(folder.source_dictionary, words := folder.target_dictionary)
    teach_shortlist(ours, pairs, (2**30, 2**30))
    lists = {"": ours.tokens.tolist()}
    if ours.linked is not None:
        lists |= zip(folder.source_dictionary.symbols, ours.linked.tolist(), strict=True)
    lines = ((key, " ".join(words[t] for t in row if t != PAD)) for key, row in lists.items())
    file = Path(scratch.name, f"{kind}.txt")
    file.write_text("".join(f"{key}\t{row}\n" for key, row in lines if row), "utf-8")
    return file


def convert(quantization: str, path: Path = args.teacher, vmap: Path | None = None) -> Path:
    name = f"ctranslate2-{quantization}-{path == args.teacher}-{vmap and vmap.stem}"
    out = Path(scratch.name, name)
    languages = {"source_lang": folder.source_lang, "target_lang": folder.target_lang}
    converter = ctranslate2.converters.FairseqConverter(path, str(args.folder), **languages)
    if not out.exists():
        converter.convert(str(out), vmap and str(vmap), quantization)
    return out


def tuned(path: Path, compute_type: str, beam: int, workers: int = 1, short: str = "") -> Engine:
    share = {"inter_threads": workers, "intra_threads": max(threads // workers, 1)}
    converted = str(convert("float32", path, shortlist(short) if short else None))
    engine = ctranslate2.Translator(converted, args.device, compute_type=compute_type, **share)
    symbols = folder.source_dictionary.symbols
    target = folder.target_dictionary

    def translate(rows: list[Row], max_tokens: int) -> list[Output]:
        pieces = [[symbols[token] for token in row[:-1]] for row in rows]
        found = engine.translate_batch(
            pieces,
            beam_size=beam,
            batch_type="tokens",
            max_batch_size=max_tokens,
            use_vmap=bool(short),
        )
        return [Output([*map(target.index, one.hypotheses[0]), target.eos()]) for one in found]

    return translate


ways = {"fast student": {}, "fast student, unguided": {"ngram_weight": 0}}
ways |= {f"fast student, verified with slack {x:g}": {"verify": x} for x in args.verify}
builders = {f"one pass, {precision}": student}
if on_cpu:
    builders["one pass, float32, weights not packed"] = partial(student, frozen=False)
    if has_bfloat16():
        builders["one pass, bfloat16"] = partial(student, nat_bf16=True)
    for kind in PRECISIONS:
        builders[f"one pass, ONNX, {kind}"] = partial(graphs, kind)
        builders[f"one pass, ONNX, {kind}, a batch a thread"] = partial(batch_a_thread, kind)
        for name, flags in ways.items() if args.fast else ():
            builders[f"{name}, ONNX, {kind}"] = partial(graphs, kind, args.fast, **flags)
            job = partial(batch_a_thread, kind, path=args.fast, **flags)
            builders[f"{name}, ONNX, {kind}, a batch a thread"] = job
else:
    for name, flags in ways.items() if args.fast else ():
        builders[f"{name}, {precision}"] = partial(student, args.fast, **flags)
    builders[f"one pass, {precision}, --plain-gpu"] = partial(student, plain_gpu=True)
for n in args.npd:
    builders[f"NPD {n}, {precision}"] = partial(student, npd_samples=n)
    if not on_cpu:
        plain = partial(student, npd_samples=n, plain_gpu=True)
        builders[f"NPD {n}, {precision}, --plain-gpu"] = plain
    for kind in PRECISIONS if on_cpu else ():
        builders[f"NPD {n}, ONNX, {kind}"] = partial(graphs, kind, npd_samples=n)
builders[f"fairseq, beam 4, {precision}"] = partial(stock, 4)
supported = ctranslate2.get_supported_compute_types(args.device) if has_ctranslate2 else set()
kinds = sorted(supported - {"int8"})
searches = [("greedy", kind, 1) for kind in kinds]
searches += [("beam 4", kind, 4) for kind in kinds if kind in (precision, f"int8_{precision}")]
peers = {"CTranslate2": args.teacher} | ({"shallow student": args.shallow} if args.shallow else {})
for (peer, path), (search, kind, beam) in product(peers.items(), searches):
    name = f"{peer}, {search}, {kind}"
    build = partial(tuned, path, kind, beam)
    builders[name] = build
    if on_cpu and threads > 1:
        builders[f"{name}, a batch a thread"] = partial(build, threads)
        for short in ("fixed", "linked"):
            builders[f"{name}, {short} shortlist"] = partial(build, short=short)
            job = partial(build, threads, short=short)
            builders[f"{name}, a batch a thread, {short} shortlist"] = job
    elif not on_cpu and kind == precision:
        builders[f"{name}, 4 workers"] = partial(build, 4)
engines = {name: build() for name, build in builders.items() if re.search(args.only, name)}
torch.set_num_threads(threads)  # CTranslate2 has set its own count in the OpenMP that both use.


def one_at_a_time(engine: Engine) -> None:
    for source in sources[: args.singles]:
        engine([source], 1)


timed = sources[: args.batched] * args.repeat
jobs = {name: partial(one_at_a_time, engine) for name, engine in engines.items()}
singles = race(jobs, args.device, args.rounds)
jobs = {
    f"{n} {size}": partial(engines[n], timed, size) for n in engines for size in args.max_tokens
}
batched = race(jobs, args.device, args.rounds)
table = []
for name in engines:
    (seconds, peak), size = min((batched[f"{name} {size}"], size) for size in args.max_tokens)
    table.append(
        {
            "engine": name,
            "BLEU": test.score([one.tokens for one in engines[name](sources, size)]).bleu,
            "ms, one sentence": 1000 * singles[name][0] / len(sources[: args.singles]),
            "sentences/s, batches": len(timed) / seconds,
            "MB, batches": peak,
        }
    )
report(table, args.device)
if args.plot:
    plot_frontier(table, args.plot)

pieces = args.folder / SENTENCEPIECE
if on_cpu and has_ctranslate2 and pieces.is_file() and re.search(args.only, "cold start"):
    given = pieces, test.source(0), threads, args.rounds
    report([{"cold start": k, **cold_start(export(k), convert(k), *given)} for k in PRECISIONS])
scratch.cleanup()
