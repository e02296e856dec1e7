"""The line that a workflow prints must give the command the very settings that the stage had."""

import importlib
import json
import shlex
from argparse import ArgumentParser
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from unittest import mock

import pytest

from fairseq_ext.align.commands import AlignSettings
from fairseq_ext.data.commands import SplitTextSettings
from fairseq_ext.data.screening import Screening
from fairseq_ext.evaluate.commands.evaluate_lm import EvaluateLmSettings
from fairseq_ext.evaluate.commands.evaluate_mt import EvaluateMtSettings
from fairseq_ext.evaluate.table import Settings
from fairseq_ext.hf.commands import ExportHfSettings, ImportHfSettings
from fairseq_ext.nat.commands.distill import DistillSettings
from fairseq_ext.nat.commands.export import ExportSettings
from fairseq_ext.nat.commands.prepare import PrepareSettings
from fairseq_ext.nat.commands.translate_hf import TranslateHfSettings
from fairseq_ext.nat.commands.trim import TrimSettings
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.shell import shell_line
from fairseq_ext.tokenization.tokenizer import TokenizerConfig
from fairseq_ext.workflows.command_line import command_line
from fairseq_ext.workflows.cure.settings import CureSettings
from fairseq_ext.workflows.make_student.settings import MakeStudentSettings
from tests.support import ext

DATA = Path("data")
OUT = Path("out")
LANGUAGES = {"source_lang": "en", "target_lang": "de"}
TEACHER = {"teacher": Path("t.pt"), "teacher_dict": Path("dict")}
TOKENIZER = TokenizerConfig(tokenizer="moses", moses_no_escape=True, bpe_codes="codes")
TOKENIZER_FLAGS = "--tokenizer moses --moses-no-escape --bpe-codes codes"
SCREENING = Screening(keep_copies=True, max_dropped=0.5)

FUNCTIONS = {
    AlignSettings: "add_fertilities",
    DistillSettings: "distill_folder",
    EvaluateLmSettings: "evaluate_language_models",
    EvaluateMtSettings: "evaluate_translators",
    ExportHfSettings: "export_hf_model",
    ExportSettings: "export_folder",
    ImportHfSettings: "import_hf_model",
    PrepareSettings: "prepare_folder",
    SplitTextSettings: "split_into_folder",
    TranslateHfSettings: "translate_splits",
    TrimSettings: "trim_folder",
}

