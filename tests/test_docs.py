"""The manual's commands, run as they are printed, on tiny text and with tiny models."""

import argparse
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from fairseq_ext import Translator, cli
from tests import twins
from tests.chat import PAIRS, generate, save_tiny, tiny_network
from tests.support import ROOT, ext, sizes, write_lines
from tests.translators import SHORT, save_ending, save_translator

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TINY_LM = [*sizes("decoder"), "--decoder-input-dim", 32, "--decoder-output-dim", 32]


def blocks(page, language="bash", section=None):
    """The code blocks of a page, or of the section under one of its second-level headings."""
    text = page.read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def command_flags(name):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        pytest.raises(SystemExit),
    ):
        cli.main([name, "--help"])
    actions = shown.call_args.args[0]._actions
    return {flag for action in actions if action.dest != "help" for flag in action.option_strings}


def run_page(shell, names, folder, flags, models=None):
    script = "".join(block for name in names.split() for block in blocks(ROOT / "docs" / name))
    script = re.sub(r"\S+/((distil)?gpt2|SmolLM\S+)", str(models), script)
    return run_shortened(shell, script, folder, flags)


def run_shortened(shell, script, folder, flags):
    """Run a script, with these flags added to each of its trainings."""
    shorten = f"""fairseq-train() {{
        local more=()  # A teacher must learn to end its sentences, or `distill` stops.
        if [[ "$*" == *"--save-dir teacher"* ]]; then
            more=(--max-update 150 --warmup-updates 10 --lr 0.01 --dropout 0 --label-smoothing 0)
            more+=(--save-interval 150 --validate-interval 150)
        fi
        command fairseq-train "$@" {shlex.join(map(str, flags))} "${{more[@]}}"
    }}
    """
    return shell(shorten + script, folder)


def criterion_of(checkpoint):
    return torch.load(checkpoint, weights_only=False)["cfg"]["criterion"]


@pytest.mark.slow
def test_the_readme(shell, tales, prepared, teacher, tmp_path):
    shutil.copytree(tales, tmp_path / "text-bin")
    shutil.copytree(prepared, tmp_path / "data-bin")
    shutil.copy(teacher, tmp_path / "teacher.pt")
    unlikelihood, translation = blocks(ROOT / "README.md")[0].split("\n# A student")
    variables = unlikelihood.partition("\n#")[0]

    run_shortened(shell, unlikelihood, tmp_path, ["--max-update", 2, *TINY_LM])
    assert criterion_of(tmp_path / "both/checkpoint_last.pt")["_name"] == "unlikelihood_seq"
    flags = ["--max-update", 2, *sizes("encoder", "decoder")]
    assert "H-12\t" in run_shortened(shell, f"{variables}\n#{translation}", tmp_path, flags)


@pytest.mark.slow
def test_the_method_of_the_unlikelihood_paper(shell, text, tmp_path):
    for split in ("train", "valid", "test"):
        shutil.copy(text / "test.txt", tmp_path / f"wiki.{split}.tokens")
    script = "".join(blocks(ROOT / "docs" / "papers.md")[:2])
    flags = ["--max-update", 2, "--update-freq", 1, *TINY_LM]
    output = run_shortened(shell, script.replace("--bootstrap", "--prefixes 2"), tmp_path, flags)

    for column in ("seq-rep-4", "uniq-seq", "ppl", "acc", "rep/128", "wrep/128", "beam:10"):
        assert column in output
    for run, name, alpha in (
        ("likelihood", "unlikelihood_token", 0),
        ("token", "unlikelihood_token", 1),
        ("sequence", "unlikelihood_seq", 0),
        ("both", "unlikelihood_seq", 1),
    ):
        criterion = criterion_of(tmp_path / run / "checkpoint_best.pt")
        assert (criterion["_name"], criterion["ul_alpha"]) == (name, alpha)


@pytest.mark.slow
def test_the_method_of_the_translation_paper(shell, text, tmp_path):
    for split in ("train", "valid", "test"):
        shutil.copy(text / "test.en", tmp_path / f"{split}.en")
        shutil.copy(text / "test.xx", tmp_path / f"{split}.de")
    script = "".join(blocks(ROOT / "docs" / "papers.md")[2:])
    flags = ["--max-update", 2, *sizes("encoder", "decoder")]
    script = script.replace("--singles 200", "--singles 1")
    script = re.sub("--npd-samples 10( 100)?", "--npd-samples 2", script)
    output = run_shortened(shell, script, tmp_path, flags)
    for mark in ("rl_advantage", "H-12\t", "teacher, greedy", "NPD, 2 samples"):
        assert mark in output


@pytest.mark.slow
def test_the_unlikelihood_page(shell, text, tiny_gpt2, tmp_path):
    for split in ("train", "valid", "test"):
        shutil.copy(text / "test.txt", tmp_path / f"{split}.txt")
    output = run_page(shell, "unlikelihood.md", tmp_path, ["--max-update", 2], tiny_gpt2)
    assert "seq_rep_4" in output and "judge-ppl" in output
    assert (tmp_path / "report.html").is_file() and (tmp_path / "cured-hf/config.json").is_file()


