"""The package as a wheel, outside the checkout, under the real commands."""

import os
import platform
import re
import select
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import PackageNotFoundError, distribution, distributions, version
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from fairseq_ext import InputError, Translator, extras
from tests.support import LM, PLUGIN, ROOT, train_flags

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with all that is needed to install."""
    source = tmp_path_factory.mktemp("source")
    leftovers = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    for name in (PLUGIN.name, "install", "scripts"):
        shutil.copytree(ROOT / name, source / name, ignore=leftovers)
    for name in ("setup.py", "pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
    return source


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    target = tmp_path_factory.mktemp("installed")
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


def files(root):
    found = root.rglob("*.*")
    return {path.relative_to(root) for path in found if "__pycache__" not in path.parts}


def test_the_wheel_holds_every_file(installed):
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
    python = tmp_path / "bin" / "python"
    source = text / "test.en"
    assert "No module named 'torch'" in run(installed, python, "-c", "import torch").stderr

    command = [python, installed / "bin" / "fairseq-ext"]
    for samples in (0, 3):
        expected = Translator(exported, npd_samples=samples).translate(source.open())
        flags = ["--input", source, "--npd-samples", samples]
        done = run(installed, *command, "translate", exported, *flags)
        (warning,) = done.stderr.splitlines()
        assert done.stdout.splitlines() == expected
        assert all(expected)
        assert "twice in a row" in warning
    for arguments in (["translate", exported, "--path", student], ["prepare"]):
        (line,) = run(installed, *command, *arguments).stderr.splitlines()
        assert "run `pip install .`" in line


def applicable(requirements, **environment):
    """The requirements that hold on this machine, or in an environment of markers."""
    needs = map(Requirement, requirements)
    environment = {"extra": ""} | environment
    return [need for need in needs if not need.marker or need.marker.evaluate(environment)]


def stand_in(folder, name, number, needs=()):
    """A wheel with nothing but its metadata."""
    stem = f"{name.replace('-', '_')}-{number}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {number}"]
    files = {
        "METADATA": "\n".join([*lines, *(f"Requires-Dist: {need}" for need in needs)]),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    files["RECORD"] = "\n".join(f"{stem}.dist-info/{file},," for file in (*files, "RECORD"))
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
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
    try:
        fairseq = distribution("ve-fairseq")
    except PackageNotFoundError:
        pytest.skip("the default build of fairseq is not installed")
    (ours,) = distributions(path=[str(installed)])
    needs = applicable([*ours.requires, *fairseq.requires])
    for name in {need.name for need in needs} - {"torch", "torchaudio"}:
        stand_in(tmp_path, name, version(name), fairseq.requires if name == "ve-fairseq" else ())
    stand_in(tmp_path, "torch", "2.13.0")
    stand_in(tmp_path, "torchaudio", "2.8.0", ["torch==2.8.0"])
    stand_in(tmp_path, "torchaudio", "2.11.0")
    stand_in(tmp_path, "torchaudio", "2.11.1", ["torch>=2.11"])

    venv.create(tmp_path / "venv")
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    checkout = tmp_path / "checkout"
    checkout.mkdir()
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


def test_the_small_and_the_full_install_replace_each_other(
    source, installed, exported, text, tmp_path
):
    """Real pip with no index. It finds the small install's libraries, and stand-ins for others."""
    venv.create(tmp_path / "venv")
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    wanted = ["onnxruntime", "numpy", "sentencepiece", "sentencex", "pip", "setuptools"]
    if sys.version_info < (3, 11):
        wanted.append("tomli")
    for name in wanted:
        library = distribution(name)
        needed = [need.name for need in applicable(library.requires or [])]
        wanted += [other for other in needed if other not in wanted]
        for top in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(library.locate_file(top))
    python = tmp_path / "venv" / "bin" / "python"
    settings = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1"}
    settings |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    lines = text / "test.en"
    expected = Translator(exported).translate(lines.open())

    def output_of(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=settings, text=True)

    def install(target):
        output_of(python, "-m", "pip", "install", "--no-build-isolation", "--no-compile", target)
        output_of(python, "-m", "pip", "check")
        assert files(site / PLUGIN.name) == files(source / PLUGIN.name)
        found = output_of(python.with_name("fairseq-ext"), "translate", exported, "--input", lines)
        assert found.splitlines() == expected
        (ours,) = distributions(name="fairseq-ext", path=[str(site)])
        return ours

    (full,) = distributions(path=[str(installed)])
    small = install(f"git+{source.as_uri()}#subdirectory=install/small")
    assert small.version == f"{full.version}+small"
    for extra, libraries in (
        ("moses", {"sacremoses", "subword-nmt"}),
        ("tokenizers", {"tokenizers"}),
    ):
        names = {need.name for need in applicable(small.requires, extra=extra)}
        assert names - {*wanted} == libraries

    for need in applicable(full.requires):
        if need.name not in wanted:
            stand_in(tmp_path, need.name, version(need.name))
    assert install(f"git+{source.as_uri()}").requires == full.requires
    assert install(source / "install" / "small").version == f"{full.version}+small"


