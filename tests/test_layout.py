"""Which part may import which, and what an import costs."""

import os
import re
import subprocess
import sys

import pytest

from fairseq_ext import ops
from tests.support import PLUGIN, ROOT

LAYERS = [
    {"errors", "extras", "estimates", "loading", "memory", "shell"},
    {"files", "flags", "gpu", "repeats"},
    {"chat_logs", "ops", "tokenization"},
    {"bleu"},
    {"compat", "runtime"},
    {"data", "checkpoints", "training", "transformer"},
    {"align", "models"},
    {"generate", "hf"},
    {"nat", "unlikelihood"},
    {"api", "evaluate", "translator"},
    {"workflows"},
    {"cli"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
REGISTERED = """
from fairseq import criterions, models, tasks
assert {"unlikelihood_token", "unlikelihood_seq"} < set(criterions.CRITERION_REGISTRY)
assert {"nat_fertility_loss", "nat_finetune"} < set(criterions.CRITERION_REGISTRY)
assert "nat_fertility_small" in models.ARCH_MODEL_REGISTRY
assert {"translation_distill", "chat"} < set(tasks.TASK_REGISTRY)
assert len(fairseq.data.data_utils.batch_by_size(range(3), int, required_batch_size_multiple=8))
"""


def loaded_by(code):
    """The top-level modules that a new process has after this code."""
    code = f"import sys, atexit; atexit.register(lambda: print(*sys.modules))\n{code}"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    return {name.partition(".")[0] for name in output.splitlines()[-1].split()}


@pytest.mark.parametrize("package", sorted(p.parent.name for p in PLUGIN.glob("*/__init__.py")))
def test_imports_run_downwards_and_never_between_the_methods(package):
    source = "".join(file.read_text() for file in (PLUGIN / package).rglob("*.py"))
    imported = set(
        re.findall(r"(?:^\s*from |^\s*import |\(\")fairseq_ext\.(\w+)", source, re.MULTILINE)
    )
    assert not {name for name in imported - {package} if LEVEL[name] >= LEVEL[package]}


@pytest.mark.parametrize("arguments", [["path"], ["--help"]])
def test_the_quick_commands_import_no_library(arguments):
    found = loaded_by(f"from fairseq_ext.cli import main; main({arguments})")
    assert "fairseq_ext" in found and not found & {"torch", "fairseq", "numpy", "sentencepiece"}


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnx_runtime_loads(tmp_path, given, expected):
    """A stand-in takes the library's place, so nothing can be sent."""
    stand_in = "import os; print(os.environ['ORT_DISABLE_TELEMETRY'], flush=True); os._exit(0)"
    (tmp_path / "onnxruntime.py").write_text(stand_in)
    code = "from fairseq_ext.runtime.onnx.graphs import Sessions; Sessions(None, 1)"
    variables = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"} | given
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables)
    assert found.decode().strip() == expected


def test_an_export_runs_without_torch_even_where_it_is_installed(exported):
    found = loaded_by(f"import fairseq_ext as f; f.Translator({str(exported)!r}).translate(['a'])")
    assert "onnxruntime" in found and not found & {"torch", "fairseq"}


@pytest.mark.slow
def test_ops_imports_no_fairseq():
    found = loaded_by("from fairseq_ext import ops; ops.seq_rep([])")
    assert "torch" in found and "fairseq" not in found


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "import fairseq, fairseq_ext",
        "import fairseq_ext, importlib.util; importlib.util.find_spec('fairseq'); import fairseq",
        "import fairseq_ext.nat.student.decoder, fairseq",
        "import fairseq_ext.data.folder, fairseq",
        "import fairseq_ext.hf.causal.model, fairseq",
        "import fairseq_ext.generate.scoring, fairseq",
        "import fairseq_ext.models.protocol, fairseq",
        "import fairseq_ext.evaluate.driver, fairseq",
    ],
)
def test_the_plugin_registers_in_any_order_of_imports(start):
    assert "fairseq" in loaded_by(start + REGISTERED)


def test_the_docs_list_every_public_name():
    page = (ROOT / "docs" / "python.md").read_text()
    assert set(re.findall(r"^\| `ops\.(\w+)", page, re.MULTILINE)) == set(ops.__all__)
