"""`fairseq-ext evaluate-mt`."""

import json
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from fairseq_ext.bleu import TOKENIZER_HELP, TOKENIZERS
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.cli import options
from fairseq_ext.cli.screening import add_trust_order
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.evaluate.frontier import Curves, Frontier, Point
from fairseq_ext.evaluate.other_models import check_other_model
from fairseq_ext.evaluate.quality import Score, TranslationTest
from fairseq_ext.evaluate.quality_table import print_json, print_text
from fairseq_ext.files.naming import short_names
from fairseq_ext.flags import flag_of, given_flags
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.student.loading import is_student, load_student
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.nat.teacher.search import teacher_search
from fairseq_ext.nat.teacher.text_teacher import TextSearch, TextTeacher
from fairseq_ext.ops.products import has_bfloat16
from fairseq_ext.runtime.batching import System
from fairseq_ext.runtime.onnx.exported import MANIFEST, load_export
from fairseq_ext.runtime.search.decoding import Decoding, check_teacher
from fairseq_ext.runtime.search.search import Search

_SEVERAL = "fertility_decoding", "ngram_weight", "verify", "npd_samples"
_BEAM = 4
_SINGLES = 50

_Row = Callable[[TranslationTest, str, int | None], Score]
"""It decodes and scores, given the test, its own name, and how many sentences to time alone."""
_Rows = dict[str, _Row]
"""The rows of one model, by name."""


