"""What release 0b21500 stored opens, resumes and decodes as it did under that release."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.release import stored
from tests.release.code import release_code
from tests.support import ROOT

RELEASE = "0b21500"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(text, tiny_gpt2, tmp_path_factory):
    """Made by the release's own code, which comes from git, under today's test helpers."""
    code = release_code(RELEASE, tmp_path_factory.mktemp("release"))
    folder = tmp_path_factory.mktemp("stored")
    shutil.copytree(ROOT / "tests", code / "tests")
    command = [sys.executable, "-m", stored.__name__, folder, text, tiny_gpt2]
    subprocess.run(command, cwd=code, check=True)
    assert json.loads((folder / "observed.json").read_text())["code"].startswith(str(code))
    return folder


@pytest.fixture(scope="module")
def released(folder):
    return json.loads((folder / "observed.json").read_text())


def test_each_criterion_logs_the_same_in_new_and_resumed_runs(folder, released, tmp_path):
    found = stored.trained(folder, tmp_path)
    assert any(log.get("seq_loss") for log in found["sequence"])
    same = dict(released["trained"])
    before = same.pop("resumed additions")  # It goes on with a blank, and so with another loss.
    assert [log["lr"] for log in found["resumed additions"]] == [log["lr"] for log in before]
    for run, logs in same.items():
        for ours, theirs in zip(found[run], logs, strict=True):
            # The logs are rounded to three places.
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, 1e-3, 1.1e-3), run


def test_each_student_decodes_the_same(folder, released):
    found = stored.decoded(folder)
    for name, theirs in released["decoded"].items():
        assert len(set(theirs["scores"])) > 5, name
        assert found[name] == theirs | {"scores": pytest.approx(theirs["scores"], abs=1e-4)}, name


def test_the_commands_print_the_same(folder, released):
    assert stored.printed(folder) == released["printed"]
