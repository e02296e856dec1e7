"""Reading a checkpoint without its task, its data or its training folder."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import omegaconf
import torch
from fairseq import checkpoint_utils, models, tasks
from fairseq.data import Dictionary
from fairseq.dataclass.utils import omegaconf_no_object_check
from fairseq.models.transformer_lm import TransformerLanguageModel
from omegaconf import DictConfig, OmegaConf

from fairseq_ext.compat.checked_loading import always_safe, check_finite, load_checked
from fairseq_ext.compat.unknown_model import UNREGISTERED
from fairseq_ext.errors import InputError


def read_state(path: Path) -> dict[str, Any]:
    """Read all that a checkpoint holds, as it was saved. Nothing can turn the safe loader off."""
    with _explain_load_errors(path), open(path, "rb") as stream:
        return load_checked(stream, weights_only=True)


@contextmanager
def single_precision() -> Iterator[None]:
    """Make float32 torch's default type within the block.

    A caller's default of half precision would round a model's weights as they are loaded.
    """
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def stand_in_task(source: Dictionary, target: Dictionary) -> SimpleNamespace:
    """Make an object that has all that a model asks of its task while it is built."""
    return SimpleNamespace(
        source_dictionary=source, target_dictionary=target, supports_fertilities=True
    )


class Checkpoint:
    """A checked file's settings and weights, in the form of the installed fairseq."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _explain_load_errors(path):
            state = _upgrade_state(read_state(path), path)
            self.cfg = state["cfg"]
            self.weights = state["model"]
            check_finite(self.weights, path)
            _forget_embedding_files(self.cfg.model)

    @property
    def architecture(self) -> str:
        return getattr(self.cfg.model, "_name", None) or self.cfg.model.arch

    @property
    def model_class(self) -> type[models.BaseFairseqModel]:
        self.check_registered()
        return models.ARCH_MODEL_REGISTRY[self.architecture]

    def check_registered(self) -> None:
        """Refuse an unknown architecture. The --user-dir that the file names could be any code."""
        if self.architecture not in models.ARCH_MODEL_REGISTRY:
            raise InputError(
                f"{self.path} was trained with --arch {self.architecture}, {UNREGISTERED}"
            )

    def check_direction(
        self, source: str | None, target: str | None
    ) -> tuple[str | None, str | None]:
        """Refuse a model of the opposite direction, and return its saved source and target.

        A language that is not given could be any. One that was not saved is None.
        """
        saved_source = getattr(self.cfg.task, "source_lang", None)
        saved_target = getattr(self.cfg.task, "target_lang", None)
        can_tell = (source or target) and saved_source and saved_target
        is_opposite = source in (None, saved_target) and target in (None, saved_source)
        if can_tell and is_opposite:
            raise self.direction_error(saved_source, saved_target)
        return saved_source, saved_target

    def direction_error(self, source: str | None, target: str | None) -> InputError:
        """Make the error for a model that translates `source` to `target`, and should not."""
        return InputError(
            f"{self.path} translates {source} to {target}, which is the other direction"
        )

    def build_language_model(self, dictionary: Dictionary) -> TransformerLanguageModel:
        if not issubclass(self.model_class, TransformerLanguageModel):
            raise InputError(f"{self.path} is a {self.architecture} model; give a transformer_lm")
        return self.build_model(dictionary, dictionary)

    @single_precision()
    def build_model(self, source: Dictionary, target: Dictionary) -> models.BaseFairseqModel:
        """Build the frozen model, in evaluation mode. The random state stays as it was."""
        self.check_registered()
        task = stand_in_task(source, target)
        with torch.random.fork_rng(devices=[]), always_safe():  # It may name a second checkpoint.
            model = models.build_model(self.cfg.model, task, from_checkpoint=True)
            return self.load_into(model)

    def load_into(self, model: models.BaseFairseqModel) -> models.BaseFairseqModel:
        """Load the weights into a model, and return it frozen and in evaluation mode."""
        try:
            model.load_state_dict(self.weights, model_cfg=self.cfg.model)
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise InputError(
                f"{self.path} does not fit this data; was it trained with another dictionary? "
                f"({cause})"
            ) from None
        return model.eval().requires_grad_(requires_grad=False)


@contextmanager
def _explain_load_errors(path: Path) -> Iterator[None]:
    """Turn whatever reading a checkpoint raises into a one-line message."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError:
        raise InputError(f"there is no checkpoint at {path}") from None
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} was refused: it is no checkpoint, or holds objects that could run code"
        ) from None
    except Exception as error:  # A damaged pickle or a foreign dictionary can raise any.
        raise InputError(f"{path} is truncated or is not a fairseq checkpoint") from error


def _upgrade_state(state: dict[str, Any], path: Path) -> dict[str, Any]:
    """Bring a checkpoint's content up to date, as fairseq does once it has unpickled it."""
    registries = {"arch": models.ARCH_MODEL_REGISTRY, "task": tasks.TASK_REGISTRY}
    for setting, registry in registries.items():
        name = getattr(state.get("args"), setting, None)
        if name and name not in registry:
            raise InputError(f"{path} was trained with --{setting} {name}, {UNREGISTERED}")
    if state.get("cfg") is not None:
        state["cfg"] = _as_config(state["cfg"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Hydra's, on how fairseq converts old settings.
        return checkpoint_utils._upgrade_state_dict(state)


def _as_config(saved: dict[str, Any]) -> DictConfig:
    """Wrap saved settings for omegaconf. They may hold namespaces, which it takes on request."""
    if not omegaconf.__version__.startswith(("2.0.", "2.1.")):
        return OmegaConf.create(saved, flags={"allow_objects": True})
    with omegaconf_no_object_check():
        config = OmegaConf.create(saved)
    OmegaConf.set_struct(config, value=True)  # Or else a missing setting would be None.
    return config


def _forget_embedding_files(settings: Any) -> None:
    """Unset the paths of pretrained embeddings, in flat and in nested settings.

    fairseq would read those files for first values, which the saved weights replace.
    """
    for side in ("encoder", "decoder"):
        if getattr(settings, f"{side}_embed_path", None):
            setattr(settings, f"{side}_embed_path", None)
        nested: Any = getattr(settings, side, None)
        if getattr(nested, "embed_path", None):
            nested.embed_path = None
