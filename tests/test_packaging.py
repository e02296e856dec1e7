"""The package as a wheel, outside the checkout, under the real commands."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distribution, distributions, version

import pytest
from packaging.requirements import Requirement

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


def test_make_student_runs_from_the_wheel(installed, teacher, text, tmp_path):
    flags = [teacher, text / "test.en", "--out", tmp_path, "--max-update", 1, "--cpu"]
    done = run(installed, sys.executable, installed / "bin/fairseq-ext", "make-student", *flags)
    assert "student, verified" in done.stdout and f"--user-dir {installed}" in done.stderr
    assert "agreement with the teacher: " in done.stderr


def test_the_plugin_loads_without_its_extras():
    code = f"""
import argparse, sys
absent = ["transformers", "peft", "onnx", "onnxruntime", "matplotlib", "triton", "torchaudio"]
sys.modules |= dict.fromkeys(absent)
from fairseq import utils
utils.import_user_module(argparse.Namespace(user_dir={str(PLUGIN)!r}))
from fairseq_ext import cli
cli.main(["translate", "--help"])
"""
    assert "--nat-onnx" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_small_install_translates_an_export(installed, exported, student, text, tmp_path):
    """An environment of its own, with nothing but the wheel and the four libraries."""
    venv.create(tmp_path)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    for library in map(distribution, ("onnxruntime", "numpy", "sentencepiece", "sentencex")):
        for name in {file.parts[0] for file in library.files} - {".."}:
            (site / name).symlink_to(library.locate_file(name))
    python, source = tmp_path / "bin" / "python", text / "test.en"
    assert "No module named 'torch'" in run(installed, python, "-c", "import torch").stderr

    command = [python, installed / "bin" / "fairseq-ext"]
    for samples in (0, 3):
        expected = Translator(exported, npd_samples=samples).translate(source.open())
        flags = ["--input", source, "--npd-samples", samples]
        done = run(installed, *command, "translate", exported, *flags)
        (warning,) = done.stderr.splitlines()
        assert (
            done.stdout.splitlines() == expected and all(expected) and "twice in a row" in warning
        )
    for arguments in (["translate", exported, "--path", student], ["prepare"]):
        (line,) = run(installed, *command, *arguments).stderr.splitlines()
        assert "run `pip install .`" in line


def stand_in(folder, name, number, needs=()):
    """A wheel with nothing but its metadata."""
    stem = f"{name.replace('-', '_')}-{number}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {number}"]
    files = {
        "METADATA": "\n".join([*lines, *(f"Requires-Dist: {need}" for need in needs)]),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    files["RECORD"] = "\n".join(f"{stem}.dist-info/{file},," for file in (*files, "RECORD"))
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file, content in files.items():
            wheel.writestr(f"{stem}.dist-info/{file}", content)
    return path


@pytest.mark.parametrize(
    ("way", "mine", "torch", "torchaudio"),
    [
        ("bare", "2.8.0+cu126", "2.13.0", "2.11.1"),
        ("pinned", "2.8.0+cu126", "2.8.0+cu126", "2.11.0"),
        ("without torchaudio", "2.9.0a0+vendor", "2.9.0a0+vendor", None),
    ],
)
def test_the_manual_s_installs_keep_torch(installed, tmp_path, way, mine, torch, torchaudio):
    """Real pip and the real requirements, with empty wheels in place of an index."""
    if not (fairseq := next(iter(distributions(name="ve-fairseq")), None)):
        pytest.skip("the default build of fairseq is not installed")
    (ours,) = distributions(path=[str(installed)])
    needs = [Requirement(n) for n in (*ours.requires, *fairseq.requires) if "extra ==" not in n]
    for name in {need.name for need in needs} - {"torch", "torchaudio"}:
        stand_in(tmp_path, name, version(name), fairseq.requires if name == "ve-fairseq" else ())
    stand_in(tmp_path, "torch", "2.13.0")
    stand_in(tmp_path, "torchaudio", "2.8.0", ["torch==2.8.0"])
    stand_in(tmp_path, "torchaudio", "2.11.0")
    stand_in(tmp_path, "torchaudio", "2.11.1", ["torch>=2.11"])

    venv.create(tmp_path / "venv")
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    (checkout := tmp_path / "checkout").mkdir()
    shutil.unpack_archive(stand_in(checkout, "torch", mine), site, "zip")
    wheel = stand_in(checkout, ours.name, ours.version, ours.requires)
    (checkout / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "ready"\nbackend-path = ["."]\n'
    )
    (checkout / "ready.py").write_text(
        "import shutil\n"
        "def build_wheel(out, *_, **__):\n"
        f"    shutil.copy({wheel.name!r}, out)\n"
        f"    return {wheel.name!r}\n"
    )

    page = (ROOT / "docs" / "compatibility.md").read_text().partition("## Keeping your")[2]
    pinned, without = re.findall("```bash\n(.*?)\n```", page, re.DOTALL)[:2]
    assert pinned in (ROOT / "README.md").read_text()
    script = {"bare": "pip install .", "pinned": pinned, "without torchaudio": without}[way]
    pip = 'pip() { "$PYTHON" -m pip --python ../venv "$@"; }\n'
    settings = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "PIP_CONFIG_FILE": os.devnull}
    settings |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_NO_CACHE_DIR": "1"}
    subprocess.run(["bash", "-ec", pip + script], cwd=checkout, env=settings, check=True)

    found = {package.name: package.version for package in distributions(path=[str(site)])}
    assert (found["torch"], found.get("torchaudio")) == (torch, torchaudio) and ours.name in found
    for need in needs:
        assert need.name == "torchaudio" or need.specifier.contains(found[need.name], True)
