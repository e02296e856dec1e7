"""Translating a list of sentences in batches of like length, with the results in input order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary, data_utils
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.data.folder import Rows

_WINDOW = 50_000


def beam_search(teacher: Any, dictionary: Dictionary, beam: int, lenpen: float = 1.0) -> Any:
    """Stock beam search, with fairseq's limit of 200 tokens raised for long sources."""
    teacher.make_generation_fast_(beamable_mm_beam_size=beam, need_attn=False)
    return SequenceGenerator(
        [teacher], dictionary, beam_size=beam, max_len_a=1.2, max_len_b=200, len_penalty=lenpen
    )


def translate_rows(
    generator: Any, model: Any, sources: Rows, max_tokens: int, label: str
) -> Iterator[list[int]]:
    """Yield the best translation of each source, with its end-of-sentence.

    A source that is empty, or too long for the model, gets an empty translation.
    """
    with tqdm(desc=label, total=len(sources), unit=" sentences") as progress:
        for start in range(0, len(sources), _WINDOW):
            window = [sources[i] for i in range(start, min(start + _WINDOW, len(sources)))]
            sizes = np.array([len(source) for source in window])
            order = np.argsort(sizes, kind="stable")
            order = order[(sizes[order] > 1) & (sizes[order] <= model.encoder.max_positions())]
            progress.update(len(window) - len(order))
            outputs = [[generator.eos]] * len(window)
            budget = max(max_tokens, int(sizes[order].max(initial=0)))
            for batch in data_utils.batch_by_size(order, sizes.__getitem__, max_tokens=budget):
                found = _translate(generator, model, [window[i] for i in batch])
                for i, tokens in zip(batch, found, strict=True):
                    outputs[i] = tokens
                progress.update(len(batch))
            yield from outputs


@torch.no_grad()
def _translate(generator: Any, model: Any, sources: list[Tensor]) -> list[list[int]]:
    tokens = data_utils.collate_tokens(sources, generator.pad, left_pad=True)
    tokens = tokens.to(next(model.parameters()).device)
    net_input = {"src_tokens": tokens, "src_lengths": (tokens != generator.pad).sum(dim=1)}
    found = generator.generate([model], {"net_input": net_input})
    return [hypotheses[0]["tokens"].tolist() for hypotheses in found]
