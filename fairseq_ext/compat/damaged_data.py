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

_MAPPED_HEADER = struct.Struct("<9sQBQ")  # Mark, version, type, rows.
_LEGACY_HEADER = struct.Struct("<8sQQQQQ")  # Mark, version, type, bytes a token, rows, sizes.
_MAPPED_MARK = b"MMIDIDX\0\0"
_LEGACY_MARK = b"TNTIDX\0\0"
_VERSION = 1


class Layout(NamedTuple):
    """A dataset's tokens, and where its rows lie among them."""

    tokens: np.ndarray
    """All the rows, one after the other, as they are stored."""
    offsets: np.ndarray
    """[rows + 1], where each row starts and the last one ends."""
    shift: int
    """What the format adds to each token: 1 for `lazy` and `cached`, and 0 for `mmap`."""


class _Index(NamedTuple):
    """What an `.idx` file says of its `.bin` file. See `Layout`."""

    dtype: np.dtype
    offsets: np.ndarray
    shift: int


def damage_error(file: Path | str, cause: str) -> InputError:
    return InputError(f"{file} is damaged: {cause}; copy it again, or make the folder again")


def read_layout(prefix: Path | str) -> Layout:
    """Map PREFIX.bin into memory, once PREFIX.idx agrees with itself and with that file's size."""
    index_file = Path(f"{prefix}.idx")
    data_file = Path(f"{prefix}.bin")
    for file in (index_file, data_file):
        if not file.is_file():
            raise InputError(f"{file} is missing; copy it again, or make the folder again")
    try:
        index = _parse_index(index_file.read_bytes())
    except (ValueError, KeyError, OverflowError, struct.error):
        raise damage_error(index_file, "it is cut short, or is no index of a dataset") from None

    size = data_file.stat().st_size
    expected = int(index.offsets[-1]) * index.dtype.itemsize
    if size != expected:
        cause = f"it has {size} bytes, but {index_file.name} lists {expected}"
        raise damage_error(data_file, cause)
    if size == 0:  # An empty file cannot be mapped.
        return Layout(np.zeros(0, index.dtype), index.offsets, index.shift)
    return Layout(np.memmap(data_file, index.dtype, "r"), index.offsets, index.shift)


def _parse_index(content: bytes) -> _Index:
    """Parse an `.idx` file of either format. One that contradicts itself raises `ValueError`."""
    if content.startswith(_MAPPED_MARK):
        return _parse_mapped_index(content)
    return _parse_legacy_index(content)


def _parse_mapped_index(content: bytes) -> _Index:
    """Parse the index of `mmap`: a header, each row's size, and the byte at which each starts."""
    _, version, type_code, rows = _MAPPED_HEADER.unpack_from(content)
    dtype = np.dtype(indexed_dataset._code_to_dtype[type_code])
    sizes = np.frombuffer(content, np.int32, count=rows, offset=_MAPPED_HEADER.size)
    start_bytes = np.frombuffer(content, np.int64, offset=_MAPPED_HEADER.size + sizes.nbytes)
    offsets = np.append(0, sizes.cumsum(dtype=np.int64))
    if version != _VERSION or (sizes < 0).any():
        raise ValueError("an unknown version, or a negative size")
    if not np.array_equal(start_bytes, offsets[:-1] * dtype.itemsize):
        raise ValueError("the rows do not follow one another")
    return _Index(dtype, offsets, shift=0)


def _parse_legacy_index(content: bytes) -> _Index:
    """Parse the index of `lazy` and `cached`, whose rows may be tensors of any shape.

    After the header come where each row's sizes start, where its values start, and all the sizes.
    """
    mark, version, type_code, token_bytes, rows, size_count = _LEGACY_HEADER.unpack_from(content)
    dtype = np.dtype(indexed_dataset._code_to_dtype[type_code])
    numbers = np.frombuffer(content, np.int64, offset=_LEGACY_HEADER.size)
    size_offsets, offsets, sizes = np.split(numbers, [rows + 1, 2 * (rows + 1)])
    if mark != _LEGACY_MARK or version != _VERSION:
        raise ValueError("an unknown format")
    if len(sizes) != size_count or (sizes < 0).any():
        raise ValueError("a missing or negative size")

    rows_are_token_lists = size_count == rows and dtype.kind in "iu"
    if rows_are_token_lists:
        has_one_size_a_row = np.array_equal(size_offsets, np.arange(rows + 1))
        is_contiguous = np.array_equal(offsets, np.append(0, sizes.cumsum()))
        if not (has_one_size_a_row and is_contiguous and token_bytes == dtype.itemsize):
            raise ValueError("the rows do not follow one another")
    return _Index(dtype, offsets, shift=1)


def check_tokens(prefix: Path | str, layout: Layout, dictionary: Sized) -> None:
    """Refuse a dataset that holds a token which the dictionary lacks."""
    if len(layout.tokens) == 0:
        return
    first_valid = layout.shift
    last_valid = layout.shift + len(dictionary) - 1
    if not first_valid <= layout.tokens.min() <= layout.tokens.max() <= last_valid:
        raise InputError(
            f"{prefix}.bin holds tokens outside its dictionary of {len(dictionary)}: it is "
            "damaged, or was made with another dictionary"
        )


def apply() -> bool:
    stock = indexed_dataset.make_dataset

    @wraps(stock)
    def make_dataset(
        path: str, impl: Any, fix_lua_indexing: bool = False, dictionary: Sized | None = None
    ) -> Any:
        is_there = any(Path(f"{path}.{suffix}").is_file() for suffix in ("idx", "bin"))
        if is_there and str(impl) in ("mmap", "lazy", "cached"):
            layout = read_layout(path)
            is_read_as_tokens = fix_lua_indexing or layout.shift == 0
            if dictionary is not None and is_read_as_tokens:
                check_tokens(path, layout, dictionary)
        return stock(path, impl, fix_lua_indexing, dictionary)

    indexed_dataset.make_dataset = make_dataset
    return True
