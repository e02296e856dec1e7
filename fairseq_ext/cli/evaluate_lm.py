"""`fairseq-ext evaluate-lm`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.evaluate.commands.evaluate_lm import EvaluateLmSettings, evaluate_language_models
from fairseq_ext.evaluate.formats import TableRecord, format_table
from fairseq_ext.evaluate.table import Settings, Table
from fairseq_ext.generate.rules import SEARCH_HELP
from fairseq_ext.runtime.search.decoding import PLAIN_GPU_HELP


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        type=Path,
        metavar="DATA",
        help="a chat folder, a data-bin, a translation folder, or a file of prompts",
    )
    add("-s", "--source-lang", help="for translation (default: the folder's own direction)")
    add("-t", "--target-lang")
    add(
        "--path",
        action="append",
        default=[],
        metavar="MODEL",
        help="a checkpoint or Hugging Face model; may be repeated",
    )
    add(
        "--compare",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="text that was made elsewhere, one for each prompt; may be repeated",
    )
    add("--prompts", type=Path, metavar="FILE", help="for a chat folder: these, not its split")
    add("--split", default=Settings.split, help="default: test")
    add(
        "--search",
        action="append",
        default=[],
        help=f"{SEARCH_HELP}; or all. May be repeated (greedy)",
    )
    add(
        "--rival",
        action="append",
        default=[],
        metavar="SEARCH",
        help="a search for the first model alone; may be repeated",
    )
    add(
        "--against",
        type=options.positive,
        default=EvaluateLmSettings.against,
        metavar="N",
        help="test each row against the Nth, not counting the human one (1)",
    )
    add(
        "--judge", metavar="MODEL", help="a checkpoint or Hugging Face model to score continuations"
    )
    _add_sizes(parser)
    add(
        "--frames",
        type=options.whole,
        default=Settings.frames,
        metavar="N",
        help="for chat models: right answers of each kind of structured text to "
        f"check ({Settings.frames})",
    )
    options.add_template_kwargs(parser)
    modes = ("none", "complete", "complete_doc", "eos")
    add(
        "--sample-break-mode",
        choices=modes,
        default=Settings.sample_break_mode,
        help="as in fairseq-eval-lm",
    )
    add("--seed", type=int, default=Settings.seed, help="for searches that sample (1)")
    add("--bootstrap", action="store_true", help="also print intervals and p-values")
    add("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    options.add_output(parser)
    options.add_placement(parser)
    add("--plain-gpu", action="store_true", help=PLAIN_GPU_HELP)


def _add_sizes(parser: ArgumentParser) -> None:
    def add_size(flag: str, meaning: str, default: int | None = None) -> None:
        parser.add_argument(flag, type=options.positive, metavar="N", default=default, help=meaning)

    add_size("--prefix-length", f"tokens given ({Settings.prefix_length})", Settings.prefix_length)
    add_size("--continuation-length", "tokens decoded: 100; 400 for answers, 200 translations")
    add_size("--prefixes", "continue only this many prefixes or prompts, evenly spaced")
    add_size("--tokens-per-sample", "block size (default: the first checkpoint's own)")
    add_size("--blocks", "score only this many blocks, evenly spaced")
    add_size("--max-tokens", "tokens a decoding batch: 8192, or 32768 for texts that end")


def run(args: Namespace) -> None:
    def print_table(table: Table) -> None:
        if args.json:
            print(json.dumps(TableRecord.from_table(table).to_json()))
        else:
            print(format_table(table, args.show, with_tests=args.bootstrap))

    evaluate_language_models(options.read_settings(EvaluateLmSettings, args), show=print_table)
