"""Going on with smaller batches when a card runs out of memory."""

from collections.abc import Callable
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that memory has run out.

    PyTorch, CUDA and CTranslate2 raise different classes, with the same words.
    """
    return isinstance(error, RuntimeError) and "out of memory" in str(error)


def in_halves(work: Callable[[list[_Item]], list[_Result]], items: list[_Item]) -> list[_Result]:
    """Call `work` on the items, or on each half of them if it runs out of memory, and so on."""
    try:
        return work(items)
    except RuntimeError as error:
        if not is_out_of_memory(error) or len(items) == 1:
            raise
    # Out here the exception is gone, and with it the tensors that its frames held.
    middle = len(items) // 2
    return in_halves(work, items[:middle]) + in_halves(work, items[middle:])
