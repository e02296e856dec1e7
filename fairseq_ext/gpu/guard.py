"""Trusting a fast path only after it has matched its plain twin on this very card."""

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
_CHUNK = 2**18

TOLERANCES = {torch.float32: 5e-3, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
"""For `difference`. They leave room for a deep model's rounding, and in float32 for TF32."""


@contextmanager
def fast_paths(allowed: bool) -> Iterator[None]:
    """Unless `allowed`, this thread takes the plain paths for a while."""
    token = _allowed.set(allowed and _allowed.get())
    try:
        yield
    finally:
        _allowed.reset(token)


def difference(ours: Tensor, plain: Tensor, *, finite_only: bool = False) -> float:
    """|ours - plain| / |plain|. It is NaN, which proves nothing, if the plain result overflowed.

    With `finite_only`, values that are not finite count as 0. It takes little memory.
    """
    squares = torch.zeros(2, dtype=torch.float64, device=plain.device)
    sides = (x.detach().reshape(-1).split(_CHUNK) for x in torch.broadcast_tensors(ours, plain))
    for pair in zip(*sides, strict=True):
        one, other = (x.double().nan_to_num(0, 0, 0) if finite_only else x.double() for x in pair)
        squares += torch.stack([(one - other).square().sum(), other.square().sum()])
    gap, size = squares.sqrt().tolist()
    if not math.isfinite(size):
        return math.nan
    return gap / max(size, 1e-30) if math.isfinite(gap) else math.inf


def worst(*differences: float) -> float:
    return math.nan if any(map(math.isnan, differences)) else max(differences)


class Finding(NamedTuple):
    difference: float
    failure: str | None = None


class FastPath:
    """One fast path, and what is known of it for each precision and kind of use."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.findings: dict[tuple[torch.dtype, Hashable], Finding] = {}
        self._shortages = self._resting = 0

    def run(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kind: Hashable,
        check: Callable[[], float],
        fast: Callable[[], _Result],
        plain: Callable[[], _Result],
    ) -> _Result:
        """The result of `fast`; or of `plain`, off a GPU or once the path has failed in `dtype`.

        `check` runs both at a card's first use of a `kind`, and gives their `difference`. If `fast`
        raises, it must leave the inputs fit for `plain`.
        """
        kind = device, kind
        failed = any(one.failure for (used, _), one in self.findings.items() if used == dtype)
        if device.type != "cuda" or failed or dtype not in TOLERANCES or not _allowed.get():
            return plain()
        if self._resting:
            self._resting -= 1
            return plain()
        try:
            if self._passes(dtype, kind, check):
                return fast()
        except torch.OutOfMemoryError:
            # A later batch may fit. But each try captures anew, so the tries come ever more rarely.
            self._shortages, self._resting = self._shortages + 1, 4**self._shortages - 1
            logger.info("%s ran out of memory, so the plain path runs for a while", self.name)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            self._give_up(dtype, kind, Finding(math.nan, f"{type(error).__name__}: {reason}"))
        return plain()

    def _passes(self, dtype: torch.dtype, kind: Hashable, check: Callable[[], float]) -> bool:
        if (dtype, kind) in self.findings:
            return True
        found = check()
        if found <= TOLERANCES[dtype]:
            self.findings[dtype, kind] = Finding(found)
        elif not math.isnan(found):
            self._give_up(dtype, kind, Finding(found, f"off its plain twin by {found:.2g}"))
        return found <= TOLERANCES[dtype]

    def _give_up(self, dtype: torch.dtype, kind: Hashable, finding: Finding) -> None:
        self.findings[dtype, kind] = finding
        logger.warning("%s failed, so the slower plain path runs (%s)", self.name, finding.failure)