@pytest.mark.slow
def test_the_chat_page(shell, tiny_llama, tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.jsonl").write_text(blocks(ROOT / "docs" / "chat.md", "json")[0])
    output = run_page(shell, "chat.md", tmp_path, ["--max-update", 1], tiny_llama)
    assert "uniq-seq" in output and "seq_loss" in output and "repetition_penalty:1.2" in output
    assert (tmp_path / "cured-hf/config.json").is_file()
    assert (tmp_path / "cured-adapter/adapter_config.json").is_file()


def test_the_trainer_takes_the_penalty_of_the_chat_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = save_tiny(tmp_path / "looping", initializer_range=0.1, eos_token_id=[0, 2])
    names = {"name": source, "prompts": [prompt for prompt, _ in PAIRS[:3]]}
    code = blocks(ROOT / "docs" / "chat.md", "python")[0].replace("=200", "=30")
    exec(code.removesuffix("trainer.train()\n"), names)
    monkeypatch.setattr("fairseq_ext.ops.loops.structured_spans", lambda _: ())  # It is all signs.
    trainer = names["trainer"]
    network = tiny_network(initializer_range=0.1)
    batch = trainer.data_collator(trainer.train_dataset).to(trainer.model.device)

    penalty = size = 0
    for prompt in (row["input_ids"] for row in trainer.train_dataset):
        answer = generate(network, prompt, 30)
        logits = network(torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :]
        penalty += twins.pairwise_loss(logits, answer, twins.loop_mask(answer, 8, prompt), 2)
        size += len(answer)
    loss = trainer.compute_loss(trainer.model, batch).item()
    assert 0 < loss == pytest.approx(penalty.item() / size, rel=1e-3)
    trainer.train()
    assert trainer.compute_loss(trainer.model, batch).item() < loss


@pytest.mark.slow
def test_the_translation_page(shell, text, tmp_path, monkeypatch):
    for split in ("train", "valid", "test"):
        for old, new in (("en", "en"), ("xx", "de")):
            shutil.copy(text / f"test.{old}", tmp_path / f"{split}.{new}")
    shutil.copy(text / "valid.en", tmp_path / "more.en")
    flags = ["--max-update", 2, *sizes("encoder", "decoder")]
    output = run_page(shell, "translation.md decoding.md", tmp_path, flags)
    for mark in (
        "rl_advantage",
        "A-12\t",
        "NPD, 10 samples",
        "verified, slack 2",
        "student's score",
        "0-0 1-1",
    ):
        assert mark in output

    monkeypatch.chdir(tmp_path)
    exec(blocks(ROOT / "docs" / "translation.md", "python")[0], names := {})
    assert len(names["translations"]) == 1 and names["results"][0].hypotheses[0]

    assert len((tmp_path / "test.out").read_text().splitlines()) == 13
    assert (tmp_path / "averaged.pt").is_file() and (tmp_path / "distilled-data").is_dir()


@pytest.mark.slow
def test_the_make_student_page(shell, tmp_path):
    model = save_ending(save_translator("marian", tmp_path / "hub"))
    write_lines(tmp_path / "text.en", SHORT)
    script = "".join(blocks(ROOT / "docs" / "make-student.md"))
    script = script.replace("Helsinki-NLP/opus-mt-en-de", str(model))
    output = shell(script.replace("--out made", "--out made --max-update 1"), tmp_path)
    assert "student, verified" in output and "D-0\t" in output


@pytest.mark.slow
def test_hydra_and_the_hub_interface(aligned, tmp_path, monkeypatch):
    page = ROOT / "docs" / "python.md"
    section = "Hydra and the hub interface"
    monkeypatch.chdir(tmp_path)
    shutil.copytree(aligned, "data")
    settings = blocks(page, "yaml")[0].replace("50000", "1").replace("4096", "200")
    Path("student.yaml").write_text(settings)
    subprocess.run(["bash", "-e", "-c", blocks(page, "bash", section)[0]], check=True)
    flags = ext("model-flags", "student/checkpoint_last.pt")
    assert "--encoder-layers 2" in flags and "--nat-spare-copies 0.5" in flags

    exec(blocks(page, "python", section)[0], names := {})
    assert names["hub"].models[0].decoder.variant.blank
    for name, unkpen in (("usual", 0.0), ("known", 100.0)):
        options = {"fertility_decoding": "average", "unkpen": unkpen}
        translator = Translator("data", "student/checkpoint_last.pt", **options)
        tokenizer = translator._tokenizer  # The hub neither respells nor replaces unknown words.
        rows = translator._search.translate([tokenizer.encode(tokenizer.cut("A dog runs."))])
        assert names[name] == [tokenizer.text(row.tokens) for row in rows]
    assert names["usual"] != names["known"]


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_the_manual_has_every_command_and_flag(command):
    assert re.search(f"`{command}[ `]", (ROOT / "docs" / "commands.md").read_text())
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flags = {flag for flag in command_flags(command) if flag.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", manual))


def test_the_translator_example(aligned, student, exported):
    names = {"exported": exported, "folder": aligned, "checkpoint": student}
    exec(blocks(ROOT / "docs" / "python.md", "python", "Translating")[0], names)
    assert [bool(line) for line in names["translations"]] == [True, False]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for name in re.findall(r"\b(?:scripts|benchmarks|tests)/[\w-]+\.\w+", text):
        assert (ROOT / name).is_file()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [
                re.sub("[',.`]", "", heading).replace(" ", "-") for heading in headings
            ]
