"""A `Translator` that was made before a fork. `forked.py` has the programs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import write_lines

pytestmark = pytest.mark.slow

HANG_SECONDS = 240
PROGRAMS = [
    "idle_child",
    "child_that_drops_it",
    "child_that_translates_first",
    "children_and_grandchildren",
    "child_with_a_translator_of_its_own",
    "half_read_stream",
    "pool",
    "busy_parent",
]


@pytest.fixture
def run(text, tmp_path):
    sentences = (text / "train.en").read_text().splitlines()[:12]
    source = write_lines(tmp_path / "source", [*sentences, f"<b>{sentences[0]}</b> {sentences[1]}"])

    def run_programs(programs, threads=2, **arguments):
        script = Path(__file__).with_name("forked.py")
        command = [sys.executable, script, json.dumps(arguments, default=str), source, *programs]
        # A thread that spins as it waits would be very slow on a busy machine.
        variables = os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
        process = subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        try:
            finished = process.communicate(timeout=HANG_SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"a process hung after these: {process.communicate()[0].split()}")
        assert finished.split() == programs
        assert process.returncode == 0

    return run_programs


@pytest.mark.parametrize("threads", [1, 3])
def test_an_export_and_its_teacher_survive_a_fork(run, exported, threads):
    run(PROGRAMS, threads, folder=exported, npd_samples=2, verify=1)


def test_the_child_of_an_export_has_threads_again(run, exported):
    run(["child_keeps_its_threads"], folder=exported)


def test_a_checkpoint_and_its_teacher_survive_a_fork(run, aligned, student, teacher):
    programs = [*PROGRAMS, "child_keeps_its_threads"]
    programs += ["busy_parent"] * 8  # Only some forks come just as a worker's thread is ending.
    run(programs, folder=aligned, path=student, teacher=teacher, verify=1)


def test_a_traced_checkpoint_survives_a_fork(run, aligned, student):
    run(["children_and_grandchildren"], folder=aligned, path=student, nat_onnx="int8")


def test_a_checkpoint_survives_a_fork_with_an_old_openmp(run, aligned, student, monkeypatch):
    monkeypatch.setenv("WITHOUT_OPENMP_PAUSE", "1")
    run(["child_with_a_translator_of_its_own"], folder=aligned, path=student)


@pytest.mark.parametrize("old_runtime", [False, True])
def test_a_child_has_its_parent_s_model_whatever_became_of_the_folder(
    run, exported, tmp_path, monkeypatch, old_runtime
):
    if old_runtime:
        monkeypatch.setenv("WITHOUT_WEIGHTS_FROM_MEMORY", "1")
    folder = shutil.copytree(exported, tmp_path / "model")
    run(["replaced_folder"], folder=folder, npd_samples=2, verify=1)


def test_a_child_refuses_weights_that_were_written_over(run, exported, tmp_path):
    run(["overwritten_weights"], folder=shutil.copytree(exported, tmp_path / "model"))
