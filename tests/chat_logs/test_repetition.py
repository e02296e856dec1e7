"""The report of `fairseq-ext repetition`, and what it costs to import."""

import subprocess
import sys

import pytest

from fairseq_ext.chat_logs.repetition import LoggedLoop, measure_repetition
from tests.chat import write_json

SENTENCE = "The ferry is late again today. "
RECORDS = [
    {"prompt": "When?", "completion": "At noon."},
    {"prompt": "Why?", "completion": SENTENCE * 30},
    {"prompt": "Where?"},
]
IMPORT_EVERY_MODULE = """
import importlib, pkgutil
from fairseq_ext import chat_logs
for module in pkgutil.walk_packages(chat_logs.__path__, "fairseq_ext.chat_logs."):
    importlib.import_module(module.name)
"""
RUN_THE_COMMAND = """
from fairseq_ext.cli import main
assert main(["repetition", "log.jsonl"]) == 0
"""


def test_the_report_of_a_log(tmp_path):
    report = measure_repetition(write_json(tmp_path / "log.jsonl", RECORDS))
    excerpt = (SENTENCE * 2)[:60]
    assert report.loops == [LoggedLoop(2, 1, "content", len(SENTENCE), excerpt)]
    assert (report.records, report.answers, report.unanswered_lines) == (3, 2, [3])
    assert report.uniq_seq == 8
    assert report.seq_rep[1] == pytest.approx((0 + 29 / 30) / 2)


@pytest.mark.parametrize("code", [IMPORT_EVERY_MODULE, RUN_THE_COMMAND], ids=["package", "command"])
def test_reading_a_log_imports_neither_torch_nor_fairseq(tmp_path, code):
    write_json(tmp_path / "log.jsonl", RECORDS)
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    modules = set(output.splitlines()[-1].split())
    assert "fairseq_ext.chat_logs.repetition" in modules
    assert not modules & {"torch", "fairseq", "numpy", "transformers"}