# These are all the flags that the workflows give, as earlier releases have spelt them. The keys of
# stored stages are made of these words, so a line that changes would redo a user's finished work.
LINES = {
    "align data": AlignSettings(DATA),
    "split-text text -s en --no-join-lines --out out": SplitTextSettings(
        Path("text"), source_lang="en", join_lines=False, out=OUT
    ),
    "import-hf org/model -s en -t de --out out": ImportHfSettings(
        "org/model", **LANGUAGES, out=OUT
    ),
    """import-hf model --out out --train a --test b --chat-template-kwargs '{"think": false}'""": (
        ImportHfSettings(
            "model", out=OUT, train=Path("a"), test=Path("b"), chat_template_kwargs={"think": False}
        )
    ),
    "export-hf data --path last.pt --out out --adapter": ExportHfSettings(
        DATA, path=Path("last.pt"), out=OUT, adapter=True
    ),
    f"prepare --text text -s en -t de --teacher t.pt --teacher-dict dict {TOKENIZER_FLAGS} "
    "--join-lines --out out": PrepareSettings(
        text=Path("text"),
        **LANGUAGES,
        **TEACHER,
        tokenizer_config=TOKENIZER,
        join_lines=True,
        out=OUT,
    ),
    "prepare -s en -t de --train a --valid b --test c --distilled --vocab-size 8000 --out out "
    "--keep-copies --max-dropped 0.5 --trust-order": PrepareSettings(
        **LANGUAGES,
        train=Path("a"),
        valid=Path("b"),
        test=Path("c"),
        distilled=True,
        vocab_size=8000,
        out=OUT,
        screening=SCREENING,
        trust_order=True,
    ),
    "distill data --teacher t.pt --teacher-dict dict --beam 1 --ctranslate2 auto --keep-copies "
    "--max-dropped 0.5 --cpu --max-tokens 1024": DistillSettings(
        DATA,
        teacher=[Path("t.pt")],
        teacher_dict=Path("dict"),
        beam=1,
        ctranslate2="auto",
        screening=SCREENING,
        cpu=True,
        max_tokens=1024,
    ),
    "translate-hf model data -s en -t de '--prefix=-> ' --beam 4 --cpu": TranslateHfSettings(
        "model", DATA, **LANGUAGES, prefix="-> ", beam=4, cpu=True
    ),
    f"trim data --teacher t.pt --teacher-dict dict {TOKENIZER_FLAGS} --vocab-size 300 "
    "--out out": TrimSettings(DATA, **TEACHER, tokenizer_config=TOKENIZER, vocab_size=300, out=OUT),
    f"export data --path last.pt {TOKENIZER_FLAGS} --teacher t.pt --teacher-dict dict "
    "--precision float32 --verify 2 --out out": ExportSettings(
        DATA,
        path=[Path("last.pt")],
        tokenizer_config=TOKENIZER,
        **TEACHER,
        precision="float32",
        decoding=Decoding(verify=2.0),
        out=OUT,
    ),
    "evaluate-mt data --teacher t.pt --teacher-dict dict --beam 4 --greedy --verify 2 --cpu "
    "--ctranslate2 auto --split valid --path last.pt --path trial": EvaluateMtSettings(
        DATA,
        **TEACHER,
        beam=4,
        greedy=True,
        decoding_flags={"verify": [2.0]},
        cpu=True,
        ctranslate2="auto",
        split="valid",
        path=[Path("last.pt"), Path("trial")],
    ),
    "evaluate-mt data --hf-teacher model --prefix= --beam 4 --greedy --cpu --path out "
    "--singles 50": EvaluateMtSettings(
        DATA, hf_teacher="model", prefix="", beam=4, greedy=True, cpu=True, path=[OUT], singles=50
    ),
    "evaluate-lm data --path a.pt --path out --rival greedy+block:4 --continuation-length 100 "
    "--frames 0 --prompts p --html h --cpu --bf16": EvaluateLmSettings(
        DATA,
        path=[Path("a.pt"), OUT],
        rival=["greedy+block:4"],
        measuring=Settings(continuation_length=100, frames=0),
        prompts=Path("p"),
        html=Path("h"),
        cpu=True,
        bf16=True,
    ),
}


def cli_module(command):
    return importlib.import_module(f"fairseq_ext.cli.{command.replace('-', '_')}")


def comparable(settings):
    """A model's name is the same, be it a `Path` or a string."""
    return json.dumps(asdict(settings), default=str)


def field_names(kind):
    names = set()
    for option in fields(kind):
        if is_dataclass(option.type):
            names |= field_names(option.type)
        else:
            names.add(option.name)
    return names


@pytest.mark.parametrize("line", LINES)
def test_settings_are_spelt_as_stored_keys_have_them(line):
    assert shell_line(command_line(LINES[line])) == line


@pytest.mark.parametrize("line", LINES)
def test_the_printed_line_gives_the_command_the_same_settings(line):
    settings = LINES[line]
    with mock.patch.object(cli_module(settings.COMMAND), FUNCTIONS[type(settings)]) as function:
        ext(*shlex.split(line))
    (parsed,) = function.call_args.args
    assert comparable(parsed) == comparable(settings)


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        *((kind.COMMAND, kind) for kind in FUNCTIONS),
        ("cure", CureSettings),
        ("make-student", MakeStudentSettings),
    ],
)
def test_each_argument_of_a_command_has_its_field(command, kind):
    parser = ArgumentParser()
    cli_module(command).add_arguments(parser)
    arguments = {action.dest for action in parser._actions}
    known = field_names(kind)
    if "decoding_flags" in known:
        known |= field_names(Decoding)
    for_printing = {"help", "json", "show", "bootstrap"}
    assert arguments - for_printing - {"checkpoint"} <= known
    assert known - {"user_dir", "decoding_flags"} - field_names(Decoding) <= arguments
