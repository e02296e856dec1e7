"""How long `make-student` will take, from a few translations and a few updates on this hardware."""

import logging
import time
from argparse import Namespace
from typing import NamedTuple

import torch
from fairseq import models, utils
from fairseq.data import Dictionary

from fairseq_ext.checkpoints.reading import stand_in_task
from fairseq_ext.checkpoints.untrained import made_up_dictionary
from fairseq_ext.flags import given_flags
from fairseq_ext.nat.training.fertility_criterion import FertilityConfig, FertilityCriterion
from fairseq_ext.tokenization.special_ids import EOS, FIRST_WORD
from fairseq_ext.training.criterion import Sample
from fairseq_ext.workflows.durations import name_duration
from fairseq_ext.workflows.make_student.hardware import Hardware
from fairseq_ext.workflows.make_student.preview import SampleTranslations

logger = logging.getLogger(__name__)

_TIMED_UPDATES = 2
_TRAINING_OVERHEAD = 1.15
"""For the optimizer, validation and saving."""
_MEASURING_SENTENCES = 5000
"""The closing stages take about as long as the teacher does for so many sentences."""
_FIXED_SECONDS = 90  # For starting processes and tracing graphs.
_SECONDS_A_TOKEN = 20e-6  # For preparing and aligning.


class Forecast(NamedTuple):
    """Seconds."""

    translating: float
    training: float
    rest: float

    def describe(self) -> str:
        return (
            f"This will take about {name_duration(sum(self))}: "
            f"{name_duration(self.translating)} for the teacher to translate the text, "
            f"{name_duration(self.training)} to train, and "
            f"{name_duration(self.rest)} for the rest. A lower --max-update shortens the training."
        )


def make_forecast(
    sample: SampleTranslations, scale: float, training: Namespace, words: int, hardware: Hardware
) -> Forecast:
    """Forecast the run for a text that is `scale` times as long as the sample.

    `training` are the arguments of `fairseq-train`, and `words` is the size of the vocabulary.
    """
    sentence_tokens = sample.tokens // len(sample.texts) + 1
    update_seconds = _time_update(training, words, sentence_tokens, hardware)
    seconds_a_sentence = sample.seconds / len(sample.texts)
    measuring_sentences = min(_MEASURING_SENTENCES, scale * len(sample.texts))
    preparing = _SECONDS_A_TOKEN * scale * sample.tokens
    return Forecast(
        translating=scale * sample.seconds / max(hardware.gpus, 1),
        training=_TRAINING_OVERHEAD
        * training.max_update
        * training.update_freq[0]
        * update_seconds,
        rest=_FIXED_SECONDS + preparing + measuring_sentences * seconds_a_sentence,
    )


def _time_update(args: Namespace, words: int, length: int, hardware: Hardware) -> float:
    """Time the forward and backward pass of an untrained student, on random sentences."""
    device, dtype = hardware.placement
    dictionary = made_up_dictionary(words)
    task = stand_in_task(dictionary, dictionary)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        model = models.build_model(args, task).to(device, dtype)
        criterion = FertilityCriterion(FertilityConfig(**given_flags(FertilityConfig, args)), task)
        length = min(length, *model.max_positions(), args.max_tokens)
        batch = _random_batch(dictionary, args.max_tokens // length, length)
        batch = utils.apply_to_sample(lambda tensor: tensor.to(device), batch)

        seconds = []
        for _ in range(1 + _TIMED_UPDATES):  # The first one warms up.
            start = time.perf_counter()
            loss, _, _ = criterion(model, batch)
            loss.backward()
            next(model.parameters()).grad.sum().item()  # This waits for a GPU.
            seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def _random_batch(dictionary: Dictionary, rows: int, length: int) -> Sample:
    tokens = torch.randint(FIRST_WORD, len(dictionary), (rows, length))
    tokens[:, -1] = EOS
    return {
        "net_input": {"src_tokens": tokens},
        "target": tokens,
        "fertilities": torch.ones_like(tokens),
        "most_doubles": 1,
        "ntokens": tokens.numel(),
    }