class _FlagsOfLastPath(Action):
    """Keeps each list of flags under the number of the --path before it."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None
    ) -> None:
        if not namespace.path:
            raise ArgumentError(self, "must follow the --path that it is for")
        by_path = namespace.generate_flags
        by_path.setdefault(len(namespace.path) - 1, []).append(values)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_folder(parser)
    text = "a student's checkpoint or export, or any fairseq translator; may be repeated"
    add("--path", type=Path, action="append", required=True, help=text)
    add(
        "--generate-flags",
        type=options.flag_words,
        action=_FlagsOfLastPath,
        default={},
        metavar="FLAGS",
        help="flags of fairseq-generate for the --path before, if that is no student, as in "
        "--generate-flags='--beam 1'; each time that it is given makes a row",
    )
    options.add_decoding(parser, several=_SEVERAL)
    add("--split", default="test", help="default: test")
    add("--beam", type=options.positive, help=f"the teacher's ({_BEAM})")
    add("--greedy", action="store_true", help="add a row for the teacher's greedy search")
    options.add_ctranslate2(parser)
    text = "a Hugging Face translator to compare with, in place of a --teacher"
    add("--hf-teacher", metavar="MODEL", help=text)
    options.add_prefix(parser)
    text = (
        "also time so many evenly spaced sentences, one at a time "
        f"({_SINGLES} with --plot or a --path that is no student)"
    )
    add("--singles", type=options.positive, metavar="N", help=text)
    text = "draw BLEU against speed, as a .png, .svg or .pdf"
    add("--plot", type=Path, metavar="FILE", help=text)
    text = "another system's output, as for distill --from; may be repeated"
    add("--compare", type=Path, action="append", default=[], metavar="FILE", help=text)
    text = "the split's original references (default: the folder's own)"
    add("--references", type=Path, metavar="FILE", help=text)
    add_trust_order(parser)
    add("--detokenize", action="store_true", help="undo Moses's tokenisation before scoring")
    add("--bleu-tokenizer", choices=TOKENIZERS, default="auto", help=TOKENIZER_HELP)
    text = "give intervals, and test each row against the first row of a --path"
    add("--bootstrap", action="store_true", help=text)
    add("--tokenized-bleu", action="store_true", help="also give BLEU on Moses tokens")
    options.add_max_tokens(parser, 2048)
    options.add_output(parser)
    options.add_placement(parser)


def _decodings(args: Namespace, is_guided: bool) -> list[Decoding]:
    """One for each rule. Then, with the first rule and weight: one for each further weight, each
    slack and each number of samples. Plain one pass follows a guided one unless a weight is given.
    """
    given = {k: x for k, x in given_flags(Decoding, args).items() if k not in _SEVERAL}
    rules, weights, slacks, counts = (getattr(args, name, []) for name in _SEVERAL)
    rules = rules or ["auto"]
    weights = weights or [None, *[0.0] * is_guided]
    first = Decoding(**given, fertility_decoding=rules[0], ngram_weight=weights[0])
    return [
        *(replace(first, fertility_decoding=rule) for rule in rules),
        *(replace(first, ngram_weight=weight) for weight in weights[1:]),
        *(replace(first, verify=slack) for slack in slacks),
        *(replace(first, npd_samples=count) for count in counts if count),
    ]


def _name(decoding: Decoding, is_guided: bool) -> str:
    if decoding.npd_samples:
        return f"NPD, {decoding.npd_samples} {'best' if decoding.npd_k_best else 'samples'}"
    if decoding.slack is not None:
        return f"verified, slack {decoding.slack:g}"
    name = f"one pass, {decoding.fertility_decoding}"
    weight = decoding.ngram_weight
    if weight == 0 or not is_guided:
        return name
    return f"{name}, guided" if weight is None else f"{name}, guided, weight {weight:g}"


def _row(system: System, engine: str) -> _Row:
    def run_system(test: TranslationTest, name: str, singles: int | None) -> Score:
        return replace(test.run(name, system, singles), engine=engine)

    return run_system


def _teacher_rows(args: Namespace, folder: PreparedFolder) -> _Rows:
    placement = options.placement(args)
    rows = {}
    width = args.beam or _BEAM
    beams = {f"teacher, beam {width}": width}
    if args.greedy:
        beams["teacher, greedy"] = 1
    if args.hf_teacher:
        languages = folder.source_lang, folder.target_lang
        translator = EncoderDecoder(args.hf_teacher, *languages, args.prefix)
        translator.model.to(*placement)
        for name, beam in beams.items():
            text_search = TextSearch(TextTeacher(translator, beam, args.max_tokens), folder)
            rows[name] = _row(text_search, "transformers")
    for name, beam in beams.items() if args.teacher else ():
        teacher = load_teacher(args.teacher, folder, args.teacher_dict)
        search = teacher_search([teacher], placement, args.ctranslate2, beam)
        full_name = f"{name}, {search.engine}" if search.engine else name
        rows[full_name] = _row(search, search.engine or "fairseq")
    return rows


def _exported(path: Path, folder: PreparedFolder, decoding: Decoding) -> Search:
    """An export has its own teacher. Its stored settings give way to those of the row."""
    tokenizer, search = load_export(path, asdict(decoding))
    ours = folder.source_dictionary.symbols, folder.target_dictionary.symbols
    if (tokenizer.source, tokenizer.target) != ours:
        raise InputError(f"{path} was exported with other dictionaries than {folder.path} has")
    return search


def _student_engine(path: Path, decoding: Decoding) -> str:
    """Name what runs a student, with its precision where --fp16 and --bf16 do not set that."""
    if path.is_dir():
        manifest = json.loads((path / MANIFEST).read_text("utf-8-sig"))
        return f"ONNX Runtime in {manifest['precision']}"
    if decoding.nat_onnx:
        return f"ONNX Runtime in {decoding.nat_onnx}"
    if decoding.nat_bf16 and has_bfloat16():
        return "fairseq-ext with --nat-bf16"
    return "fairseq-ext"


def _student_rows(
    args: Namespace, model: Checkpoint | Path, folder: PreparedFolder, ranker: Teacher | None
) -> _Rows:
    """Make a row for each way to decode a student's checkpoint, or the folder of its export."""
    search: Callable[[Decoding], Search]
    if isinstance(model, Path):
        path = model
        search = cache(partial(_exported, path, folder))
    else:
        path = model.path
        student = load_student(model, folder).to(*options.placement(args))
        search = partial(Engines(student).search, teacher=ranker)
    engine = search(_decodings(args, is_guided=False)[0]).student
    is_guided = engine.guide is not None
    rows = {}
    for decoding in _decodings(args, is_guided):
        name = _name(decoding.suiting(engine.traits), is_guided)
        rows[name] = _row(search(decoding), _student_engine(path, decoding))
    return rows


def _is_other(model: Checkpoint | Path) -> bool:
    """Tell whether a checkpoint or an export's folder holds anything else than a student."""
    return isinstance(model, Checkpoint) and not is_student(model)


