"""Copy a checkpoint whole or not at all. fairseq empties `checkpoint_last.pt` before it writes."""

import os
from contextlib import suppress
from functools import wraps

from fairseq.file_io import PathManager


def apply() -> bool:
    stock = PathManager.copy

    @wraps(stock)
    def copy(src_path: str, dst_path: str, overwrite: bool = False) -> bool:
        if not (overwrite and PathManager.supports_rename(str(dst_path))):
            return stock(src_path, dst_path, overwrite)
        destination = os.path.realpath(dst_path)
        # fairseq's own saves use this name too, so the next one replaces a stray.
        draft = f"{destination}.tmp"
        try:
            if not stock(src_path, draft, overwrite=True):
                return False
            with open(draft, "rb") as stream:
                os.fsync(stream.fileno())
            os.replace(draft, destination)
            return True
        finally:
            with suppress(FileNotFoundError):
                os.remove(draft)

    PathManager.copy = staticmethod(copy)
    return True
