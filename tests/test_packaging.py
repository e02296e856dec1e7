"""The package as a wheel, outside the checkout, under the real commands."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distribution

import pytest

from fairseq_ext import Translator
from tests.support import LM, PLUGIN, ROOT, train_flags

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    shutil.copytree(PLUGIN, source / PLUGIN.name)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", target, source], check=True)
    return target


def run(installed, *command):
    environment = os.environ | {"PYTHONPATH": str(installed)}
    return subprocess.run(
        [*map(str, command)], cwd=installed.parent, env=environment, capture_output=True, text=True
    )


def test_the_wheel_holds_every_file(installed):
    def files(root):
        found = root.rglob("*.*")
        return {path.relative_to(root) for path in found if "__pycache__" not in path.parts}

    assert files(installed / PLUGIN.name) == files(PLUGIN)


@pytest.mark.parametrize("copy", ["installed", "checkout"])
def test_either_copy_serves_as_the_user_dir(installed, tales, tmp_path, copy):
    path = PLUGIN
    if copy == "installed":
        path = run(installed, installed / "bin" / "fairseq-ext", "path").stdout.strip()
        assert path == str(installed / PLUGIN.name)
    flags = [*LM, "--criterion", "unlikelihood_token", "--tokens-per-sample", 60, "--cpu"]
    done = run(
        installed, "fairseq-train", *train_flags(tales, tmp_path, 1), *flags, "--user-dir", path
    )
    assert "ul_loss" in done.stdout and (tmp_path / "checkpoint_last.pt").is_file(), done.stderr


def test_the_plugin_loads_without_its_extras():
    code = f"""
import argparse, sys
sys.modules |= dict.fromkeys(["transformers", "onnx", "onnxruntime", "matplotlib", "triton"])
from fairseq import utils
utils.import_user_module(argparse.Namespace(user_dir={str(PLUGIN)!r}))
from fairseq_ext import cli
cli.main(["translate", "--help"])
"""
    assert "--nat-onnx" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_small_install_translates_an_export(installed, exported, student, text, tmp_path):
    """An environment of its own, with nothing but the wheel and the three libraries."""
    venv.create(tmp_path)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    for library in map(distribution, ("onnxruntime", "numpy", "sentencepiece")):
        for name in {file.parts[0] for file in library.files} - {".."}:
            (site / name).symlink_to(library.locate_file(name))
    python, source = tmp_path / "bin" / "python", text / "test.en"
    assert "No module named 'torch'" in run(installed, python, "-c", "import torch").stderr

    command = [python, installed / "bin" / "fairseq-ext"]
    for samples in (0, 3):
        expected = Translator(exported, npd_samples=samples).translate(source.open())
        flags = ["--input", source, "--npd-samples", samples]
        done = run(installed, *command, "translate", exported, *flags)
        assert (done.stdout.splitlines(), done.stderr) == (expected, "") and all(expected)
    for arguments in (["translate", exported, "--path", student], ["prepare"]):
        (line,) = run(installed, *command, *arguments).stderr.splitlines()
        assert "run `pip install .`" in line
