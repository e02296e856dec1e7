"""`--user-dir`, a folder that registers a lab's own models, criterions and rules with fairseq."""

import hashlib
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require

COMMANDS = (
    "make-student",
    "prepare",
    "distill",
    "trim",
    "export",
    "translate",
    "explain",
    "evaluate-mt",
    "cure",
    "evaluate-lm",
    "export-hf",
    "model-flags",
)
"""Those that load a checkpoint."""

_PARTS = ("__init__.py", "models", "tasks")
"""What fairseq imports of such a folder."""
_LACKS_PLUGIN = 3
_PROBE = f"""
import argparse, sys, fairseq.utils
fairseq.utils.import_user_module(argparse.Namespace(user_dir=sys.argv[1]))
sys.exit(0 if "fairseq_ext" in sys.modules else {_LACKS_PLUGIN})
"""


def add_user_dir(parser: ArgumentParser) -> None:
    text = "a folder that registers your own models, criterions or rules, as for fairseq-train"
    parser.add_argument("--user-dir", type=Path, metavar="DIR", help=text)


def import_user_dir(folder: Path) -> None:
    """Import the folder as fairseq's own commands do. A fault in its code keeps its traceback."""
    if folder.is_file():
        raise InputError(f"--user-dir {folder} is a file; give a folder with an __init__.py")
    if folder.is_dir() and not any((folder / part).exists() for part in _PARTS):
        raise InputError(f"--user-dir {folder} has no __init__.py, so it would register nothing")
    import_user_module = require("fairseq.utils").import_user_module
    try:
        import_user_module(Namespace(user_dir=str(folder)))
    except FileNotFoundError:
        if folder.exists():
            raise
        raise InputError(f"--user-dir {folder} does not exist") from None
    except ImportError as error:
        raise InputError(f"--user-dir {folder} cannot be imported: {error}") from None


def check_imports_plugin(folder: Path) -> None:
    """Refuse a folder that would leave `fairseq-train`, which takes only one, without the plugin.

    This process has the plugin already, so only a new one can tell.
    """
    probe = subprocess.run([sys.executable, "-c", _PROBE, folder], capture_output=True, check=False)
    if probe.returncode == _LACKS_PLUGIN:
        raise InputError(
            f"fairseq-train takes one --user-dir, so add the line `import fairseq_ext` to "
            f"{folder / '__init__.py'}"
        )


def digest_code(folder: Path) -> str:
    """Digest the folder's Python files, wherever it lies."""
    digest = hashlib.sha256()
    for file in sorted(folder.rglob("*.py")):
        if file.is_file():
            digest.update(file.relative_to(folder).as_posix().encode(errors="surrogateescape"))
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
