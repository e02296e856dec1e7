"""How likely a model finds given texts. Every perplexity comes from here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.errors import InputError, overflow
from fairseq_ext.generate.generation import padded_sources
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.memory import in_halves
from fairseq_ext.models.protocol import Autoregressive, Prompt, first_weight
from fairseq_ext.ops.padding import padded
from fairseq_ext.runtime.batching import by_length
from fairseq_ext.training.modes import evaluating

_BATCH_TOKENS = 2048
_LOGIT_ROWS = 256


class Scores(NamedTuple):
    """What a model makes of one text's tokens. Both are [time], on the CPU."""

    losses: Tensor
    """Negative log-likelihoods, in nats."""
    best: Tensor
    """The model's first choice in each token's place."""


@without_cudnn_attention()
def score_texts(
    model: Autoregressive,
    prompts: Sequence[Prompt],
    texts: Sequence[list[int]],
    name: str,
    progress: Callable[[int], object] = lambda _: None,
) -> list[Scores]:
    """Score each text as what follows its prompt. `name` is the model's, for an error."""
    # The model reads a prompt and all of its text but the last token. Empty texts need no pass.
    inputs = {}
    for number, text in enumerate(texts):
        if text:
            inputs[number] = prompts[number].tokens + text[:-1]
    longest = max((len(tokens) for tokens in inputs.values()), default=0)
    if longest >= model.max_length:
        raise InputError(
            f"{name} has {model.max_length - 1} positions, too few for {longest} tokens; "
            "lower --tokens-per-sample or the lengths"
        )
    progress(len(texts) - len(inputs))
    device = first_weight(model).device

    def score_batch(numbers: list[int]) -> list[Scores]:
        memory = model.encode(padded_sources(model, [prompts[number] for number in numbers]))
        tokens = padded([inputs[number] for number in numbers], model.pad).to(device)
        text_features = []
        targets = []
        for number, features in zip(numbers, model.features(tokens, memory), strict=True):
            last_of_prompt = len(prompts[number].tokens) - 1
            text_features.append(features[last_of_prompt : len(inputs[number])])
            targets += texts[number]
        scores = _score_rows(model, torch.cat(text_features), torch.tensor(targets, device=device))
        if not scores.losses.isfinite().all():
            raise overflow(name)
        lengths = [len(texts[number]) for number in numbers]
        each_text = zip(scores.losses.split(lengths), scores.best.split(lengths), strict=True)
        return [Scores(losses, best) for losses, best in each_text]

    results = [Scores(torch.zeros(0), torch.zeros(0, dtype=torch.long))] * len(texts)
    scored = list(inputs)
    sizes = [max(len(inputs[number]), prompts[number].source_length) for number in scored]
    with evaluating(model.module):
        for rows, _ in by_length(sizes, _BATCH_TOKENS):
            numbers = [scored[row] for row in rows]
            for number, scores in zip(numbers, in_halves(score_batch, numbers), strict=True):
                results[number] = scores
            progress(len(numbers))
    return results


def _score_rows(model: Autoregressive, features: Tensor, targets: Tensor) -> Scores:
    """Score [rows] targets by [rows, any] features, without ever holding all the logits."""
    losses = []
    best = []
    for rows, tokens in zip(features.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True):
        logits = model.logits(rows).float()
        losses.append(F.cross_entropy(logits, tokens, reduction="none"))
        best.append(logits.argmax(dim=1))
    return Scores(torch.cat(losses).cpu(), torch.cat(best).cpu())
