"""The stage runner, as `cure` and `make-student` call it and as a recipe does."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

from fairseq_ext import InputError
from fairseq_ext.workflows.neutral import same_command
from fairseq_ext.workflows.stages import Recipe, Stages
from tests.support import PLUGIN, ROOT, write_lines


def run_recorded(folder, setting, fails=False):
    """Run `data`, and `model` on it. Return each stage that worked, with what it found."""
    stages = Stages(folder / "job.json", ["data", "model.json"])
    worked = []

    def make_data():
        (folder / "data").mkdir(exist_ok=True)
        worked.extend(["data", *os.listdir(folder / "data")])
        write_lines(folder / "data/saved", [setting])
        if fails:
            raise KeyboardInterrupt

    def make_model():
        worked.append("model")
        write_lines(folder / "model.json", [setting])

    stages.run(["data"], Recipe([setting]), make_data)
    stages.run(["model.json"], Recipe([], after=["data"]), make_model)
    return " ".join(worked)


def test_a_recorded_stage_is_redone_with_what_builds_on_it(tmp_path):
    assert run_recorded(tmp_path, "a") == "data model"
    assert run_recorded(tmp_path, "a") == ""
    assert run_recorded(tmp_path, "b") == "data model"
    assert (tmp_path / "data.old1/saved").read_text() == "a\n"
    assert (tmp_path / "model.old1.json").read_text() == "a\n"
    (tmp_path / "model.json").unlink()
    assert run_recorded(tmp_path, "b") == "model"


@pytest.mark.parametrize(("setting", "expected"), [("a", "data saved model"), ("b", "data model")])
def test_a_stopped_recorded_stage_goes_on_only_with_its_recipe(tmp_path, setting, expected):
    with pytest.raises(KeyboardInterrupt):
        run_recorded(tmp_path, "a", fails=True)
    assert run_recorded(tmp_path, setting) == expected


def test_a_record_of_the_last_release_stands(tmp_path):
    record = {
        "data": {
            "key": "0eb5b8d6f81bc677da8a08567cc4fa9a06a57e9ec8da85ed73a7f62727996002",
            "done": "1",
        },
        "model.json": {
            "key": "43de3a417d75f4818c5a553268b80ce3a5805109a3bbc6b605e9fb0b8f50b485",
            "done": "2",
        },
    }
    write_lines(tmp_path / "job.json", [json.dumps(record)])
    write_lines(tmp_path / "data/saved", ["a"])
    write_lines(tmp_path / "model.json", ["a"])
    assert run_recorded(tmp_path, "a") == ""


@pytest.mark.parametrize("name", ["job.json", "model.json"])
def test_a_file_of_the_users_is_refused(tmp_path, name):
    write_lines(tmp_path / name, ['{"mine": 1}'])
    with pytest.raises(InputError, match=f"{name} already exists"):
        run_recorded(tmp_path, "a")


@pytest.mark.parametrize(
    ("flags", "is_same"),
    [
        ("--log-interval=5 --bf16", True),
        ("--nat-blank", True),
        ("--running-text", True),
        ("--cpu --seed 2", False),
    ],
)
def test_neutral_and_deleted_flags_change_no_command(flags, is_same):
    assert same_command(f"train ./data {flags} --lr 1", "train data/ --lr 1") == is_same


# It stands for each command: MAKE NAME FLAG FOLDER. It lists what it finds in the folder.
MAKE = f"""#!/bin/bash
if [[ "$1" == path ]]; then exec echo {shlex.quote(str(PLUGIN))}; fi
mkdir -p "$3" && ls "$3" && touch "$3/saved"
if [[ "$1" == "${{HOLD:-}}" ]]; then
    touch holding
    while [[ -e holding ]]; do sleep 0.02; done
