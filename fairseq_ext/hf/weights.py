"""Writing a trained model's weights in the files, names and precision that it came with."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.hf.model_files import WEIGHTS, WEIGHTS_INDEX, weight_files
from fairseq_ext.hf.pretrained import Network, save_model

logger = logging.getLogger(__name__)

_LEAST_SHARE_KEPT = 0.95
_HALF_PRECISIONS = {"BF16": torch.bfloat16, "F16": torch.float16}
_SEED = 20190812  # A common seed may have drawn the weights themselves.


class _StoredTensor(NamedTuple):
    file: Path
    name: str

    def read(self) -> Tensor:
        return require("safetensors", "hf").safe_open(self.file, "pt").get_tensor(self.name)


def stored_precision(folder: Path) -> torch.dtype:
    """Return the half precision in which a folder holds all its matrices, or else float32."""
    safetensors = require("safetensors", "hf")
    precisions = set()
    for file in weight_files(folder):
        opened = safetensors.safe_open(file, "pt")
        for name in opened.keys():  # noqa: SIM118  # It is no dictionary.
            tensor = opened.get_slice(name)
            is_matrix = len(tensor.get_shape()) > 1
            if is_matrix and "F" in tensor.get_dtype():  # Only floats have that letter.
                precisions.add(tensor.get_dtype())
    if len(precisions) != 1:
        return torch.float32
    return _HALF_PRECISIONS.get(precisions.pop(), torch.float32)


def copy_weights(network: Network, original: Path | None, out: Path) -> None:
    """Write a network's weights as safetensors files.

    They are the `original` folder's own files, if the network's weights can be put back into them.
    """
    with _save_temporarily(network, out) as saved:
        source = saved
        if original is not None and _match_tensors(network, saved, original) is not None:
            source = original
        files = weight_files(source)
        is_sharded = files[0].name != WEIGHTS
        if is_sharded:
            files.append(source / WEIGHTS_INDEX)
        for file in files:
            shutil.copyfile(file, out / file.name)


def write_weights(network: Network, original: Path, out: Path, dtype: torch.dtype | None) -> None:
    """Write the `original` folder's weight files again, with the network's values in them.

    What the network does not hold, such as a head for drafts, stays as it is. Without a `dtype`,
    each tensor keeps its own.
    """
    safetensors = require("safetensors.torch", "hf")
    rounding = Rounding()
    total_size = 0
    with _save_temporarily(network, out) as saved:
        trained = _match_tensors(network, saved, original)
        if trained is None:
            raise InputError(
                f"this version of transformers saves the model otherwise than {original} holds it; "
                "export it with the version that imported it"
            )
        embeddings = network.get_input_embeddings().weight
        is_tied = network.get_output_embeddings().weight is embeddings
        for file in weight_files(original):
            tensors = safetensors.load_file(file)
            for name, old in tensors.items():
                if name in trained:
                    new = trained[name].read()
                elif is_tied and name.endswith("lm_head.weight"):
                    new = embeddings.detach()  # Some files hold tied embeddings twice.
                else:
                    new = old
                if old.is_floating_point():
                    tensors[name] = rounding.round(old, new, dtype or old.dtype)
                total_size += tensors[name].nbytes
            safetensors.save_file(tensors, out / file.name, {"format": "pt"})
    if (original / WEIGHTS_INDEX).is_file():
        _write_index(original, out, total_size)
    rounding.log_share_kept()


def _write_index(original: Path, out: Path, total_size: int) -> None:
    index = json.loads((original / WEIGHTS_INDEX).read_bytes())
    index.setdefault("metadata", {})["total_size"] = total_size
    (out / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n", "utf-8")


@contextmanager
def _save_temporarily(network: Network, within: Path) -> Iterator[Path]:
    """Save a network to a folder that is removed afterwards.

    `transformers` knows how the names and shapes in memory become those of a file.
    """
    with tempfile.TemporaryDirectory(dir=within) as folder:
        save_model(network, Path(folder))
        yield Path(folder)


def _match_tensors(
    network: Network, saved: Path, original: Path
) -> dict[str, _StoredTensor] | None:
    """Return the tensors of a `saved` network by the names that they have in the `original`.

    Return None if the original lacks any of them.
    """
    original_names = {tensor.name for tensor in _list_tensors(original)}
    matched = {}
    for tensor in _list_tensors(saved):
        name = tensor.name
        if name not in original_names:  # Older files leave the base model's prefix out.
            name = name.removeprefix(f"{network.base_model_prefix}.")
        if name not in original_names:
            return None
        matched[name] = tensor
    return matched


def _list_tensors(folder: Path) -> list[_StoredTensor]:
    safetensors = require("safetensors", "hf")
    tensors = []
    for file in weight_files(folder):
        names = safetensors.safe_open(file, "pt").keys()
        tensors += [_StoredTensor(file, name) for name in names]
    return tensors


class Rounding:
    """Rounds trained weights so that what training has changed survives.

    The nearest value loses any change below half a step. Where that would cost a tensor more than
    5% of its change, it is rounded at random. The share that is kept is the projection of the
    change after rounding onto the true one.
    """

    def __init__(self) -> None:
        self._kept_change = 0.0
        self._whole_change = 0.0

    def round(self, old: Tensor, new: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a tensor's `new` values in `dtype`, given its `old` ones from before training."""
        if torch.equal(new, old.to(new.dtype)):  # Loading may have rounded it, but nothing else.
            return _round_to_nearest(old, dtype)
        change = new.float() - old.float()
        whole_change = float(change.double().square().sum())
        rounded_old = old.to(dtype).float()

        def kept_change(rounded: Tensor) -> float:
            rounded_change = rounded.float() - rounded_old
            return float((rounded_change * change).double().sum())

        rounded = _round_to_nearest(new, dtype)
        if kept_change(rounded) < _LEAST_SHARE_KEPT * whole_change:
            rounded = round_at_random(new, dtype)
        self._kept_change += kept_change(rounded)
        self._whole_change += whole_change
        return rounded

    def log_share_kept(self) -> None:
        if self._whole_change:
            share = self._kept_change / self._whole_change
            logger.info("the stored weights keep %.1f%% of what training changed", 100 * share)


def round_at_random(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round each value up or down, with the odds that keep its mean.

    Every call makes the same draws, so tied tensors stay equal.
    """
    nearest = _round_to_nearest(values, dtype)
    direction = torch.where(values > nearest, torch.inf, -torch.inf).to(dtype)
    second_nearest = nearest.nextafter(direction)
    step = second_nearest.float() - nearest.float()
    odds_of_second = (values - nearest.float()) / step
    generator = torch.Generator().manual_seed(_SEED)
    draws = torch.rand(values.shape, generator=generator)
    return torch.where(draws < odds_of_second, second_nearest, nearest)


def _round_to_nearest(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy in `dtype`, and refuse a value that overflows it."""
    rounded = values.to(dtype, copy=True)
    overflows = rounded.isinf() & values.isfinite()
    if overflows.any():
        raise InputError(f"a weight is too large for {dtype}; give --dtype bfloat16 or float32")
    return rounded
