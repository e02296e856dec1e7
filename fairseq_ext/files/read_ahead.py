"""Reading ahead in a stream of lines, but never waiting while there is work to do."""

import os
import select
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def read_ahead(
    lines: Iterable[str], size: int, convert: Callable[[str, int], _Item]
) -> Iterator[list[_Item]]:
    """Lists of up to `size` lines, each converted with its number.

    A list ends early where `lines` is a pipe, socket or terminal that has no more for now. It also
    ends at an error, which is raised once the lines before it have been taken.
    """
    window = list[_Item]()
    has_more = None
    numbered = enumerate(lines, 1)
    while True:
        try:
            number, line = next(numbered)
            window.append(convert(line, number))
        except Exception as error:
            if window:
                yield window
            if isinstance(error, StopIteration):
                return
            raise
        has_more = has_more or _watch(lines)
        if len(window) == size or not has_more():
            yield window
            window = []


def _watch(lines: object) -> Callable[[], bool]:
    """A function that tells whether more can be read without waiting."""
    try:
        descriptor = lines.fileno()  # type: ignore[attr-defined]
        is_live = not stat.S_ISREG(os.fstat(descriptor).st_mode)
    except (AttributeError, OSError):
        is_live = False
    if not is_live:
        return lambda: True
    if not hasattr(select, "poll"):  # Windows cannot ask a pipe.
        return lambda: False
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    # macOS cannot ask a terminal, and answers that the descriptor is invalid.
    return lambda: any(not events & select.POLLNVAL for _, events in poller.poll(0))
