"""How a language model predicts true text: acc, rep/l, wrep/l and uniq."""

from collections.abc import Callable

import torch
from fairseq.data import Dictionary, TokenBlockDataset
from torch import Tensor

from fairseq_ext.data.storage import Rows
from fairseq_ext.estimates import Estimate, Figures, distinct, mean, spread

WINDOWS = (16, 32, 128, 512)

Block = tuple[Tensor, Tensor]
"""Inputs and targets, both [time]."""


def cut_blocks(
    rows: Rows, dictionary: Dictionary, size: int, break_mode: str, wanted: int | None
) -> list[Block]:
    """The blocks that `fairseq-eval-lm` scores, or an evenly spaced subset."""
    blocks = TokenBlockDataset(
        rows, rows.sizes, size, dictionary.pad(), dictionary.eos(), break_mode, include_targets=True
    )
    return [blocks[i][:2] for i in spread(len(blocks), wanted)]


def human_figures(blocks: list[Block]) -> Figures:
    """The true tokens in place of predictions. Being never wrong, they have no acc or wrep."""
    figures = prediction_figures(blocks, [targets for _, targets in blocks])
    return {name: figure for name, figure in figures.items() if name.startswith(("rep", "uniq"))}


def prediction_figures(blocks: list[Block], predictions: list[Tensor]) -> Figures:
    judged = [
        (_distance_back(inputs, best), best != targets)
        for (inputs, targets), best in zip(blocks, predictions, strict=True)
    ]

    def share(test: Callable[[Tensor, Tensor], Tensor]) -> Estimate:
        return mean([int(test(*pair).sum()) for pair in judged], [len(w) for _, w in judged])

    figures = {"acc": share(lambda _, wrong: ~wrong)}
    for n in WINDOWS:
        figures[f"rep/{n}"] = share(lambda back, _, n=n: back <= n)  # type: ignore[misc]
    for n in WINDOWS:
        figures[f"wrep/{n}"] = share(lambda back, wrong, n=n: wrong & (back <= n))  # type: ignore[misc]
    return figures | {"uniq": distinct(best.tolist() for best in predictions)}


def _distance_back(inputs: Tensor, predictions: Tensor) -> Tensor:
    """How many true tokens ago each prediction last came, 1 for the latest: [time] -> [time]."""
    position = torch.arange(len(inputs))
    back = (position[:, None] - position + 1).float()
    seen = (predictions[:, None] == inputs) & (back > 0)
    return back.masked_fill_(~seen, torch.inf).amin(dim=1)
