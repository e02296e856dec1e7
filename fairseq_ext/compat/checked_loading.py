"""Check each checkpoint that fairseq reads for damage and for code, alike on every build.

There are three checks: of the file's checksums, of its settings, and of its weights. The file is
also read with torch's safe loader, which fairseq's main branch turns off.
"""

import ast
import re
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, BinaryIO

import torch
from fairseq import checkpoint_utils
from omegaconf import OmegaConf

from fairseq_ext.compat.encoder_fast_path import is_copy
from fairseq_ext.errors import InputError

# None is torch's default: safe, unless the user sets TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD.
_weights_only: ContextVar[bool | None] = ContextVar("weights_only", default=None)

_ZIP_MARK = b"PK\x03\x04"
_ZIP_FOLDER_BIT = 0x10
_BLOCK_BYTES = 1 << 20

_EVALUATED_SETTING = re.compile(
    r"""
      \w*_cutoff | \w*xformers_att_config | character_filters     # Transformers
    | (en|de)coder_(layers|attention) | (self|gated)_attention    # Convolutional models
    | project_input | downsample | pretrained
    | conv_(feature|aggregator)_layers | override_encoder_layers  # Speech models
    | wer_args | left_pad_(source|target)                         # Criterions and tasks
    | \w*_betas | adafactor_eps                                   # Optimizers
    | pipeline_\w*(balance|devices)                               # Model parallelism
    """,
    re.VERBOSE,
)
"""The names of the settings that fairseq may pass to `eval`."""
_SETTING_REFERENCE = re.compile(r"\$\{[\w.]+\}")
"""An interpolation such as `${dataset.max_tokens}`, the only kind that fairseq saves."""
_LITERAL_NODES = (ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Tuple, ast.List, ast.Dict)
_ARITHMETIC_NODES = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
_HARMLESS_NODES = _LITERAL_NODES + _ARITHMETIC_NODES
"""Enough for `[(512, 3)] * 4`, and for nothing that calls, indexes or assigns."""


def apply() -> bool:
    checkpoint_utils.torch = _TorchWithChecks()
    return True


class _TorchWithChecks:
    """A stand-in for the module `torch`, with another `load`. Only `checkpoint_utils` sees it."""

    @staticmethod
    def load(stream: BinaryIO, map_location: Any = None, weights_only: object = None) -> Any:
        """Read and check a checkpoint. fairseq's own choice of `weights_only` is ignored."""
        state = load_checked(stream, _weights_only.get(), map_location)
        weights = state.get("model") or {}
        check_finite(weights, _name_of(stream), allow_masks=True)
        return state

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@contextmanager
def always_safe() -> Iterator[None]:
    """Keep fairseq on the safe loader within the block, whatever the environment says."""
    token = _weights_only.set(True)
    try:
        yield
    finally:
        _weights_only.reset(token)


def load_checked(stream: BinaryIO, weights_only: bool | None, map_location: Any = "cpu") -> Any:
    """Read what a checkpoint holds, as it was saved, and check its checksums and settings."""
    name = _name_of(stream)
    _check_checksums(stream, name)
    state = torch.load(stream, map_location, weights_only=weights_only)
    _check_settings(state, name)
    return state


def _name_of(stream: BinaryIO) -> object:
    return getattr(stream, "name", "the checkpoint")


def _check_checksums(stream: BinaryIO, name: object) -> None:
    """Check the CRC-32 that torch stores with each record and never reads, and rewind the file.

    torch's format before 1.6 is no zip file, and has none.
    """
    try:
        if stream.read(len(_ZIP_MARK)) == _ZIP_MARK:
            _check_records(stream, name)
    finally:
        stream.seek(0)


def _check_records(stream: BinaryIO, name: object) -> None:
    being_read = "its list of records"
    try:
        with zipfile.ZipFile(stream) as archive:
            for record in archive.infolist():
                being_read = f"the record {record.filename!r}"
                _check_record(archive, record)
    except Exception:  # zipfile has another error for each field that can be damaged.
        raise InputError(
            f"{name} is truncated or damaged: {being_read} fails its check; copy the file again"
        ) from None


def _check_record(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> None:
    """Read a record to its end, where zipfile compares its checksum."""
    is_marked_as_folder = record.external_attr & _ZIP_FOLDER_BIT
    if is_marked_as_folder and record.file_size:
        raise zipfile.BadZipFile  # torch would leave its tensor unfilled.
    if record.CRC == 0:  # The file was saved without checksums.
        return
    with archive.open(record) as content:
        while content.read(_BLOCK_BYTES):
            pass


def _check_settings(state: dict[str, Any], name: object) -> None:
    """Refuse a checkpoint whose settings hold code, which the safe loader sees only as text.

    fairseq passes some settings to `eval` when it builds a model or task, and omegaconf calls a
    function for an interpolation such as `${oc.env:HOME}`.
    """
    for key, value in _walk_settings("", [state.get("args"), state.get("cfg")]):
        runs_in_eval = _EVALUATED_SETTING.fullmatch(key) and not _is_harmless(value)
        if runs_in_eval or _calls_resolver(value):
            raise InputError(f"{name} was refused: its setting {key!r} could run code")


def _walk_settings(key: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield each value at any depth, after the name of the setting that holds it."""
    if isinstance(value, Namespace):
        value = vars(value)
    elif OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, dict):
        for inner_key, item in value.items():
            yield from _walk_settings(str(inner_key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _walk_settings(key, item)
    else:
        yield key, value


def _calls_resolver(value: object) -> bool:
    """Whether a value has an interpolation that is more than a reference to another setting."""
    return isinstance(value, str) and "${" in value and not _SETTING_REFERENCE.fullmatch(value)


def _is_harmless(value: object) -> bool:
    """Whether `eval` would find only literals and arithmetic in a value."""
    if not isinstance(value, str):
        return value is None or isinstance(value, int | float)
    if not value.strip():
        return True
    try:
        tree = ast.parse(value.strip(), mode="eval")
    except (SyntaxError, ValueError):
        return False
    for node in ast.walk(tree):
        if not isinstance(node, _HARMLESS_NODES):
            return False
        # Text within the text is checked too, since fairseq may unquote a setting first.
        if isinstance(node, ast.Constant) and not _is_harmless(node.value):
            return False
    return True


def check_finite(
    weights: Mapping[str, torch.Tensor], name: object, allow_masks: bool = False
) -> None:
    """Refuse a state dict with NaN or infinity. `name` says where it came from.

    `allow_masks` lets -inf through, which some models store on purpose.
    """
    key = first_non_finite(weights, allow_masks)
    if key:
        raise InputError(
            f"{name} has NaN or infinite values in {key}: its training diverged, "
            "so use an earlier checkpoint"
        )


def first_non_finite(weights: Mapping[str, torch.Tensor], allow_masks: bool = False) -> str | None:
    """Name the first weight that holds NaN or infinity, if there is one."""
    for key, weight in weights.items():
        # Nothing reads these, and fairseq saves whatever their memory happened to hold.
        is_idle = key.endswith("._float_tensor") or is_copy(key)
        if not is_idle and not _is_finite(weight, allow_masks):
            return key
    return None


def _is_finite(weight: object, allow_masks: bool) -> bool:
    if not isinstance(weight, torch.Tensor):
        return True
    if not weight.is_floating_point() or weight.numel() == 0:
        return True
    # The extremes show NaN too, and take one pass and no copy.
    lowest, highest = weight.aminmax()
    if allow_masks:
        return bool(highest < torch.inf)
    return bool(highest < torch.inf and lowest > -torch.inf)
