"""Exports of formats 1 to 4 translate as they did under the release that wrote them."""

import json
import subprocess
import sys

import pytest

from fairseq_ext import InputError, Translator
from tests.counts import as_format_2
from tests.release.code import release_code
from tests.support import STUDENT, train

pytestmark = pytest.mark.slow

WRITE = """
import json, sys
from fairseq_ext import Translator, cli
lines, exports = json.loads(sys.argv[1])
for out, flags in exports.items():
    assert cli.main(["export", *flags, "--out", out]) == 0
print(json.dumps([Translator(out).translate(lines, max_tokens=1) for out in exports]))
"""


def test_each_format_gives_its_text_in_any_batch_and_has_details(aligned, student, text, tmp_path):
    flags = ["--nat-spare-copies", 0.5, "--nat-blank", "--nat-shortlist", "--student-init", student]
    blank = train(aligned, tmp_path / "blank", *STUDENT, *flags, "--disable-validation").path
    blank = as_format_2(blank, tmp_path / "blank.pt")
    exports = {
        "1": [aligned, "--path", student, "--precision", "int8"],
        "2": [aligned, "--path", student, "--tokenizer", "moses"],
        "3": [aligned, "--path", blank],
    }
    lines = (text / "train.en").read_text().splitlines()[:100]
    code = release_code("baf07a4", tmp_path)
    command = [sys.executable, "-c", WRITE, json.dumps([lines, exports], default=str)]
    released = json.loads(subprocess.check_output(command, cwd=code))
    for name, expected in zip(exports, released, strict=True):
        assert json.loads((code / name / "export.json").read_text())["format"] == int(name)
        (links := tmp_path / f"links {name}").mkdir()  # Model caches keep their files so.
        for file in (code / name).iterdir():
            (links / file.name).symlink_to(file)
        translator = Translator(links, split=False)
        assert translator.translate(lines) == expected and len(set(expected)) > 50
        (tagged,) = translator.translate(["the <b>fox</b> met the owl ."])
        assert 0 <= tagged.index("<b>") < tagged.index("</b>") - 3

    ours, theirs = (
        [line["sentences"][0] for line in one.details(lines[:10])]
        for one in (translator, Translator(aligned, blank))
    )
    assert ours == [one | {"score": pytest.approx(one["score"], abs=1e-4)} for one in theirs]


def test_format_4_ranks_as_it_did_and_cannot_verify(aligned, student, teacher, text, tmp_path):
    flags = [aligned, "--path", student, "--teacher", teacher, "--npd-samples", "3"]
    lines = (text / "test.en").read_text().splitlines()
    code = release_code("ee90e2d", tmp_path)
    command = [sys.executable, "-c", WRITE, json.dumps([lines, {"4": flags}], default=str)]
    (expected,) = json.loads(subprocess.check_output(command, cwd=code))
    assert Translator(code / "4").translate(lines) == expected
    assert next(Translator(code / "4").details(lines))["sentences"][0]["alignment"]
    with pytest.raises(InputError, match="too old for --verify; export again"):
        Translator(code / "4", verify=3)
