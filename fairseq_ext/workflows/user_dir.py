"""What a workflow must know of its `--user-dir`, the folder of a lab's own code."""

import hashlib
import subprocess
import sys
from pathlib import Path

from fairseq_ext.errors import InputError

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
"""The commands that take the flag, since they load a checkpoint."""

_LACKS_PLUGIN = 3
"""An exit status that Python itself does not give."""
_PROBE = f"""
import argparse, sys, fairseq.utils
fairseq.utils.import_user_module(argparse.Namespace(user_dir=sys.argv[1]))
sys.exit(0 if "fairseq_ext" in sys.modules else {_LACKS_PLUGIN})
"""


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
            name = file.relative_to(folder).as_posix()
            digest.update(name.encode(errors="surrogateescape"))
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
