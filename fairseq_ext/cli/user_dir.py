"""`--user-dir`, a folder that registers a lab's own models, criterions and rules with fairseq."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require

_PARTS = ("__init__.py", "models", "tasks")
"""What fairseq imports of such a folder."""


def add_user_dir(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--user-dir",
        type=Path,
        metavar="DIR",
        help="a folder that registers your own models, criterions or rules, as for fairseq-train",
    )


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
