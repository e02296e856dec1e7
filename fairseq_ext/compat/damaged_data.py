"""Name a damaged `.bin` or `.idx` file when its dataset is opened.

fairseq would fail on some later row without naming the file, or read other tokens without failing.
"""

import struct
from collections.abc import Sized
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import indexed_dataset

from fairseq_ext.errors import InputError

_MAPPED = struct.Struct("<9sQBQ")  # Mark, version, type, rows.
_LEGACY = struct.Struct("<8sQQQQQ")  # Mark, version, type, bytes a token, rows, sizes.
_MAPPED_MARK = b"MMIDIDX\0\0"
_LEGACY_MARK = b"TNTIDX\0\0"


class Layout(NamedTuple):
    tokens: np.ndarray
    """All the rows, one after the other, as they are stored."""
    offsets: np.ndarray
    """[rows + 1], where each row starts and the last one ends."""
    shift: int
    """What the format adds to each token: 1 for `lazy` and `cached`, and 0 for `mmap`."""


def damaged(file: Path | str, cause: str) -> InputError:
    return InputError(f"{file} is damaged: {cause}; copy it again, or make the folder again")


def read_layout(prefix: Path | str) -> Layout:
    """That of PREFIX.bin, once PREFIX.idx agrees with itself and with that file's size."""
    index = Path(f"{prefix}.idx")
    data = Path(f"{prefix}.bin")
    for file in (index, data):
        if not file.is_file():
            raise InputError(f"{file} is missing; copy it again, or make the folder again")
    try:
        dtype, offsets, shift = _read_index(index.read_bytes())
    except (ValueError, KeyError, OverflowError, struct.error):
        raise damaged(index, "it is cut short, or is no index of a dataset") from None
    size = data.stat().st_size
    expected = int(offsets[-1]) * dtype.itemsize
    if size != expected:
        raise damaged(data, f"it has {size} bytes, but {index.name} lists {expected}")
    return Layout(np.memmap(data, dtype, "r") if size else np.zeros(0, dtype), offsets, shift)


def _read_index(content: bytes) -> tuple[np.dtype, np.ndarray, int]:
    sizes: np.ndarray
    if content.startswith(_MAPPED_MARK):
        _, version, code, rows = _MAPPED.unpack_from(content)
        dtype = np.dtype(indexed_dataset._code_to_dtype[code])
        sizes = np.frombuffer(content, np.int32, rows, _MAPPED.size)
        starts = np.frombuffer(content, np.int64, offset=_MAPPED.size + sizes.nbytes)
        offsets = np.append(0, sizes.cumsum(dtype=np.int64))
        shift = 0
        sound = np.array_equal(starts, offsets[:-1] * dtype.itemsize)
    else:
        mark, version, code, width, rows, count = _LEGACY.unpack_from(content)
        dtype = np.dtype(indexed_dataset._code_to_dtype[code])
        numbers = np.frombuffer(content, np.int64, offset=_LEGACY.size)
        places, offsets, sizes = np.split(numbers, [rows + 1, 2 * (rows + 1)])
        sound = mark == _LEGACY_MARK and len(sizes) == count
        shift = 1
        if count == rows and dtype.kind in "iu":  # Else its rows are no lists of tokens.
            sound &= width == dtype.itemsize and np.array_equal(places, np.arange(rows + 1))
            sound &= np.array_equal(offsets, np.append(0, sizes.cumsum()))
    if not sound or version != 1 or (sizes < 0).any():
        raise ValueError
    return dtype, offsets, shift


def check_tokens(prefix: Path | str, layout: Layout, dictionary: Sized) -> None:
    tokens = layout.tokens
    shift = layout.shift
    if len(tokens) and not shift <= tokens.min() <= tokens.max() < len(dictionary) + shift:
        raise InputError(
            f"{prefix}.bin holds tokens outside its dictionary of {len(dictionary)}: it is "
            "damaged, or was made with another dictionary"
        )


def apply() -> bool:
    stock = indexed_dataset.make_dataset

    @wraps(stock)
    def make_dataset(
        path: str, impl: Any, fix_lua_indexing: bool = False, dictionary: Any = None
    ) -> Any:
        is_there = any(Path(f"{path}.{suffix}").is_file() for suffix in ("idx", "bin"))
        if is_there and str(impl) in ("mmap", "lazy", "cached"):
            layout = read_layout(path)
            if dictionary is not None and (fix_lua_indexing or not layout.shift):
                check_tokens(path, layout, dictionary)
        return stock(path, impl, fix_lua_indexing, dictionary)

    indexed_dataset.make_dataset = make_dataset
    return True