def _read_models(args: Namespace) -> dict[Path, Checkpoint | Path]:
    """Read each checkpoint once, and refuse the flags that would do nothing for these models."""
    models = {
        path: path if path.is_dir() else Checkpoint(path) for path in dict.fromkeys(args.path)
    }
    students = [path for path, model in models.items() if not _is_other(model)]
    for number in args.generate_flags:
        if args.path[number] in students:
            raise InputError(
                f"{args.path[number]} is a student, so it takes no --generate-flags; it follows "
                "this command's own flags, such as --npd-samples"
            )

    remedy = "another model takes its flags from the --generate-flags after its --path"
    given = list(given_flags(Decoding, args))
    if args.compare and "nat_remove_repeats" in given:
        given.remove("nat_remove_repeats")
    if given and not students:
        raise InputError(f"{flag_of(given[0])} is for students, and no --path is one; {remedy}")
    if len(students) < len(models):
        if args.beam and not (args.teacher or args.hf_teacher):
            raise InputError(f"--beam is for a --teacher, and there is none; {remedy}")
        if args.ctranslate2 and not args.teacher:
            raise InputError("--ctranslate2 is for a --teacher; it runs no model of a --path")
    for decoding in _decodings(args, is_guided=False):
        check_teacher(decoding, args.teacher or all(path.is_dir() for path in students))
    return models


def _path_rows(
    args: Namespace,
    models: dict[Path, Checkpoint | Path],
    folder: PreparedFolder,
    ranker: Teacher | None,
) -> list[_Rows]:
    """Make the rows of each model, in the order of their --path."""
    short = dict(zip(args.path, short_names(args.path), strict=True))
    flags_of_rows: dict[Path, list[list[str]]] = {path: [] for path in models}
    for number, path in enumerate(args.path):
        flags_of_rows[path] += args.generate_flags.get(number, [[]])

    groups = []
    for path, model in models.items():
        rows: _Rows = {}
        if isinstance(model, Checkpoint) and _is_other(model):
            placement = options.placement(args)
            others = check_other_model(model, flags_of_rows[path], folder, args.split, placement)
            for settings, other in others.items():
                rows[f"{short[path]} {settings}".rstrip()] = other.run
        else:
            prefix = f"{short[path]}, " if len(args.path) > 1 else ""
            for name, row in _student_rows(args, model, folder, ranker).items():
                rows[prefix + name] = row
        groups.append(rows)
    return groups


def _point(name: str, score: Score) -> Point:
    assert score.single_seconds and score.sentences_per_second
    return Point(name, score.bleu, 1 / score.single_seconds, score.sentences_per_second)


def run(args: Namespace) -> None:
    if args.greedy and not (args.teacher or args.hf_teacher):
        raise InputError("--greedy needs a --teacher")
    if args.teacher and args.hf_teacher:
        raise InputError("give either --teacher or --hf-teacher")
    frontier = Frontier(args.plot) if args.plot else None
    models = _read_models(args)
    singles = args.singles
    if singles is None and (frontier or any(map(_is_other, models.values()))):
        singles = _SINGLES

    folder = options.folder(args)
    ranker = None
    if args.teacher:
        ranker = load_teacher(args.teacher, folder, args.teacher_dict).to(*options.placement(args))
    scoring = args.bleu_tokenizer, args.references, args.detokenize, ranker, args.trust_order
    test = TranslationTest(folder, args.split, args.max_tokens, *scoring)
    files = {str(file): test.compare(file, "nat_remove_repeats" in args) for file in args.compare}
    teacher_rows = _teacher_rows(args, folder)
    groups = [teacher_rows, *_path_rows(args, models, folder, ranker)]
    del models  # A student has its own copy of the weights by now.

    curves: Curves | None
    with frontier.drawing() if frontier else nullcontext() as curves:
        scores = {}
        for rows in groups:
            for name, row in rows.items():
                scores[name] = row(test, name, singles)
            if curves is not None and rows:
                curves.append([_point(name, scores[name]) for name in rows])
        scores |= files
        every = list(scores.values())
        if args.tokenized_bleu:
            test.add_tokenized_bleu(every)
        if args.bootstrap:
            test.add_bootstrap(every, every[len(teacher_rows)])
        # The table comes before the picture, so that a full disk cannot lose both.
        if args.json:
            print_json(test, scores)
        else:
            print_text(test, scores, args.split, args.show)
