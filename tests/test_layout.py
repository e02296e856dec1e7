import re

import pytest

from fairseq_ext import ops
from tests.support import PLUGIN, ROOT

LAYERS = [
    {"errors", "extras", "compat"},
    {"ops"},
    {"models", "data", "align"},
    {"criterions", "generators"},
    {"evaluation", "tasks"},
    {"cli"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


@pytest.mark.parametrize("package", sorted(p.name for p in PLUGIN.glob("[a-z]*") if p.is_dir()))
def test_imports_run_one_way(package):
    source = "".join(file.read_text() for file in (PLUGIN / package).rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) fairseq_ext\.(\w+)", source, re.MULTILINE))
    assert imported and not {name for name in imported if LEVEL[name] > LEVEL[package]}


def test_ops_never_imports_fairseq():
    source = "".join(file.read_text() for file in (PLUGIN / "ops").glob("*.py"))
    assert "import torch" in source and not re.search(r"(from|import) fairseq\b", source)


def test_the_docs_list_every_public_name():
    page = (ROOT / "docs" / "python.md").read_text()
    assert set(re.findall(r"^\| `ops\.(\w+)", page, re.MULTILINE)) == set(ops.__all__)
