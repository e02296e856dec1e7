"""Translating a list of sentences in batches of like length, with the results in input order."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary, data_utils
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor


def beam_search(teacher: Any, dictionary: Dictionary, beam: int, lenpen: float = 1.0) -> Any:
    """Stock beam search, with fairseq's limit of 200 tokens raised for long sources."""
    # With frozen weights, torch takes a step's output layer row by row, several times slower.
    teacher.requires_grad_().make_generation_fast_(beamable_mm_beam_size=beam, need_attn=False)
    return SequenceGenerator(
        [teacher], dictionary, beam_size=beam, max_len_a=1.2, max_len_b=200, len_penalty=lenpen
    )


def translate_rows(
    generator: Any,
    model: Any,
    sources: list[Tensor],
    max_tokens: int,
    progress: Callable[[int], Any] = lambda _: None,
    workers: int = 1,
) -> list[list[int]]:
    """The best translation of each source, with its end-of-sentence.

    A source that is empty, or too long for the model, gets an empty translation. `workers` batches
    are decoded at a time.
    """
    sizes = np.array([len(source) for source in sources])
    order = np.argsort(sizes, kind="stable")
    order = order[(sizes[order] > 1) & (sizes[order] <= model.encoder.max_positions())]
    progress(len(sources) - len(order))
    outputs = [[generator.eos]] * len(sources)
    budget = max(max_tokens, int(sizes[order].max(initial=0)))
    batches = data_utils.batch_by_size(order, sizes.__getitem__, max_tokens=budget)

    def translate(batch: np.ndarray) -> int:
        found = _best_rows(generator, model, [sources[i] for i in batch])
        for i, row in zip(batch, found, strict=True):
            outputs[i] = row
        return len(batch)

    with ThreadPoolExecutor(workers) as pool:
        for count in (pool.map if min(workers, len(batches)) > 1 else map)(translate, batches):
            progress(count)
    return outputs


def _best_rows(generator: Any, model: Any, sources: list[Tensor]) -> list[list[int]]:
    if hasattr(generator, "best_rows"):
        return generator.best_rows(sources)
    return [found[0]["tokens"].tolist() for found in search(generator, model, sources)]


@torch.inference_mode()
def search(generator: Any, model: Any, sources: list[Tensor]) -> list[list[dict[str, Any]]]:
    """One batch: each source's hypotheses, best first."""
    tokens = data_utils.collate_tokens(sources, generator.pad, left_pad=True)
    tokens = tokens.to(next(model.parameters()).device)
    net_input = {"src_tokens": tokens, "src_lengths": (tokens != generator.pad).sum(dim=1)}
    return generator.generate([model], {"net_input": net_input})
