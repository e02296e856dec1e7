"""The flags of a cure's `fairseq-train`: its recipe, and how that is laid on the hardware."""

import math
from argparse import Namespace
from typing import NamedTuple

import numpy as np
import torch

from fairseq_ext.checkpoints.placement import (
    Placement,
    choose_placement,
    computes_bfloat16,
    count_cards,
)
from fairseq_ext.extras import require
from fairseq_ext.flags import given_flags
from fairseq_ext.hf.causal.model import ARCHITECTURE, CausalConfig
from fairseq_ext.workflows.command_line import Word
from fairseq_ext.workflows.cure.memory import MemoryPlan, Shape
from fairseq_ext.workflows.cure.settings import CureSettings
from fairseq_ext.workflows.training_flags import TrainingFlags

REHEARSAL_TOKENS = 250
"""The usual length of a rehearsed request with its answer."""

_TRAINING = (
    f"--task chat --arch {ARCHITECTURE} --criterion unlikelihood_seq --lora-rank 16 "
    "--repeat-bonus 2 --stop-after-clean 128 "
    "--optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --lr-scheduler polynomial_decay "
    "--fast-cpu --num-workers 0 --disable-validation "
    "--save-interval-updates 8 --keep-interval-updates 1 --no-epoch-checkpoints"
)
_LOSS = (
    "--ul-seq-weight 3.5 --ul-spared-start 12 --ul-unmarked-rows 1 "
    "--ul-kl-weight 1.5 --ul-kl-share 0.5 --ul-true-kl-weight 3.5 --ul-true-rows 1"
)
_LOSS_WITHOUT_ANSWERS = "--ul-seq-weight 3 --ul-spared-start 14 --ul-kl-weight 2 --ul-kl-share 0.5"
"""With no true text to hold the model on, the penalty is gentler, and every answer is scored."""
_WARMUP_UPDATES = 10
_RATE = 7e-4
_RATE_WITHOUT_LORA = 2e-5
"""Usual for fine-tuning all the weights, and not tuned here."""
_ADAPTED_SHARE = 0.5
"""Of the blocks, counted from the top."""
_CACHE_POSITIONS = 65536
"""Where memory allows, this puts all the held-out prompts into one batch, which is fastest."""

# The first two are for all cards together.
_PROMPTS_AN_UPDATE = 8
_ANSWERS_AT_ONCE = 64
_LARGEST_BATCH = 4
_QUOTATIONS_A_PROMPT = 0.125
_FRAMES_A_PROMPT = 0.25


class Hardware(NamedTuple):
    """Where a cure runs."""

    cards: int
    bf16: bool
    """Whether frozen weights are in bfloat16 there, although no flag says so."""
    available_bytes: int
    """The memory of the smallest card, or else what the host has free."""

    @classmethod
    def find(cls, settings: CureSettings, is_stored_in_half: bool) -> "Hardware":
        cards = 0 if settings.cpu else count_cards()
        if cards:
            sizes = [torch.cuda.get_device_properties(card).total_memory for card in range(cards)]
            available = min(sizes)
        else:
            available = require("psutil", "hf").virtual_memory().available
        has_flag = settings.fp16 or settings.bf16
        gains_by_it = computes_bfloat16(cards) and (cards > 0 or is_stored_in_half)
        return cls(cards, bf16=gains_by_it and not has_flag, available_bytes=available)

    def placement(self, settings: CureSettings) -> Placement:
        """Return the device and the precision in which the model answers."""
        return choose_placement(not self.cards, settings.fp16, settings.bf16 or self.bf16)


class Training(NamedTuple):
    """A cure's training on this hardware."""

    flags: TrainingFlags
    essentials: str
    """Its settings on a CPU. They name its stage, so that a finished one stands on any hardware."""
    memory: MemoryPlan

    @property
    def has_adapter(self) -> bool:
        return bool(self.memory.lora_rank)


