"""Names for files in a table."""

import os
from collections.abc import Sequence
from pathlib import Path


def short_names(paths: Sequence[str | Path]) -> list[str]:
    """Each path without the folders that all of them share, or as it is if they share none."""
    folders = [os.path.dirname(os.path.abspath(path)) for path in paths]
    if not folders or os.path.commonpath(folders) == os.sep:
        return [str(path) for path in paths]
    return [os.path.relpath(path, os.path.commonpath(folders)) for path in paths]
