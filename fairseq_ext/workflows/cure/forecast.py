"""How much time and memory a cure will take, from a short trial of the model on this hardware."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.generate.loop import choose_step_factory
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.training.modes import evaluating
from fairseq_ext.workflows.cure.training import (
    REHEARSAL_TOKENS,
    Hardware,
    Training,
    count_true_rows,
)
from fairseq_ext.workflows.durations import name_duration

_TRIAL_LENGTH = 128
_TRIAL_ROWS = {"cpu": 2, "cuda": 16}
_TRIAL_ANSWERS = 32
_TIMED_RUNS = 2

# These were fitted to SmolLM2-135M-Instruct on a CPU.
_USUAL_ANSWER = 0.55
"""The share of the longest possible answer that a usual one has."""
_DECODING_OVERHEAD = 2.5
"""Beside the trial, real answers have a longer cache, and leave the batch half empty."""
_MEASURING_OVERHEAD = 1.1
"""The same for the measurements, whose batches are larger and whose copies are short."""
_SCORED_SHARE = 0.5
"""The share of a batch's tokens that an update scores."""
_PASSES_AN_UPDATE = 3
"""Through a block that trains: forward, backward, and for the starting model."""
_FIXED_SECONDS = 60
"""For starting processes, and for exporting."""

_GIGABYTE = 10**9


class Workload(NamedTuple):
    """What a cure has to do, beside its updates."""

    prompt_length: float
    """The mean tokens of a training prompt."""
    measured_answer_tokens: int
    """The most tokens that the measurements may decode."""
    measured_prompt_tokens: int
    """The tokens that they only read."""


class Speed(NamedTuple):
    """Seconds for a token."""

    reading: float
    writing: float


def measure_speed(model: HuggingFaceModel, placement: Placement) -> Speed:
    """Move a model to its place, and time a pass over some text and a step of decoding."""
    model.to(placement.device, placement.dtype)
    length = min(_TRIAL_LENGTH, model.max_length - 1)
    rows = _TRIAL_ROWS[placement.device.type]
    text = torch.ones(rows, length, dtype=torch.long, device=placement.device)
    answers = text.new_ones(_TRIAL_ANSWERS, 1 + _TIMED_RUNS)
    with evaluating(model):
        reading = _least_seconds(lambda _run: model.features(text))
        step = choose_step_factory(model, translates=False)(answers.size(1), None)
        writing = _least_seconds(lambda run: step(answers[:, : run + 1]))
    return Speed(reading / text.numel(), writing / len(answers))


def _least_seconds(work: Callable[[int], torch.Tensor]) -> float:
    """Time some work, which gets the number of its run. The first run only warms up."""
    seconds = []
    for run in range(1 + _TIMED_RUNS):
        start = time.perf_counter()
        work(run).sum().item()  # This waits for a GPU.
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def _training_seconds(training: Training, workload: Workload, speed: Speed) -> float:
    """Estimate the time of all the updates, and of their rounds of answers."""
    args = training.flags.args
    trained_share = training.memory.trained_blocks / training.memory.shape.blocks
    answer_length = _USUAL_ANSWER * args.ul_continuation_length

    one_answer = workload.prompt_length * speed.reading
    one_answer += answer_length * speed.writing * _DECODING_OVERHEAD
    answering = args.batch_size * one_answer / args.answer_reuse

    # No decoding has run the lower blocks on these.
    other_texts = args.quotations + args.frames + count_true_rows(args)
    other_tokens = other_texts * REHEARSAL_TOKENS
    scored_tokens = _SCORED_SHARE * args.batch_size * (workload.prompt_length + answer_length)
    whole_passes = other_tokens * (1 - trained_share)
    whole_passes += (scored_tokens + other_tokens) * trained_share * _PASSES_AN_UPDATE
    if training.memory.checkpoints_activations:
        whole_passes += (scored_tokens + other_tokens) * trained_share
    return args.max_update * args.update_freq[0] * (answering + whole_passes * speed.reading)


def _measuring_seconds(workload: Workload, speed: Speed) -> float:
    answer_tokens = _USUAL_ANSWER * workload.measured_answer_tokens
    writing = answer_tokens * speed.writing * _MEASURING_OVERHEAD
    return _FIXED_SECONDS + writing + workload.measured_prompt_tokens * speed.reading


def describe_time(training: Training, workload: Workload, speed: Speed) -> str:
    training_seconds = _training_seconds(training, workload, speed)
    measuring_seconds = _measuring_seconds(workload, speed)
    return (
        f"This will take about {name_duration(training_seconds + measuring_seconds)}: "
        f"{name_duration(training_seconds)} to train, or less if the loops cease early, and "
        f"{name_duration(measuring_seconds)} to measure."
    )


def describe_memory(training: Training, hardware: Hardware) -> str:
    memory = training.memory
    needed = _name_size(memory.total)
    available = _name_size(hardware.available_bytes)
    if hardware.cards:
        text = f"Training will need about {needed} of memory on each card, of {available}."
    else:
        text = f"Training will need about {needed} of memory, and {available} is free."
    if memory.checkpoints_activations:
        text += " To save memory, each block runs again in the backward pass."
    if not memory.fits(hardware.available_bytes):
        text += " That may not fit. A lower --continuation-length or a smaller model needs less."
    return text


def _name_size(size: int) -> str:
    tenths = math.ceil(10 * size / _GIGABYTE)
    return f"{tenths / 10:g} GB"
