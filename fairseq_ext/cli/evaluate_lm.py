"""`fairseq-ext evaluate-lm`."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from fairseq_ext.chat_logs.conversations import read_conversations
from fairseq_ext.chat_logs.records import has_log_name
from fairseq_ext.cli import options
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.evaluate.driver import Data, evaluate
from fairseq_ext.evaluate.formats import as_json, as_text
from fairseq_ext.evaluate.frames import FRAMES
from fairseq_ext.evaluate.prompts import Prompts
from fairseq_ext.evaluate.report import Report
from fairseq_ext.evaluate.running_text import RunningText
from fairseq_ext.evaluate.table import Model, Settings
from fairseq_ext.evaluate.translations import Translations
from fairseq_ext.files.staging import staged
from fairseq_ext.files.text import find_text
from fairseq_ext.generate.rules import SEARCH_HELP, GenerationConfig
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import fast_paths
from fairseq_ext.hf.causal.chat_folder import ChatFolder, is_chat_folder
from fairseq_ext.hf.pretrained import is_checkpoint, load_config
from fairseq_ext.runtime.search.decoding import PLAIN_GPU_HELP

_ALL = ("greedy", "beam:10", "top-k:3", "top-k:50", "nucleus:0.3", "nucleus:0.9", "greedy+block:4")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    text = "a chat folder, a data-bin, a translation folder, or a file of prompts"
    add("folder", type=Path, metavar="DATA", help=text)
    add("-s", "--source-lang", help="for translation (default: the folder's own direction)")
    add("-t", "--target-lang")
    text = "a checkpoint or Hugging Face model; may be repeated"
    add("--path", action="append", metavar="MODEL", help=text)
    text = "text that was made elsewhere, one for each prompt; may be repeated"
    add("--compare", type=Path, action="append", default=[], metavar="FILE", help=text)
    add("--prompts", type=Path, metavar="FILE", help="for a chat folder: these, not its split")
    add("--split", default="test", help="default: test")
    add("--search", action="append", help=f"{SEARCH_HELP}; or all. May be repeated (greedy)")
    text = "a search for the first model alone; may be repeated"
    add("--rival", action="append", default=[], metavar="SEARCH", help=text)
    text = "test each row against the Nth, not counting the human one (1)"
    add("--against", type=options.positive, default=1, metavar="N", help=text)
    add(
        "--judge", metavar="MODEL", help="a checkpoint or Hugging Face model to score continuations"
    )
    for name, default, text in (
        ("--prefix-length", 50, "tokens given (50)"),
        ("--continuation-length", None, "tokens decoded: 100; 400 for answers, 200 translations"),
        ("--prefixes", None, "continue only this many prefixes or prompts, evenly spaced"),
        ("--tokens-per-sample", None, "block size (default: the first checkpoint's own)"),
        ("--blocks", None, "score only this many blocks, evenly spaced"),
        ("--max-tokens", None, "tokens a decoding batch: 8192, or 32768 for texts that end"),
    ):
        add(name, type=options.positive, metavar="N", default=default, help=text)
    text = f"for chat models: right answers of each kind of structured text to check ({FRAMES})"
    add("--frames", type=options.whole, default=FRAMES, metavar="N", help=text)
    options.add_template_kwargs(parser)
    modes = ("none", "complete", "complete_doc", "eos")
    add("--sample-break-mode", choices=modes, default="none", help="as in fairseq-eval-lm")
    add("--seed", type=int, default=1, help="for searches that sample (1)")
    add("--bootstrap", action="store_true", help="also print intervals and p-values")
    add("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    options.add_output(parser)
    options.add_placement(parser)
    add("--plain-gpu", action="store_true", help=PLAIN_GPU_HELP)


def _searches(given: list[str]) -> dict[str, GenerationConfig]:
    names = (name for one in given for name in (_ALL if one == "all" else [one]))
    return {name: GenerationConfig.parse(name) for name in names}


def _models(args: Namespace) -> list[Model]:
    searches = _searches(args.search or ["greedy"])
    for path in args.path or ():
        if is_checkpoint(path) and not Path(path).is_file():
            raise InputError(f"there is no checkpoint at {path}")
        if not is_checkpoint(path):
            load_config(path)
    paths = dict.fromkeys(map(Path, args.path or ()))
    with_rivals = searches | _searches(args.rival)
    return [Model(str(path), searches if n else with_rivals) for n, path in enumerate(paths)]


def _data(args: Namespace, paths: list[str]) -> Data:
    settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
    data = args.folder
    placement = options.placement(args)
    if args.prompts and not is_chat_folder(data):
        raise InputError(f"--prompts needs a chat folder, which {data} is not")
    if is_chat_folder(data) or data.is_file() or has_log_name(data):
        folder = ChatFolder(data) if data.is_dir() else None
        kwargs = (folder.template_kwargs if folder else {}) | args.chat_template_kwargs
        if folder:
            folder.template.check_variables(kwargs)
        if folder and not args.prompts:
            prompts = folder.conversations(args.split, kwargs)
            return Prompts(folder, prompts, paths, settings, placement)
        file = find_text(args.prompts or data)
        settings.split = file.name
        return Prompts(folder, read_conversations(file, kwargs), paths, settings, placement)
    if args.source_lang or (any(data.glob("dict.*.txt")) and not (data / "dict.txt").exists()):
        return Translations(options.folder(args), settings, placement)
    return RunningText(TextFolder(data), settings, placement)


def run(args: Namespace) -> None:
    models = _models(args)
    files = list(dict.fromkeys(args.compare))
    count = sum(len(model.searches) for model in models) + len(files)
    if not count:
        raise InputError("give a model as --path, or its text as --compare")
    if args.against > count:
        raise InputError(f"--against {args.against}: there are only {count} rows")
    if args.html and args.html.is_dir():
        raise InputError(f"--html {args.html} is a folder; name a file")
    data = _data(args, [one.path for one in models])
    report = Report() if args.html else None
    with fast_paths(not args.plain_gpu), without_cudnn_attention():
        table = evaluate(data, models, files)
    if count > 1:
        table.test_against(table.systems[args.against - 1])
    print(json.dumps(as_json(table)) if args.json else as_text(table, args.show, args.bootstrap))
    if report:
        with staged(args.html.resolve()) as draft:
            draft.write_text(report.render(table), "utf-8")