def plan_training(
    settings: CureSettings,
    hardware: Hardware,
    shape: Shape,
    is_stored_in_half: bool,
    prompt_lengths: list[int],
    has_answers: bool = True,
) -> Training:
    """Choose the flags for a model, whose training prompts have so many tokens.

    `has_answers` says whether most of those come with an answer.
    """
    given = settings.train_flags
    recipe = _recipe_flags(settings)
    asked = TrainingFlags([*recipe, "--distributed-world-size", max(hardware.cards, 1)], given).args
    if hasattr(asked, "ul_kl_share"):  # Another --criterion may have no such flags.
        loss = _LOSS if has_answers else _LOSS_WITHOUT_ANSWERS
        recipe += loss.split()
    has_adapter = bool(_model_settings(asked).lora_rank)
    recipe += ["--lr", _RATE if has_adapter else _RATE_WITHOUT_LORA]
    if has_adapter and shape.blocks > 1:
        recipe += ["--lora-last-blocks", math.ceil(_ADAPTED_SHARE * shape.blocks)]
    essentials = TrainingFlags([*recipe, *_batch_flags(processes=1)], given).essentials()

    own = [*recipe, *_batch_flags(asked.distributed_world_size)]
    if not hardware.cards:
        own.append("--cpu")  # Or else fairseq-train would take a card that this PyTorch cannot use.
    if hardware.bf16 and has_adapter and not is_stored_in_half and not asked.fp16:
        own.append("--bf16")  # The task itself keeps a model in half precision that came so.

    args = TrainingFlags([*own, "--decode-max-tokens", _CACHE_POSITIONS], given).args
    in_half = args.fp16 or args.bf16 or (hardware.bf16 and has_adapter)
    memory = _count_memory(args, shape, in_half, prompt_lengths)
    fitted = memory.fitted_to(hardware.available_bytes)
    if fitted.checkpoints_activations and shape.blocks > 1:
        own.append("--checkpoint-activations")
    own += ["--decode-max-tokens", fitted.cache_positions]
    return Training(TrainingFlags(own, given), essentials, fitted)


def _recipe_flags(settings: CureSettings) -> list[Word]:
    """List the flags that depend neither on the model nor on the hardware."""
    updates = settings.max_update
    flags: list[Word] = ["--finetune-from-model", settings.out / "data" / "model.pt"]
    flags += _TRAINING.split()
    flags += ["--ul-continuation-length", settings.continuation_length]
    flags += ["--warmup-updates", min(_WARMUP_UPDATES, updates // 2)]
    flags += ["--total-num-update", updates, "--max-update", updates]
    if settings.cpu:
        flags.append("--cpu")
    if settings.fp16:
        flags.append("--fp16")
    if settings.bf16:
        flags.append("--bf16")
    return flags


def _batch_flags(processes: int) -> list[Word]:
    """Deal an update's prompts and rehearsals out, so that more cards keep the recipe."""
    own_prompts = math.ceil(_PROMPTS_AN_UPDATE / processes)
    batch_size = min(own_prompts, _LARGEST_BATCH)
    flags: list[Word] = ["--distributed-world-size", processes, "--batch-size", batch_size]
    flags += ["--update-freq", own_prompts // batch_size]
    flags += ["--answers-at-once", math.ceil(_ANSWERS_AT_ONCE / processes)]
    flags += ["--quotations", _QUOTATIONS_A_PROMPT * batch_size]
    flags += ["--frames", _FRAMES_A_PROMPT * batch_size]
    if processes > 1:  # It lets one card cut up a batch that does not fit.
        flags += ["--ddp-backend", "legacy_ddp"]
    return flags


def _model_settings(args: Namespace) -> CausalConfig:
    """Return the model's flags, of which fairseq's parser keeps only those that are given."""
    return CausalConfig(**given_flags(CausalConfig, args))


def count_true_rows(args: Namespace) -> int:
    """Count the given answers of a batch along which the KL term runs, at most."""
    if not getattr(args, "ul_true_kl_weight", 0):
        return 0
    return min(args.ul_true_rows or args.batch_size, args.batch_size)


def _count_memory(
    args: Namespace, shape: Shape, in_half: bool, prompt_lengths: list[int]
) -> MemoryPlan:
    """Count the memory of `fairseq-train` with these arguments."""
    model = _model_settings(args)
    answer_length = args.ul_continuation_length
    rows = min(args.batch_size, len(prompt_lengths)) + count_true_rows(args)
    rehearsals = math.ceil(args.quotations) + math.ceil(args.frames)
    prompt_length = float(np.mean(prompt_lengths)) if args.cpu else max(prompt_lengths)
    answers_at_once = min(args.answers_at_once, len(prompt_lengths))
    return MemoryPlan(
        shape=shape,
        value_bytes=2 if in_half else 4,
        lora_rank=model.lora_rank,
        trained_blocks=min(model.lora_last_blocks or shape.blocks, shape.blocks),
        batch_tokens=rows * (max(prompt_lengths) + answer_length) + rehearsals * REHEARSAL_TOKENS,
        round_positions=round(answers_at_once * (prompt_length + answer_length)),
        prompt_share=prompt_length / (prompt_length + answer_length),
        on_cpu=args.cpu,
        checkpoints_activations=model.checkpoint_activations,
        cache_positions=args.decode_max_tokens,
    )
