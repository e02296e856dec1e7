"""How likely a model finds given texts. Every perplexity comes from here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.errors import InputError, overflow
from fairseq_ext.generate.generation import sources_of
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.memory import in_halves
from fairseq_ext.models.protocol import Autoregressive, Prompt
from fairseq_ext.ops.padding import padded
from fairseq_ext.runtime.batching import by_length
from fairseq_ext.training.modes import evaluating

_BATCH_TOKENS = 2048
_LOGIT_ROWS = 256


class Scores(NamedTuple):
    """Of one text's tokens. Both are [time], on the CPU."""

    losses: Tensor
    """Negative log-likelihoods, in nats."""
    best: Tensor
    """The model's first choice in each token's place."""


@without_cudnn_attention()
def score(
    model: Autoregressive,
    prompts: Sequence[Prompt],
    texts: Sequence[list[int]],
    name: str,
    progress: Callable[[int], object] = lambda _: None,
) -> list[Scores]:
    """Of each text, as what follows its prompt. `name` is the model's, for an error."""
    found = [Scores(torch.zeros(0), torch.zeros(0, dtype=torch.long))] * len(texts)
    filled = [i for i, text in enumerate(texts) if text]
    inputs = {i: prompts[i].tokens + texts[i][:-1] for i in filled}
    if (longest := max(map(len, inputs.values()), default=0)) >= model.max_length:
        raise InputError(
            f"{name} has {model.max_length - 1} positions, too few for {longest} tokens; "
            "lower --tokens-per-sample or the lengths"
        )
    progress(len(texts) - len(filled))
    sizes = [max(len(inputs[i]), len(prompts[i].source or ())) for i in filled]
    device = next(model.module.parameters()).device

    def score_batch(own: list[int]) -> list[Scores]:
        memory = model.encode(sources_of(model, [prompts[i] for i in own]))
        tokens = padded([inputs[i] for i in own], model.pad).to(device)
        rows = zip(model.features(tokens, memory), own, strict=True)
        features = torch.cat([x[len(prompts[i].tokens) - 1 : len(inputs[i])] for x, i in rows])
        wanted = torch.tensor([token for i in own for token in texts[i]], device=device)
        losses, best = _score_rows(model, features, wanted)
        if not losses.isfinite().all():
            raise overflow(name)
        counts = [len(texts[i]) for i in own]
        return list(map(Scores, losses.split(counts), best.split(counts)))

    with evaluating(model.module):
        for batch, _ in by_length(sizes, _BATCH_TOKENS):
            own = [filled[i] for i in batch]
            for i, scores in zip(own, in_halves(score_batch, own), strict=True):
                found[i] = scores
            progress(len(own))
    return found


def _score_rows(model: Autoregressive, features: Tensor, wanted: Tensor) -> Scores:
    """Of [rows, any] features and [rows] tokens, without ever holding all the logits."""
    losses = []
    best = []
    for rows, tokens in zip(features.split(_LOGIT_ROWS), wanted.split(_LOGIT_ROWS), strict=True):
        logits = model.logits(rows).float()
        losses.append(F.cross_entropy(logits, tokens, reduction="none"))
        best.append(logits.argmax(dim=1))
    return Scores(torch.cat(losses).cpu(), torch.cat(best).cpu())
