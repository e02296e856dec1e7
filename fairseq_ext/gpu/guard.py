"""Trusting a fast path only after it has matched its reference implementation on this card."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_allowed = ContextVar("allowed", default=True)
_VALUES_AT_ONCE = 2**18
_LEAST_NORM = 1e-30  # So that two results of all zeros do not differ.
_BACKOFF = 4  # Each shortage of memory makes the pause about so many times longer.

TOLERANCES = {torch.float32: 5e-3, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
"""Bounds on `relative_difference`, with room for a deep model's rounding and for TF32."""


@contextmanager
def fast_paths(allowed: bool) -> Iterator[None]:
    """Have this thread run only reference implementations for a while, unless `allowed`."""
    token = _allowed.set(allowed and _allowed.get())
    try:
        yield
    finally:
        _allowed.reset(token)


def relative_difference(found: Tensor, expected: Tensor, *, finite_only: bool = False) -> float:
    """Return |found - expected| / |expected|, in little memory.

    It is NaN, which proves nothing, if the expected result overflowed. With `finite_only`, values
    that are not finite count as 0.
    """
    squares = torch.zeros(2, dtype=torch.float64, device=expected.device)
    found, expected = torch.broadcast_tensors(found, expected)
    found_parts = _double_parts(found, finite_only)
    expected_parts = _double_parts(expected, finite_only)
    for found_part, expected_part in zip(found_parts, expected_parts, strict=True):
        squared_gap = (found_part - expected_part).square().sum()
        squared_norm = expected_part.square().sum()
        squares += torch.stack([squared_gap, squared_norm])
    gap, norm = squares.sqrt().tolist()
    if not math.isfinite(norm):
        return math.nan
    if not math.isfinite(gap):
        return math.inf
    return gap / max(norm, _LEAST_NORM)


def _double_parts(values: Tensor, finite_only: bool) -> Iterator[Tensor]:
    """Yield the values in flat parts, in double precision."""
    for part in values.detach().reshape(-1).split(_VALUES_AT_ONCE):
        if finite_only:
            yield part.double().nan_to_num(nan=0, posinf=0, neginf=0)
        else:
            yield part.double()


def worst_difference(*differences: float) -> float:
    """Return the largest, or NaN if any is NaN."""
    if any(math.isnan(one) for one in differences):
        return math.nan
    return max(differences)


def summarize_error(error: Exception) -> str:
    """Return an error's class and the first line of its message."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


class Finding(NamedTuple):
    """What the check of a fast path has shown."""

    difference: float
    failure: str | None = None
    """Why the path was given up, if it was."""


class FastPath:
    """One fast path, and what is known of it for each precision and kind of use."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.findings: dict[tuple[torch.dtype, Hashable], Finding] = {}
        self._memory_shortages = 0
        self._calls_to_skip = 0

    def run(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kind: Hashable,
        check: Callable[[], float],
        fast: Callable[[], _Result],
        plain: Callable[[], _Result],
    ) -> _Result:
        """Return the result of `fast`; or of `plain`, off a GPU or once it has failed in `dtype`.

        `plain` is the reference implementation. `check` runs both at a card's first use of a
        `kind`, and gives their `relative_difference`. If `fast` raises, it must leave the inputs
        fit for `plain`.
        """
        if not self._may_run(device, dtype):
            return plain()
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return plain()
        use = (device, kind)
        try:
            if self._passes_check(dtype, use, check):
                return fast()
        except torch.OutOfMemoryError:
            # A later batch may fit. But each try captures anew, so the tries come ever more rarely.
            self._calls_to_skip = _BACKOFF**self._memory_shortages - 1
            self._memory_shortages += 1
            logger.info("%s ran out of memory, so the plain path runs for a while", self.name)
        except Exception as error:
            self._give_up(dtype, use, Finding(math.nan, summarize_error(error)))
        return plain()

    def _may_run(self, device: torch.device, dtype: torch.dtype) -> bool:
        if device.type != "cuda" or dtype not in TOLERANCES or not _allowed.get():
            return False
        for (checked_dtype, _), finding in self.findings.items():
            if checked_dtype == dtype and finding.failure:
                return False
        return True

    def _passes_check(self, dtype: torch.dtype, use: Hashable, check: Callable[[], float]) -> bool:
        if (dtype, use) in self.findings:
            return True
        gap = check()
        if math.isnan(gap):  # That proves nothing, so the next call checks again.
            return False
        if gap > TOLERANCES[dtype]:
            self._give_up(dtype, use, Finding(gap, f"off the reference by {gap:.2g}"))
            return False
        self.findings[dtype, use] = Finding(gap)
        return True

    def _give_up(self, dtype: torch.dtype, use: Hashable, finding: Finding) -> None:
        self.findings[dtype, use] = finding
        logger.warning("%s failed, so the slower plain path runs (%s)", self.name, finding.failure)
