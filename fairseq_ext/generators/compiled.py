"""One pass for callers that want only the tokens. Needs the `onnx` extra."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_ext.generators.one_pass import OnePassGenerator
from fairseq_ext.models.onnx import stacks
from fairseq_ext.models.onnx.blocks import Blocks
from fairseq_ext.models.onnx.fertility import RULES, Copies, predict_ends
from fairseq_ext.models.onnx.graph import Graph
from fairseq_ext.ops.reward import CHUNK_ROWS


def one_pass(int8: bool, **student: Any) -> OnePassGenerator:
    """A rule that has no nodes runs in PyTorch, between the student's graphs."""
    if student["rule"] in RULES:
        return CompiledGenerator(int8, **student)
    return OnePassGenerator(**student)


class CompiledGenerator(OnePassGenerator):
    """`best_rows` makes no scores and no alignments, and stays in one graph up to the features."""

    def __init__(self, int8: bool, **student: Any) -> None:
        super().__init__(**student)
        self._int8, self._rule = int8, student["rule"]

    def best_rows(self, sources: list[Tensor]) -> list[list[int]]:
        """The tokens that `generate` finds. Each source has a word before its end-of-sentence."""
        features, counts = self._features(pad_sequence(sources, True, self.pad))
        chunks = (self._logits(rows)[0].numpy() for rows in features.split(CHUNK_ROWS))
        tokens = (token for logits in chunks for token in logits.argmax(1).tolist())
        rows = [list(islice(tokens, count)) for (count,) in counts.tolist()]
        if self.remove_repeats:
            rows = [[token for token, _ in groupby(row)] for row in rows]
        return [[*row, self.eos] for row in rows]

    @cached_property
    @torch.no_grad()
    def _features(self) -> Callable[..., list[Tensor]]:
        """Tokens [batch, source] -> features [words, width], and each row's words [batch, 1]."""
        g, decoder = Graph(self._int8), self.model.decoder
        *encoded, logits = stacks.encode(g, self.model, g.input(torch.int64, 2))
        spare = decoder.variant.spare_copies + self.extra_copies
        variant = replace(decoder.variant, spare_copies=spare)
        copies = Copies(
            g, predict_ends(g, logits, encoded[2], self._rule, variant, self.max_length)
        )
        counts = g("Sub", copies.lengths, 1)
        words = Blocks(g, g("Less", copies.time, counts))
        return g.compile(words.pack(stacks.decode(g, decoder, encoded, copies)), counts)

    @cached_property
    @torch.no_grad()
    def _logits(self) -> Callable[..., list[Tensor]]:
        """Features [rows, width] -> [rows, vocabulary], with the bans of `best_tokens`."""
        g, symbols = Graph(self._int8), self.model.decoder.dictionary
        bias = torch.zeros(len(symbols))
        bias[[self.pad, self.eos, symbols.bos()]] = -torch.inf
        bias[symbols.unk()] = -self.unkpen
        layer = SimpleNamespace(weight=self.model.decoder.output_projection.weight, bias=bias)
        return g.compile(g.linear(g.input(torch.float32, 2), layer))
