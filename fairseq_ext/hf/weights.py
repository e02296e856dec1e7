"""Writing a trained model's weights in the files, names and precision that it came with."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.hf.model_files import INDEX, weight_files
from fairseq_ext.hf.pretrained import save_model

logger = logging.getLogger(__name__)

_ENOUGH = 0.95
_SEED = 20190812  # A common seed may have drawn the weights themselves.


def copy_weights(network: Any, original: Path | None, out: Path) -> None:
    """The `original` folder's own files, if the network's weights can be put back into them."""
    with _saved(network, out) as folder:
        names = _places(original) if original else {}
        prefix = network.base_model_prefix
        if original and all(_known_as(name, names, prefix) for name in _places(folder)):
            folder = original
        files = weight_files(folder)
        for file in [*files, *[folder / INDEX] * (files[0].name != "model.safetensors")]:
            shutil.copyfile(file, out / file.name)


def write_weights(network: Any, original: Path, out: Path, dtype: torch.dtype | None) -> None:
    """What the network does not hold, such as a head for drafts, stays as it is in the `original`.

    Without a `dtype`, each tensor keeps its own.
    """
    library = require("safetensors.torch", "hf")
    names = _places(original)
    size = 0
    rounding = Rounding()
    prefix = network.base_model_prefix
    with _saved(network, out) as folder:
        saved = _places(folder)
        trained = {_known_as(name, names, prefix): (file, name) for name, file in saved.items()}
        if None in trained:
            raise InputError(
                f"this version of transformers saves the model otherwise than {original} holds it; "
                "export it with the version that imported it"
            )
        table = network.get_input_embeddings().weight
        is_tied = network.get_output_embeddings().weight is table
        for file in weight_files(original):
            tensors = library.load_file(file)
            for name, old in tensors.items():
                new = _read(*trained[name]) if name in trained else old
                if name not in trained and is_tied and name.endswith("lm_head.weight"):
                    new = table.detach()  # Some files hold tied embeddings twice.
                if old.is_floating_point():
                    tensors[name] = rounding(old, new, dtype or old.dtype)
                size += tensors[name].nbytes
            library.save_file(tensors, out / file.name, {"format": "pt"})
    if (original / INDEX).is_file():
        index = json.loads((original / INDEX).read_bytes())
        index["metadata"] = index.get("metadata", {}) | {"total_size": size}
        (out / INDEX).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
    rounding.report()


class Rounding:
    """Rounding trained weights, so that what training has changed survives.

    The nearest value loses any change below half a step. Where that would cost a tensor more than
    5% of its change, it is rounded at random.
    """

    def __init__(self) -> None:
        self._kept = self._whole = 0.0

    def __call__(self, old: Tensor, new: Tensor, dtype: torch.dtype) -> Tensor:
        start = old.to(dtype).float()
        change = new.float() - old.float()
        if not (whole := float(change.double().square().sum())):
            return _finite(old, dtype)

        def kept(rounded: Tensor) -> float:
            return float(((rounded.float() - start) * change).double().sum())

        rounded = _finite(new, dtype)
        if kept(rounded) < _ENOUGH * whole:
            rounded = rounded_at_random(new, dtype)
        self._kept, self._whole = self._kept + kept(rounded), self._whole + whole
        return rounded

    def report(self) -> None:
        if self._whole:
            share = self._kept / self._whole
            logger.info("the stored weights keep %.1f%% of what training changed", 100 * share)


def rounded_at_random(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Up or down, with the odds that keep the mean. Tied tensors stay equal."""
    nearest = _finite(values, dtype)
    other = nearest.nextafter(torch.where(values > nearest, torch.inf, -torch.inf).to(dtype))
    odds = (values - nearest.float()) / (other.float() - nearest.float())
    draws = torch.rand(values.shape, generator=torch.Generator().manual_seed(_SEED))
    return torch.where(draws < odds, other, nearest)


def _finite(values: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = values.to(dtype, copy=True)
    if (rounded.isinf() & values.isfinite()).any():
        raise InputError(f"a weight is too large for {dtype}; give --dtype bfloat16 or float32")
    return rounded


@contextmanager
def _saved(network: Any, within: Path) -> Iterator[Path]:
    """`transformers` knows how the names and shapes in memory become those of a file."""
    with tempfile.TemporaryDirectory(dir=within) as folder:
        save_model(network, Path(folder))
        yield Path(folder)


def _places(folder: Path) -> dict[str, Path]:
    """The file of each tensor."""
    opened = require("safetensors", "hf").safe_open
    return {name: file for file in weight_files(folder) for name in opened(file, "pt").keys()}  # noqa: SIM118


def _read(file: Path, name: str) -> Tensor:
    return require("safetensors", "hf").safe_open(file, "pt").get_tensor(name)


def _known_as(name: str, names: dict[str, Path], prefix: str) -> str | None:
    """Older files leave the base model's prefix out."""
    return next((one for one in (name, name.removeprefix(f"{prefix}.")) if one in names), None)
