"""Print BLEU, chrF and speed for a teacher, one pass and noisy parallel decoding."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from tabulate import tabulate

from fairseq_ext.cli import options
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.evaluation.estimates import spread
from fairseq_ext.evaluation.translation import System, TranslationTest
from fairseq_ext.generators.batching import beam_search
from fairseq_ext.generators.npd import MAX_TOKENS, NoisyParallelGenerator, Sampling
from fairseq_ext.generators.one_pass import RULES, OnePassGenerator
from fairseq_ext.tasks.student_loading import load_student
from fairseq_ext.tasks.teacher_loading import load_teacher


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder(parser)
    parser.add_argument("--path", type=Path, required=True, metavar="NAT.pt", help="the student")
    parser.add_argument("--teacher", type=Path, metavar="T.pt", help="a stock Transformer")
    options.add_teacher_dict(parser)
    parser.add_argument("--split", default="test", help="default: test")
    parser.add_argument("--beam", type=options.positive, default=4, help="the teacher's (4)")
    parser.add_argument(
        "--npd-samples",
        type=options.positive,
        nargs="+",
        default=[],
        metavar="N",
        help="a row each",
    )
    parser.add_argument("--seed", type=int, default=1, help="for NPD's samples (1)")
    parser.add_argument(
        "--max-tokens", type=options.positive, default=2048, help="source tokens a batch (2048)"
    )
    options.add_output(parser)
    options.add_placement(parser)


def _systems(args: Namespace, folder: PreparedFolder) -> dict[str, System]:
    if args.npd_samples and not args.teacher:
        raise InputError("--npd-samples needs a --teacher to rank the candidates")
    dictionary, placement, systems = folder.target_dictionary, options.placement(args), {}
    student = load_student(args.path, folder).to(*placement)
    if args.teacher:
        teacher = load_teacher(args.teacher, folder, args.teacher_dict).to(*placement)
        search = beam_search(teacher, dictionary, args.beam)
        systems[f"teacher, beam {args.beam}"] = System(search, teacher)
    for rule in RULES:
        systems[f"one pass, {rule}"] = System(OnePassGenerator(student, dictionary, rule), student)
    for samples in args.npd_samples:
        ranker = load_teacher(args.teacher, folder, args.teacher_dict)
        sampling = Sampling(samples, args.seed, MAX_TOKENS)
        npd = NoisyParallelGenerator(ranker, sampling, model=student, dictionary=dictionary)
        systems[f"NPD, {samples} samples"] = System(npd, student)
    return systems


def run(args: Namespace) -> None:
    folder = options.folder(args)
    test = TranslationTest(folder, args.split, args.max_tokens)
    scores = {name: test.score(name, system) for name, system in _systems(args, folder).items()}
    if args.json:
        rows = [{"system": name, **asdict(score)} for name, score in scores.items()]
        print(json.dumps({"signature": test.signature, "rows": rows}))
        return
    for line in spread(len(test.references), args.show) if args.show else ():
        texts = {"source": test.source(line), "reference": test.references[line]}
        texts |= {name: score.translations[line] for name, score in scores.items()}
        print(tabulate(texts.items(), tablefmt="plain", disable_numparse=True), end="\n\n")
    first = next(iter(scores.values()))
    table = [
        (
            name,
            score.bleu,
            score.bleu / first.bleu if first.bleu else None,
            score.chrf,
            score.sentences_per_second,
            score.sentences_per_second / first.sentences_per_second,
        )
        for name, score in scores.items()
    ]
    heading = (args.split, "BLEU", "share", "chrF", "sentences/s", "speed-up")
    print(tabulate(table, heading, floatfmt=("", ".2f", ".1%", ".2f", ".0f", ".1f")))
    print(test.signature)
