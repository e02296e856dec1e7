"""Averaging checkpoints, and writing one that holds only what decoding and fine-tuning need."""

from collections.abc import Iterable
from pathlib import Path

import torch

from fairseq_ext.checkpoints.flags import model_flags
from fairseq_ext.checkpoints.reading import Checkpoint, read_state
from fairseq_ext.compat.soundness import first_non_finite
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_file, writing


def average(checkpoints: Iterable[Checkpoint]) -> Checkpoint:
    """The first checkpoint, with the mean weights of all. One other is in memory at a time."""
    others = iter(checkpoints)
    first = next(others)
    count = 1
    # Tied weights are one tensor under several names, and stay so.
    tied: dict[tuple[int, torch.Size], list[str]] = {}
    for name, weight in first.weights.items():
        if weight.is_floating_point():
            tied.setdefault((weight.data_ptr(), weight.shape), []).append(name)
    sums = {tuple(names): first.weights[names[0]].double() for names in tied.values()}
    for other in others:
        _check_alike(first, other)
        for names in sums:
            sums[names] = sums[names] + other.weights[names[0]]
        count += 1
    for names, total in sums.items():
        mean = (total / count).to(first.weights[names[0]].dtype)
        first.weights.update(dict.fromkeys(names, mean))
    if key := first_non_finite(first.weights):
        raise InputError(
            f"the mean of {key} overflows the precision of {first.path}; "
            "give the checkpoint with the highest precision first"
        )
    return first


def _check_alike(first: Checkpoint, other: Checkpoint) -> None:
    ours, theirs = map(_description, (first, other))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"{other.path} cannot be averaged with {first.path}: they differ in {name}"
            )


def _description(checkpoint: Checkpoint) -> dict[str, object]:
    """All that makes two models compute other things from the same weights."""
    saved = checkpoint.cfg.model
    flags = f" {' '.join(model_flags(checkpoint))}".split(" --")[1:]
    settings = (flag.partition(" ") for flag in flags)
    return {
        "their languages": getattr(saved, "nat_languages", None),
        "their dictionaries": getattr(saved, "nat_dictionaries", None),
        **{f"--{name}": value for name, _, value in settings if "drop" not in name},
        **{name: x.shape for name, x in checkpoint.weights.items() if x.is_floating_point()},
    }


def write_checkpoint(checkpoint: Checkpoint, out: Path, **settings: object) -> None:
    """Write a new file with these weights, and without the state of optimizer and meters.

    The model's settings are those that were saved, and the given ones.
    """
    state = read_state(checkpoint.path)
    if settings:
        saved = state["cfg"]["model"]
        (saved if isinstance(saved, dict) else vars(saved)).update(settings)
    state.pop("last_optimizer_state", None)
    state["model"] = checkpoint.weights
    state["extra_state"] = {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}}
    with new_file(out) as draft, writing(out), draft.open("wb") as stream:
        torch.save(state, stream)
