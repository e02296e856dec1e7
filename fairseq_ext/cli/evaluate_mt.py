"""`fairseq-ext evaluate-mt`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path

from tabulate import tabulate

from fairseq_ext.bleu import TOKENIZER_HELP, TOKENIZERS
from fairseq_ext.cli import options
from fairseq_ext.cli.screening import add_trust_order
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import spread
from fairseq_ext.evaluate.formats import fitted
from fairseq_ext.evaluate.quality import Score, TranslationTest
from fairseq_ext.files.naming import short_names
from fairseq_ext.files.text import printable
from fairseq_ext.flags import given_flags
from fairseq_ext.hf.encoder_decoder import EncoderDecoder
from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.student_loading import load_student, read_student
from fairseq_ext.nat.teacher import Teacher
from fairseq_ext.nat.teacher_loading import load_teacher
from fairseq_ext.nat.teacher_search import teacher_search
from fairseq_ext.nat.text_teacher import TextSearch, TextTeacher
from fairseq_ext.runtime.batching import System
from fairseq_ext.runtime.decoding import Decoding, check_teacher
from fairseq_ext.runtime.exported import load_export
from fairseq_ext.runtime.search import Search

_SEVERAL = "fertility_decoding", "ngram_weight", "verify", "npd_samples"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_folder(parser)
    text = "a student's checkpoint or export; may be repeated"
    add("--path", type=Path, action="append", required=True, help=text)
    options.add_decoding(parser, several=_SEVERAL)
    add("--split", default="test", help="default: test")
    add("--beam", type=options.positive, default=4, help="the teacher's (4)")
    add("--greedy", action="store_true", help="add a row for the teacher's greedy search")
    options.add_ctranslate2(parser)
    text = "a Hugging Face translator to compare with, in place of a --teacher"
    add("--hf-teacher", metavar="MODEL", help=text)
    options.add_prefix(parser)
    text = "also time so many evenly spaced sentences, one at a time"
    add("--singles", type=options.positive, metavar="N", help=text)
    text = "another system's output, as for distill --from; may be repeated"
    add("--compare", type=Path, action="append", default=[], metavar="FILE", help=text)
    text = "the split's original references (default: the folder's own)"
    add("--references", type=Path, metavar="FILE", help=text)
    add_trust_order(parser)
    add("--detokenize", action="store_true", help="undo Moses's tokenisation before scoring")
    add("--bleu-tokenizer", choices=TOKENIZERS, default="auto", help=TOKENIZER_HELP)
    add("--bootstrap", action="store_true", help="test each row against the first one-pass row")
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
    rules, weights = rules or ["auto"], weights or [None, *[0.0] * is_guided]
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
    name, weight = f"one pass, {decoding.fertility_decoding}", decoding.ngram_weight
    if weight == 0 or not is_guided:
        return name
    return f"{name}, guided" if weight is None else f"{name}, guided, weight {weight:g}"


def _teachers(args: Namespace, folder: PreparedFolder) -> dict[str, System]:
    placement, systems = options.placement(args), dict[str, System]()
    beams = {f"teacher, beam {args.beam}": args.beam}
    if args.greedy:
        beams["teacher, greedy"] = 1
    if args.hf_teacher:
        languages = folder.source_lang, folder.target_lang
        translator = EncoderDecoder(args.hf_teacher, *languages, args.prefix)
        translator.model.to(*placement)
        for name, beam in beams.items():
            systems[name] = TextSearch(TextTeacher(translator, beam, args.max_tokens), folder)
    for name, beam in beams.items() if args.teacher else ():
        teacher = load_teacher(args.teacher, folder, args.teacher_dict)
        search = teacher_search([teacher], placement, args.ctranslate2, beam)
        systems[f"{name}, {search.engine}" if search.engine else name] = search
    return systems


def _exported(path: Path, folder: PreparedFolder, decoding: Decoding) -> Search:
    """An export has its own teacher. Its stored settings give way to those of the row."""
    tokenizer, search = load_export(path, asdict(decoding))
    ours = folder.source_dictionary.symbols, folder.target_dictionary.symbols
    if (tokenizer.source, tokenizer.target) != ours:
        raise InputError(f"{path} was exported with other dictionaries than {folder.path} has")
    return search


def _students(args: Namespace, folder: PreparedFolder, ranker: Teacher | None) -> dict[str, System]:
    systems, build = dict[str, System](), list[Callable[[Decoding], Search]]()
    for path in args.path:
        if path.is_dir():
            build.append(cache(partial(_exported, path, folder)))
        else:
            student = load_student(read_student(path), folder).to(*options.placement(args))
            build.append(partial(Engines(student).search, teacher=ranker))
    for search, short in zip(build, short_names(args.path), strict=True):
        prefix = f"{short}, " if len(args.path) > 1 else ""
        engine = search(_decodings(args, False)[0]).student
        for decoding in _decodings(args, is_guided := engine.guide is not None):
            systems[prefix + _name(decoding.suiting(engine.traits), is_guided)] = search(decoding)
    return systems


def _table(scores: dict[str, Score], split: str, numbers: int) -> str:
    first = next(iter(scores.values()))
    speed = first.sentences_per_second
    rows = [
        {
            split: name,
            "BLEU": f"{score.bleu:.2f}",
            "share": first.bleu and f"{score.bleu / first.bleu:.1%}",
            "p (BLEU)": score.bleu_p and f"{score.bleu_p:.3f}",
            "tokenised": score.tokenized_bleu and f"{score.tokenized_bleu:.2f}",
            "chrF": f"{score.chrf:.2f}",
            "p (chrF)": score.chrf_p and f"{score.chrf_p:.3f}",
            "exact": f"{score.exact:.1%}",
            f"numbers (of {numbers})": f"{score.numbers or 0:.1%}" if numbers else None,
            "teacher's score": score.teacher_score and f"{score.teacher_score:.3f}",
            "repeats": f"{score.adjacent_repeats:.2%}",
            "sentences/s": (ours := score.sentences_per_second) and f"{ours:.0f}",
            "speed-up": ours and speed and f"{ours / speed:.1f}",
            "ms, one": (alone := score.single_seconds) and f"{1000 * alone:.1f}",
            "speed-up, one": alone
            and first.single_seconds
            and f"{first.single_seconds / alone:.1f}",
        }
        for name, score in scores.items()
    ]
    shown = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    cells = (["" if row[key] is None else str(row[key]) for key in shown] for row in rows)
    return fitted([shown, *cells])


def run(args: Namespace) -> None:
    if args.greedy and not (args.teacher or args.hf_teacher):
        raise InputError("--greedy needs a --teacher")
    if args.teacher and args.hf_teacher:
        raise InputError("give either --teacher or --hf-teacher")
    for decoding in _decodings(args, is_guided=False):
        check_teacher(decoding, args.teacher or all(path.is_dir() for path in args.path))
    folder = options.folder(args)
    ranker = None
    if args.teacher:
        ranker = load_teacher(args.teacher, folder, args.teacher_dict).to(*options.placement(args))
    scoring = args.bleu_tokenizer, args.references, args.detokenize, ranker, args.trust_order
    test = TranslationTest(folder, args.split, args.max_tokens, *scoring)
    others = {str(file): test.compare(file, "nat_remove_repeats" in args) for file in args.compare}
    teachers = _teachers(args, folder)
    systems = teachers | _students(args, folder, ranker)
    scores = {name: test.run(name, system, args.singles) for name, system in systems.items()}
    scores |= others
    every = list(scores.values())
    if args.tokenized_bleu:
        test.add_tokenized_bleu(every)
    if args.bootstrap and len(every) > 1:
        test.add_p_values(every, every[len(teachers)])
    if args.json:
        rows = [{"system": name, **asdict(score)} for name, score in scores.items()]
        about = {"signature": test.signature, "notes": test.notes}
        print(json.dumps(about | {"source_numbers": test.source_numbers, "rows": rows}))
        return
    for line in spread(len(test.references), args.show) if args.show else ():
        texts = {"source": test.source(line), "reference": test.references[line]}
        texts |= {name: score.translations[line] for name, score in scores.items()}
        shown = ((name, printable(text)) for name, text in texts.items())
        print(tabulate(shown, tablefmt="plain", disable_numparse=True), end="\n\n")
    notes = [*test.notes, *(f"{name}, {n}" for name, one in scores.items() for n in one.notes)]
    table = _table(scores, args.split, test.source_numbers)
    print(table, test.signature, *(f"note: {n}" for n in notes), sep="\n")
