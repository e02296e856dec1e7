"""Commands that are killed, or run out of disk, in the middle of their writing."""

import contextlib
import io
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys

import pytest
import torch

from fairseq_ext import InputError, cli
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.nat.teacher import distillation
from tests.support import ext, write_lines

pytestmark = pytest.mark.slow


def content(place):
    """What a reader finds: the added parts, and all other visible files."""
    found = {}
    folder = PreparedFolder(place / "data")
    for name, load in (
        ("distilled", lambda: folder.targets("train", "distilled")),
        ("train", lambda: folder.fertilities("train", "distilled")),
        ("valid", lambda: folder.fertilities("valid", "references")),
    ):
        with contextlib.suppress(InputError):
            found[name] = [row.tolist() for row in load()]
    for file in (place / "out").rglob("*"):
        name = str(file.relative_to(place))
        if file.is_file() and "/." not in name:
            is_model = file.suffix == ".pt"
            found[name] = str(torch.load(file)["model"]) if is_model else file.read_bytes()
    return found


def prepare_command(get):
    text = get("text")
    splits = ["--train", text / "train", "--valid", text / "valid", "--test", text / "test"]
    model = get("aligned") / "sentencepiece.model"
    return ["prepare", "-s", "en", "-t", "xx", *splits, "--out", "out", "--sentencepiece", model]


def distill_command(get):
    return ["distill", "data", "--teacher", get("teacher"), "--beam", 2, "--cpu"]


def distill_from_command(get):
    return ["distill", "data", "--from", get("text") / "train.xx"]


def align_command(get):
    links = write_lines(get("tmp_path") / "links", ["0-0"] * 520)
    return ["align", "data", "--aligner", "builtin", "--from", links]


def evaluate_lm_command(get):
    page = ["--prefixes", 2, "--html", "out/page.html", "--cpu"]
    return ["evaluate-lm", get("tales"), "--path", get("language_model"), *page]


def import_hf_command(get):
    test = get("text") / "test.txt"
    return ["import-hf", get("tiny_gpt2"), "--running-text", "--test", test, "--out", "out"]


def export_hf_command(get):
    imported = get("tmp_path") / "gpt2"
    ext("import-hf", get("tiny_gpt2"), "--running-text", "--out", imported)
    return ["export-hf", imported, "--path", imported / "model.pt", "--out", "out"]


def export_command(get):
    return ["export", "data", "--path", get("student"), "--out", "out"]


def export_checkpoint_command(get):
    return ["export", "--checkpoint", "--path", get("student"), "--out", "out/slim.pt"]


def export_data_command(get):
    return ["export-data", "data", "--out", "out"]


COMMANDS = {
    "prepare": prepare_command,
    "distill": distill_command,
    "distill --from": distill_from_command,
    "align": align_command,
    "evaluate-lm": evaluate_lm_command,
    "import-hf": import_hf_command,
    "export-hf": export_hf_command,
    "export": export_command,
    "export --checkpoint": export_checkpoint_command,
    "export-data": export_data_command,
}
"""Each makes a command's arguments, given a function that gets a fixture by its name."""


@pytest.fixture(params=COMMANDS)
def command(request, aligned, monkeypatch):
    """Arguments, for a working folder that has `data` and may get `out`."""
    monkeypatch.setattr(distillation, "CHUNK", 200)
    return COMMANDS[request.param](request.getfixturevalue)


def run(command, place, fault=lambda: None):
    """The exit status of a forked process. An exception or a longer message gives 2."""

    def child():
        os.chdir(place)
        sys.stdout = io.StringIO()
        sys.stderr = io.StringIO()
        fault()
        try:
            status = cli.main([*map(str, command)])
            message = sys.stderr.getvalue().partition("fairseq-ext: error: ")[2]
            os._exit(status if message.count("\n") == status else 2)
        finally:
            os._exit(2)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def kill_at(point):
    """Die just before the `point`-th file is opened for writing, renamed or removed."""
    count = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & os.O_WRONLY
        if (writes or event in ("os.rename", "shutil.rmtree")) and next(count) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda: sys.addaudithook(watch)


def fill_disk_at(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_fault_loses_nothing_and_a_rerun_gives_the_same(command, aligned, tmp_path):
    places = (
        shutil.copytree(aligned, tmp_path / str(i) / "data").parent for i in itertools.count()
    )
    with contextlib.ExitStack() as stack:  # Here, so that the forks inherit all it imports.
        stack.callback(os.chdir, os.getcwd())
        place = next(places)
        os.chdir(place)
        before = content(place)
        ext(*command)
    after = content(place)
    assert before != after

    # Each fault comes later than the one before, until the command gets through.
    kills = (kill_at(point) for point in itertools.accumulate(itertools.count()))
    full_disks = (fill_disk_at(10 * 30**i) for i in itertools.count())
    for faults, status in ((kills, -signal.SIGKILL), (full_disks, 1)):
        for done, fault in enumerate(faults):
            place = next(places)
            found = run(command, place, fault)
            if found == 0:
                assert done and content(place) == after
                break
            assert found == status
            left = content(place)
            # `align` adopts one split at a time.
            by_split = all(left.get(k) in (before.get(k), after.get(k)) for k in {*left, *before})
            assert left in (before, after) or (command[0] == "align" and by_split)
            assert run(command, place) == 0 and content(place) == after
            assert not list(place.rglob("*-partial-*"))
