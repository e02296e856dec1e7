"""The perplexity of continuations, given their prefixes, under another model."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError, overflow
from fairseq_ext.estimates import Estimate
from fairseq_ext.hf.pretrained import is_checkpoint, load_pretrained
from fairseq_ext.unlikelihood.evaluation.language_model import LanguageModel
from fairseq_ext.unlikelihood.evaluation.table import Texts, perplexity

_Scorer = Callable[[Tensor, Texts], Iterator[tuple[float, int]]]
"""From prefixes and continuations to each continuation's summed loss and number of tokens."""

_BATCH = 8


class Judge:
    """A checkpoint with the folder's dictionary, or a Hugging Face model, which reads the text."""

    def __init__(self, name: str, folder: TextFolder, placement: Placement) -> None:
        self._score = (_by_tokens if is_checkpoint(name) else _by_text)(name, folder, placement)

    def __call__(self, prefixes: Tensor, continuations: Texts) -> Estimate | None:
        """Of [texts, prefix length] tokens and their continuations. None if those are all blank."""
        scores = tqdm(self._score(prefixes, continuations), "judging", len(prefixes))
        losses, counts = zip(*scores, strict=True)
        return perplexity(losses, counts) if any(counts) else None


def _by_tokens(name: str, folder: TextFolder, placement: Placement) -> _Scorer:
    model = LanguageModel(name, folder, placement)

    def score(prefixes: Tensor, continuations: Texts) -> Iterator[tuple[float, int]]:
        rest = iter(continuations)
        for given in prefixes.split(_BATCH):
            texts = list(islice(rest, len(given)))
            width = max(*map(len, texts), 1)
            tokens = torch.tensor([text + [model.pad] * (width - len(text)) for text in texts])
            nll, _ = model.score(torch.cat([given, tokens[:, :-1]], dim=1), tokens)
            yield from zip(nll.sum(dim=1).tolist(), map(len, texts), strict=True)

    return score


def _by_text(name: str, folder: TextFolder, placement: Placement) -> _Scorer:
    model, tokenizer = load_pretrained(name)
    model.to(*placement)

    def encode(tokens: list[int]) -> list[int]:
        return tokenizer.encode(folder.text(tokens), add_special_tokens=False)

    def score(prefixes: Tensor, continuations: Texts) -> Iterator[tuple[float, int]]:
        starts = map(encode, prefixes.tolist())
        for given, tokens in zip(starts, map(encode, continuations), strict=True):
            if not (given and tokens):
                yield 0.0, 0
                continue
            text = torch.tensor(given + tokens, device=placement.device)
            if len(text) > getattr(model.config, "max_position_embeddings", len(text)):
                raise InputError(f"{len(text)} tokens are too many for {name}; lower the lengths")
            logits = model(text[None, :-1], logits_to_keep=len(tokens)).logits[0].float()
            loss = F.cross_entropy(logits[-len(tokens) :], text[len(given) :], reduction="sum")
            if not loss.isfinite():
                raise overflow(name)
            yield float(loss), len(tokens)

    return score