fi
[[ "$1" != "${{FAIL:-}}" ]]
"""
# Without `site`, no library can be imported.
PYTHON = f"""#!/bin/sh
case "$1" in */find_cards.py) exec echo 0 fp32 ;; esac
PYTHONPATH={shlex.quote(str(ROOT))} exec {shlex.quote(sys.executable)} -S "$@"
"""
START = f"""
TEXT=text
source {shlex.quote(str(ROOT))}/scripts/lib/recipe.sh run
"""
FOUR_STAGES = """
plan prepare {first,other}:prepare second:first
stage prepare fairseq-ext prepare --out "$DATA" --train "$TEXT/train"
stage first make first --save-dir "$WORK/first" "$DATA" ${FIRST:-}
stage second make second --save-dir "$WORK/second" "$WORK/first/saved" ${SECOND:-}
stage other make other --save-dir "$WORK/other" "$DATA"
"""


class ToyRecipe:
    """A recipe whose commands only make a folder with one file."""

    def __init__(self, folder):
        self.folder = folder
        self.work = folder / "runs/checkpoints/run"
        self.corpus = write_lines(folder / "text/train.en", ["a"])
        self.processes = []
        mocks = {"make": MAKE, "fairseq-ext": MAKE, "python": PYTHON}
        for name, content in mocks.items():
            write_lines(folder / "mocks" / name, [content]).chmod(0o755)

    def start(self, stages=FOUR_STAGES, out="runs", **variables):
        variables["PATH"] = f"{self.folder / 'mocks'}{os.pathsep}{os.environ['PATH']}"
        variables["OUT"] = str(self.folder / out)
        process = subprocess.Popen(
            ["bash", "-c", START + stages],
            cwd=self.folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def start_and_hold(self, name, stages=FOUR_STAGES, **variables):
        """Start it, and return once that command runs. It runs until `release`."""
        process = self.start(stages, HOLD=name, **variables)
        while not (self.folder / "holding").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)
        return process

    def release(self):
        (self.folder / "holding").unlink(missing_ok=True)

    def run(self, stages=FOUR_STAGES, **variables):
        process = self.start(stages, **variables)
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0, output
        return output

    def stages_run(self, **variables):
        """Run it, and name the stages that worked, each with `saved` if it found that file."""
        names = []
        for line in self.run(**variables).splitlines():
            announced = re.match(r"== (\w+): (?!done before)", line)
            if announced:
                names.append(announced[1])
            elif line == "saved":
                names.append(line)
        return " ".join(names)


@pytest.fixture
def recipe(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the recipes need Linux")
    toy = ToyRecipe(tmp_path)
    yield toy
    toy.release()
    for process in toy.processes:
        process.wait(timeout=120)


@pytest.mark.slow
def test_a_stage_is_redone_when_its_command_or_its_inputs_change(recipe, tmp_path):
    names = recipe.stages_run
    assert names() == "prepare first second other"
    assert names() == ""
    assert names(TRAIN_FLAGS="--log-interval 5 --tensorboard-logdir=logs --no-progress-bar") == ""
    assert names(SECOND="--log-interval 5 --lr 1 --teacher models/") == "second"
    assert names(SECOND=f"--lr 1 --teacher {tmp_path}/models") == ""
    assert names(SECOND="--lr 1 --teacher models", FIRST="--lr 1") == "first second"
    assert (recipe.work / "second.old1/saved").exists()
    assert (recipe.work / "second.old2/saved").exists()

    with pytest.raises(AssertionError):
        names(FIRST="--lr 2", FAIL="first")
    assert names(FIRST="--lr 2 --fp16") == "first saved second"  # A stopped training goes on.

    (tmp_path / "runs").rename(tmp_path / "moved")
    assert names(out="moved", FIRST="--lr 2 --fp16") == ""
    write_lines(recipe.corpus, ["b"])
    assert names(out="moved", FIRST="--lr 2 --fp16") == "prepare first second other"


@pytest.mark.slow
def test_a_slip_in_the_flags_loses_no_finished_stage(recipe):
    recipe.run(FIRST="--lr 1")
    saved = write_lines(recipe.work / "first/saved", ["a day's work"])
    with pytest.raises(AssertionError):
        recipe.run(FIRST="--lr 1 --sed 2", FAIL="first")
    assert recipe.run(FIRST="--lr 1").count("done before") == 4
    assert saved.read_text() == "a day's work\n"

    assert "It had finished as: make first" in recipe.run()  # The flag is forgotten.
    assert recipe.run(FIRST="--lr 1").count("brought back") == 2
    assert saved.read_text() == "a day's work\n"


@pytest.mark.slow
def test_removing_a_mark_and_its_folder_redoes_a_stage(recipe):
    recipe.run()
    (recipe.work / "first.done").unlink()
    shutil.rmtree(recipe.work / "first")
    assert recipe.stages_run() == "first second"


@pytest.mark.slow
def test_the_marks_of_the_last_release_stand(recipe):
    """They are as its shell functions wrote them, when they were stopped within `second`."""
    marks = {
        "prepare.done": [
            "fairseq-ext prepare --out DATA --train TEXT/train",
            "after 2418082923 2",
            "finished Sun Jan  3 04:30:11 UTC 2027 31826",
        ],
        "first.done": [
            "make first --save-dir WORK/first DATA --log-file WORK/first.log --log-format "
            "simple --no-epoch-checkpoints --num-workers 0",
            "after 4223515100 113",
            "finished Sun Jan  3 04:30:11 UTC 2027 11644",
        ],
        "second.begun": [
            "1353487484 301",
        ],
    }
    for name, lines in marks.items():
        write_lines(recipe.work / name, lines)
    write_lines(recipe.work / "second/saved", ["half a day's work"])
    assert recipe.stages_run() == "second saved other"


@pytest.mark.slow
def test_flags_for_no_stage_get_a_warning(recipe):
    variables = dict.fromkeys(("TRAIN_FLAGS", "FAST_MODEL_FLAGS", "FAST_FLAGS"), "--seed 2")
    output = recipe.run("plan fast-model", **variables)
    assert re.findall(r"(\w+) is for no stage", output) == ["FAST_FLAGS"]


@pytest.mark.slow
def test_a_replaced_base_model_redoes_its_import(recipe, tmp_path):
    stage = 'stage import make import --out "$DATA" import-hf model'
    for weights, expected in (("old", "import"), ("old", ""), ("new", "import")):
        write_lines(tmp_path / "model/model.safetensors", [weights])
        assert recipe.stages_run(stages=stage) == expected


@pytest.mark.slow
def test_a_second_process_runs_another_stage_and_waits_for_the_same(recipe):
    recipe.start_and_hold("first", STAGES="prepare first")
    assert recipe.stages_run(STAGES="prepare other") == "other"

    waiting = recipe.start(STAGES="first")
    assert "waiting for another process" in waiting.stdout.readline()
    recipe.release()
    assert "first: done by another process" in waiting.stdout.read()


@pytest.mark.slow
def test_a_report_waits_for_a_stage_that_it_needs(recipe):
    stages = """
        plan first table:first
        stage first make first --save-dir "$WORK/first"
        table() { echo BLEU; }
        report table results.txt table
    """
    recipe.run(stages, STAGES="first")
    lock = ["flock", recipe.work / ".first.lock", "-c", "echo held; cat"]
    with subprocess.Popen(lock, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        waiting = recipe.start(stages, STAGES="table")
        assert "waiting for another process" in waiting.stdout.readline()
    assert waiting.stdout.read() == "BLEU\n"


@pytest.mark.slow
def test_a_job_that_is_ended_keeps_the_mark_of_a_stage_without_a_folder(recipe):
    stage = 'stage distill make distill --into "$DATA"'
    recipe.run(stage)
    job = recipe.start_and_hold("distill", stage, DISTILL_FLAGS="--beam 7")
    assert not (recipe.work / "distill.done").exists()
    os.killpg(job.pid, signal.SIGTERM)
    job.communicate(timeout=120)
    assert recipe.stages_run(stages=stage) == ""
