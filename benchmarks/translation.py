"""Translation speed and BLEU against the teacher, in fairseq and in CTranslate2.

Times run from subword ids to subword ids. BLEU is on the whole split. It needs the test extra.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import torch
from harness import parser, race, report

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.evaluation.translation import TranslationTest
from fairseq_ext.generators.batching import beam_search, translate_rows
from fairseq_ext.generators.decoding import ONNX_PRECISIONS, Decoding, build_generator
from fairseq_ext.models.device import Placement
from fairseq_ext.models.fast_cpu import has_bfloat16
from fairseq_ext.tasks.student_loading import load_student, read_student
from fairseq_ext.tasks.teacher_loading import load_teacher

Engine = Callable[[list[torch.Tensor], int], list[list[int]]]
"""From sources and the tokens a batch to outputs. With 1 token, each sentence is a batch."""

arguments = parser(__doc__, rounds=3)
arguments.add_argument("folder", type=Path, help="a prepared folder")
arguments.add_argument("teacher", type=Path)
arguments.add_argument("student", type=Path)
arguments.add_argument("--split", default="test")
arguments.add_argument("--singles", type=int, default=100, help="sentences timed one at a time")
arguments.add_argument("--batched", type=int, help="sentences timed in batches (all)")
arguments.add_argument("--max-tokens", type=int, nargs="+", default=[1024, 4096], help="best wins")
arguments.add_argument("--npd", type=int, nargs="*", default=[10, 100], help="candidates")
arguments.add_argument("--nat-extra-copies", type=float, default=0.0, help="as in decoding")
args = arguments.parse_args()

folder, on_cpu = PreparedFolder(args.folder), args.device == "cpu"
placement = Placement(torch.device(args.device), torch.float32 if on_cpu else torch.float16)
precision = "float32" if on_cpu else "float16"
test, stored = TranslationTest(folder, args.split, 2048), folder.sources(args.split)
sources = [stored[i] for i in range(len(stored))]
threads = torch.get_num_threads()


def student(**flags: Any) -> Engine:
    flags["nat_extra_copies"] = args.nat_extra_copies
    decoding = Decoding(fertility_decoding="running", nat_remove_repeats=True, **flags)
    model = load_student(read_student(args.student), folder, placement, decoding)
    ranker = load_teacher(args.teacher, folder) if decoding.npd_samples else None
    return partial(translate_rows, build_generator(decoding, model, ranker), model)


def batch_a_thread(**flags: Any) -> Engine:
    """As `OMP_NUM_THREADS=1 fairseq-ext translate --workers THREADS`."""
    with one_thread():
        engine = student(**flags)
    return one_thread()(partial(engine, workers=threads))


@contextmanager
def one_thread() -> Iterator[None]:
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def stock(beam: int) -> Engine:
    model = load_teacher(args.teacher, folder).to(*placement)
    return partial(translate_rows, beam_search(model, folder.target_dictionary, beam), model)


def tuned(converted: str, compute_type: str, beam: int, workers: int = 1) -> Engine:
    share = {"inter_threads": workers, "intra_threads": threads // workers}
    engine = ctranslate2.Translator(converted, args.device, compute_type=compute_type, **share)
    symbols, target = folder.source_dictionary.symbols, folder.target_dictionary

    def translate(rows: list[torch.Tensor], max_tokens: int) -> list[list[int]]:
        pieces = [[symbols[token] for token in row.tolist()[:-1]] for row in rows]
        found = engine.translate_batch(
            pieces, beam_size=beam, batch_type="tokens", max_batch_size=max_tokens
        )
        return [[*map(target.index, one.hypotheses[0]), target.eos()] for one in found]

    return translate


engines = {f"one pass, {precision}": student()}
if on_cpu:
    for kind in ONNX_PRECISIONS:
        engines[f"one pass, ONNX, {kind}"] = student(nat_onnx=kind)
        engines[f"one pass, ONNX, {kind}, a batch a thread"] = batch_a_thread(nat_onnx=kind)
    if has_bfloat16():
        engines["one pass, bfloat16"] = student(nat_bf16=True)
engines |= {f"NPD {n}, {precision}": student(npd_samples=n) for n in args.npd}
engines |= {f"fairseq, beam 4, {precision}": stock(4)}
with tempfile.TemporaryDirectory() as scratch:
    languages = {"source_lang": folder.source_lang, "target_lang": folder.target_lang}
    converter = ctranslate2.converters.FairseqConverter(args.teacher, str(args.folder), **languages)
    converter.convert(scratch, force=True)
    for kind in sorted(ctranslate2.get_supported_compute_types(args.device) - {"int8"}):
        engines[f"CTranslate2, greedy, {kind}"] = tuned(scratch, kind, 1)
        if on_cpu and threads > 1:
            engines[f"CTranslate2, greedy, {kind}, a batch a thread"] = tuned(
                scratch, kind, 1, threads
            )
    engines[f"CTranslate2, beam 4, {precision}"] = tuned(scratch, precision, 4)


def one_at_a_time(engine: Engine) -> None:
    for source in sources[: args.singles]:
        engine([source], 1)


timed = sources[: args.batched]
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
            "BLEU": test.score(engines[name](sources, size)).bleu,
            "ms, one sentence": 1000 * singles[name][0] / len(sources[: args.singles]),
            "sentences/s, batches": len(timed) / seconds,
            "MB, batches": peak,
        }
    )
report(table, args.device)
