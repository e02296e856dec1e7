"""The recipes keep only whole files. `curl` is a stub that copies a local reply."""

import bz2
import gzip
import io
import lzma
import os
import shlex
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT
from tests.test_recipes import tar

TEXT = b"".join(b"<unk> line %d\n" % number for number in range(300))
PAGE = b"\n<!DOCTYPE html>\n<html><body>Before you continue</body></html>\n"
CURL = """#!/usr/bin/env bash
echo "${@: -1}" >>asked
mkdir -p "$(dirname "${@: -2:1}")" && cp reply "${@: -2:1}" && exit "${CURL_STATUS:-0}"
"""


def zipped(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


TEXTS = {
    "a": TEXT,
    "a.gz": gzip.compress(TEXT),
    "a.bz2": bz2.compress(TEXT),
    "a.xz": lzma.compress(TEXT),
}
FILES = TEXTS | {"a.tgz": tar({"member": TEXT}), "a.zip": zipped({"member": TEXT})}


def getting(name):
    """The line of a recipe that gets the text `a` by way of this file."""
    if name in TEXTS:
        return f'download site/{name} "$TEXT/{name}"'
    return f"gather a unpack site/{name} member"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my text").mkdir()
    return tmp_path / "my text"


@pytest.fixture
def bash(folder, tmp_path):
    """Runs lines after `corpora.sh`, and returns the message that stopped them, if any."""
    stubs = tmp_path / "stubs"
    stubs.mkdir()
    for name, script in (("curl", CURL), ("fairseq-ext", "#!/bin/sh\n")):
        (stubs / name).write_text(script)
        (stubs / name).chmod(0o755)

    def run(script, reply=b"", **variables):
        (tmp_path / "reply").write_bytes(reply)
        path = os.pathsep.join([str(stubs), os.path.dirname(sys.executable), os.environ["PATH"]])
        variables |= {"PATH": path, "OUT": str(tmp_path)}
        variables |= {"TEXT": folder.name, "WORK": "work", "ROOT": str(ROOT)}
        script = f'source "$ROOT/scripts/lib/corpora.sh"\n{script}\necho went on'
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert (done.returncode == 0) == ("went on" in done.stdout)
        return done.stderr if done.returncode else None

    return run


@pytest.mark.parametrize("name", FILES)
def test_a_whole_reply_is_kept_and_asked_for_once(bash, folder, tmp_path, name):
    assert bash(f"{getting(name)}\n{getting(name)}\nplain_text 1 a", FILES[name]) is None
    assert (folder / name).read_bytes() == FILES[name]
    assert (tmp_path / "work" / "text" / "a").read_bytes() == TEXT
    assert (tmp_path / "asked").read_text() == f"site/{name}\n"


@pytest.mark.parametrize("name", FILES)
def test_a_reply_that_is_not_the_file_is_not_kept(bash, folder, name):
    for reply in (PAGE, b"\xef\xbb\xbf<HTML>\n", b"", FILES[name][:-5], gzip.compress(PAGE)):
        assert f"save it as my text/{name}\n" in bash(getting(name), reply)
        assert not list(folder.iterdir())
    assert f"cannot download site/{name};" in bash(getting(name), FILES[name], CURL_STATUS="18")
    assert not list(folder.iterdir())


@pytest.mark.parametrize("name", FILES)
def test_a_bad_file_that_is_there_is_named_and_left(bash, folder, name):
    scripts = [getting(name)]
    if name in TEXTS:
        scripts += ["gather a false", "plain_text 1 a"]
    bad_contents = [PAGE, b""]
    if name != "a":  # Plain text that is cut short is caught only as it is downloaded.
        bad_contents.append(FILES[name][:-5])
    for content in bad_contents:
        (folder / name).write_bytes(content)
        for script in scripts:
            assert f"my text/{name} is empty, cut short or not what" in bash(script)
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == {name: content}


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_taken_plain_or_compressed(bash, folder, tmp_path, name):
    (folder / name).write_bytes(TEXTS[name])
    script = f"{getting('a')}\n{getting('a.gz')}\ngather a false\nplain_text 2 a"
    assert bash(script, SMOKE="1") is None
    assert (tmp_path / "work" / "text" / "a").read_text() == "<unk> line 0\n<unk> line 1\n"
    assert not (tmp_path / "asked").exists()


def test_a_command_that_fails_or_prints_nothing_leaves_no_text(bash, folder):
    assert "cannot make my text/a" in bash("gather a true")
    assert bash("half() { echo a; false; echo b; }\ngather a half") is not None
    assert "found no my text/a," in bash("plain_text 1 a")
    assert not list(folder.iterdir())


def stopped(bash, folder, recipe, archives):
    for name, content in archives.items():
        (folder / name).write_bytes(content)
    message = bash(shlex.join([str(ROOT / "scripts" / f"{recipe}.sh"), folder.name]))
    assert {path.name for path in folder.iterdir()} == set(archives)
    return message


def test_a_member_missing_from_the_first_of_three_archives(bash, folder):
    archives = {
        "training-parallel-europarl-v7.tgz": tar({"other": TEXT}),
        "training-parallel-commoncrawl.tgz": tar({"commoncrawl.de-en.en": TEXT}),
        "training-parallel-nc-v9.tgz": tar({"training/news-commentary-v9.de-en.en": TEXT}),
    }
    message = stopped(bash, folder, "wmt14", archives)
    assert "europarl-v7.de-en.en out of my text/training-parallel-europarl-v7.tgz" in message


def test_a_member_missing_from_the_last_archive(bash, folder):
    archives = {
        "training-parallel-ep-v8.tgz": tar({"training-parallel-ep-v8/europarl-v8.ro-en.en": TEXT}),
        "en-ro.txt.zip": zipped({"other": TEXT}),
    }
    message = stopped(bash, folder, "wmt16", archives)
    assert "SETIMES.en-ro.en out of my text/en-ro.txt.zip" in message


def test_iwslt16_says_where_to_get_its_archive_and_what_is_wrong_with_one(bash, folder, tmp_path):
    message = stopped(bash, folder, "iwslt16", {})
    assert "https://wit3.fbk.eu/2016-01, and save it as my text/2016-01.tgz" in message
    for content, complaint in (
        (PAGE, "my text/2016-01.tgz is empty, cut short or not what"),
        (tar({"other": TEXT}), "de-en.tgz out of my text/2016-01.tgz"),
        (
            tar({"2016-01/texts/de/en/de-en.tgz": tar({"other": TEXT})}),
            "train.tags.de-en.en out of my text/2016-01.tgz",
        ),
    ):
        assert complaint in stopped(bash, folder, "iwslt16", {"2016-01.tgz": content})
    assert not (tmp_path / "asked").exists()


def test_the_extra_captions_are_new_and_come_once(bash, folder):
    for split in ("train", "valid", "test"):
        (folder / f"{split}.en").write_text(f"a {split} caption\r\n- odd")
    reply = gzip.compress(b"a  test caption\n+ new\n\n- odd\nnew one \nnew one\n")
    assert bash("gather extra.en more_captions", reply) is None
    assert (folder / "extra.en").read_text() == "+ new\nnew one\n"
