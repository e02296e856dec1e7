"""Programs written against release 0b21500 keep working."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fairseq_ext
from fairseq_ext import ops
from fairseq_ext.runtime.decoding import Decoding
from fairseq_ext.runtime.engine import Traits
from fairseq_ext.unlikelihood.evaluation.degeneration import CONTINUATION_LENGTH, MAX_TOKENS
from tests.release import surface
from tests.support import LM, ROOT, build

RELEASED = json.loads(Path(__file__).with_name("0b21500.json").read_text())
SCRIPTS = """quickstart test test-released-fairseq multi30k multi30k-ablation multi30k-peer wmt14
    wmt16 iwslt16 distilgpt2 wikitext wikitext103""".split()  # noqa: SIM905
BENCHMARKS = ("token_loss", "sequence_step", "translation", "scale", "aligner")


def unset_defaults():
    """The values that flags take outside chat, where their default depends on the data."""
    cfg = build(*LM, "--criterion", "unlikelihood_seq")[1].cfg
    names = ("ul_continuation_length", "ul_candidates", "ul_ngram", "ul_kl_weight")
    names += ("ul_seq_rate", "ul_seq_weight")
    found = {f"--{name.replace('_', '-')}": str(getattr(cfg, name)) for name in names}
    return found | {
        "--continuation-length": str(CONTINUATION_LENGTH),
        "--max-tokens": str(MAX_TOKENS),
    }


def default(name, flag):
    """A decoding flag that is not given takes its value from `Decoding`, or from an export."""
    if (
        name == "--fertility-decoding"
    ):  # `auto` depends on the student. That release's had no blank.
        given = (
            {}
            if flag["default"] in (argparse.SUPPRESS, "None")
            else {"fertility_decoding": flag["default"]}
        )
        return Decoding(**given).suiting(Traits(9, 9, spare_copies=0.5)).fertility_decoding
    if flag["default"] != argparse.SUPPRESS:
        return flag["default"]
    return str(getattr(Decoding, name[2:].replace("-", "_"), None))


def test_every_flag_is_still_there_and_means_the_same():
    found, unset = surface.flags(), unset_defaults()
    for owner, flags in RELEASED["flags"].items():
        for name, old in flags.items():
            new = found[owner][name]
            if new["default"] == "None" != old["default"] and name in unset:
                new = new | {"default": unset[name]}
            assert default(name, new) == default(name, old), (owner, name)
            assert new["values"] == old["values"], (owner, name)
            assert set(new["choices"]) >= set(old["choices"]), (owner, name)
        required = {name for name, flag in found[owner].items() if flag["required"]}
        assert required <= {name for name, flag in flags.items() if flag["required"]}, owner


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_argument_keeps_its_name_place_and_default(name):
    old, new = RELEASED["signatures"][name], surface.signatures()[name]
    placed = [argument[0] for argument in old if argument[1] == "POSITIONAL_OR_KEYWORD"]
    assert [argument[0] for argument in new[: len(placed)]] == placed
    now = {argument: (kind, value) for argument, kind, value in new}
    for argument, kind, value in old:
        found = now.pop(argument)
        if (name, argument) == ("Translator", "dtype"):  # None stands for it, without torch.
            value = value.replace("torch.float32", "None")
        if argument == "triton":  # None leaves the choice to the device, and the results are equal.
            value = value.replace("False", "None")
        assert found[0] == kind and value in ("required", found[1]), argument
    assert all(value != "required" for _, value in now.values())


def test_the_names_that_are_no_functions():
    assert {"InputError", "Translator", "ops"} <= set(fairseq_ext.__all__)
    assert issubclass(fairseq_ext.InputError, ValueError) and ops.NO_TOKEN == -100


def test_the_scripts_that_its_manual_names():
    assert all(os.access(ROOT / "scripts" / f"{name}.sh", os.X_OK) for name in SCRIPTS)
    assert all((ROOT / "benchmarks" / f"{name}.py").is_file() for name in BENCHMARKS)


@pytest.mark.slow
def test_importing_the_plugin_lets_torch_read_a_checkpoint(teacher):
    code = f"import fairseq_ext, torch; print(*torch.load({str(teacher)!r}, weights_only=True))"
    assert "model" in subprocess.check_output([sys.executable, "-c", code], text=True).split()