@pytest.mark.parametrize(
    ("system", "machine", "minor", "gets_fairseq", "sentencex", "sentencepiece"),
    [
        ("linux", "x86_64", 11, True, "1.0.32", "0.2.3"),
        ("linux", "x86_64", 12, True, "1.0.32", "0.2.3"),
        ("linux", "x86_64", 10, False, "1.0.32", "0.2.3"),
        ("linux", "x86_64", 13, False, "1.0.32", "0.2.3"),
        ("linux", "aarch64", 12, False, "1.0.32", "0.2.3"),
        ("darwin", "arm64", 10, False, "0.6.1", "0.2.3"),
        ("darwin", "arm64", 12, False, "1.0.32", "0.2.3"),
        ("darwin", "x86_64", 12, False, "1.0.32", "0.2.2"),
        ("win32", "AMD64", 12, False, "1.0.32", "0.2.3"),
        ("win32", "ARM64", 12, False, "0.6.1", "0.2.3"),
    ],
)
def test_each_platform_is_asked_only_for_what_has_a_wheel_there(
    installed, monkeypatch, system, machine, minor, gets_fairseq, sentencex, sentencepiece
):
    (ours,) = distributions(path=[str(installed)])
    markers = {"sys_platform": system, "platform_machine": machine, "python_version": f"3.{minor}"}
    needs = applicable(ours.requires, extra="hf", **markers)
    names = {need.name for need in needs}
    training = {"ve-fairseq", "torch", "transformers", "peft"}
    assert names & training == (training if gets_fairseq else set())

    def newest(name, releases):
        for need in needs:
            if need.name == name:
                releases = list(need.specifier.filter(releases))
        return releases[-1]

    assert newest("sentencex", ["0.6.1", "1.0.32"]) == sentencex
    assert newest("sentencepiece", ["0.2.2", "0.2.3"]) == sentencepiece

    modules = {"fairseq": None, "sacremoses": None}
    interpreter = SimpleNamespace(platform=system, version_info=(3, minor), modules=modules)
    monkeypatch.setattr(extras, "sys", interpreter)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    for name in modules:
        monkeypatch.setitem(sys.modules, name, None)
    advice = "run `pip install .`" if gets_fairseq else f"{machine} with Python 3.{minor}. Here"
    with pytest.raises(InputError, match=re.escape(advice)):
        extras.require("fairseq")
    with pytest.raises(InputError, match="run `pip install sacremoses`"):
        extras.require("sacremoses")


def test_the_quickstart_says_what_works_on_another_platform(source, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import platform\nplatform.machine = lambda: 'arm64'"
    )
    python = tmp_path / "python3"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{tmp_path}" exec "{sys.executable}" "$@"'
    )
    python.chmod(0o755)
    (tmp_path / "fairseq-ext").symlink_to(shutil.which("true"))  # The small install is active.
    for tool in ("dirname", "uname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    command = [shutil.which("bash"), source / "scripts" / "quickstart.sh"]
    settings = {"PATH": str(tmp_path), "PIP_NO_INDEX": "1"}
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 1 and not (source / ".venv").exists()
    assert "only on Linux x86-64" in done.stderr and "pip install ./install/small" in done.stderr


def test_translating_needs_nothing_that_windows_lacks(exported, text, tmp_path):
    """With Windows's line endings in a pipe, and without a locale of UTF-8."""
    code = """
import os, select, sys
del os.fork, os.register_at_fork, os.pread, os.sched_getaffinity, select.poll
sys.modules |= dict.fromkeys(["fcntl", "termios", "resource", "pwd", "grp"])
from fairseq_ext.cli import main
sys.exit(main())
"""
    lines = [*(text / "test.en").read_text().splitlines(), "猫"]
    expected = Translator(exported).translate(lines)
    settings = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    settings |= {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", code, "translate", exported]
    given = "\r\n".join(lines).encode("utf-8-sig")
    found = subprocess.check_output(command, input=given, env=settings)
    assert found.decode().splitlines() == expected and "猫" in expected[-1]


def test_a_terminal_that_cannot_be_polled_is_answered_line_by_line(exported, monkeypatch):
    """On macOS, `poll` says of any terminal that it is no valid descriptor."""
    poller = SimpleNamespace(register=lambda *_: None, poll=lambda _: [(0, select.POLLNVAL)])
    monkeypatch.setattr(select, "poll", lambda: poller)
    reader, writer = os.pipe()
    os.write(writer, b"first\nsecond\n")
    os.close(writer)
    with open(reader) as lines:
        next(Translator(exported).stream(lines))
        assert lines.read() == "second\n"
