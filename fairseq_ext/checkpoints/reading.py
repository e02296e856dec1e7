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
from omegaconf import OmegaConf

from fairseq_ext.compat.checked_loading import always_safe, load_checked
from fairseq_ext.compat.soundness import check_finite
from fairseq_ext.compat.unknown_model import UNREGISTERED
from fairseq_ext.errors import InputError


def read_state(path: Path) -> dict[str, Any]:
    """All that the file holds, as it was saved. Nothing can turn the safe loader off."""
    with _explained(path), open(path, "rb") as stream:
        return load_checked(stream, weights_only=True)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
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


def _upgrade(state: dict[str, Any], path: Path) -> dict[str, Any]:
    """What fairseq does to a checkpoint once it has unpickled it."""
    for name, known in (("arch", models.ARCH_MODEL_REGISTRY), ("task", tasks.TASK_REGISTRY)):
        if (value := getattr(state.get("args"), name, None)) and value not in known:
            raise InputError(f"{path} was trained with --{name} {value}, {UNREGISTERED}")
    if state.get("cfg") is not None:
        state["cfg"] = _as_config(state["cfg"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Hydra's, on how fairseq converts old settings.
        return checkpoint_utils._upgrade_state_dict(state)


def _as_config(saved: dict[str, Any]) -> Any:
    """It may hold namespaces, which omegaconf takes only on request."""
    if not omegaconf.__version__.startswith(("2.0.", "2.1.")):
        return OmegaConf.create(saved, flags={"allow_objects": True})
    with omegaconf_no_object_check():
        config = OmegaConf.create(saved)
    OmegaConf.set_struct(config, True)  # Or else a missing setting would be None.
    return config


def _forget_embedding_files(settings: Any) -> None:
    """fairseq would read them for first values, which the saved weights replace."""
    for side in ("encoder", "decoder"):
        nested = getattr(settings, side, None)
        for owner, name in ((settings, f"{side}_embed_path"), (nested, "embed_path")):
            if getattr(owner, name, None):
                setattr(owner, name, None)


@contextmanager
def single_precision() -> Iterator[None]:
    """A caller's default of half precision would round the weights as they are loaded."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _explained(path):
            state = _upgrade(read_state(path), path)
            self.cfg = state["cfg"]
            self.weights = state["model"]
            check_finite(self.weights, path)
            _forget_embedding_files(self.cfg.model)

    @property
    def architecture(self) -> str:
        return getattr(self.cfg.model, "_name", None) or self.cfg.model.arch

    @property
    def kind(self) -> type[models.BaseFairseqModel]:
        """The model's class."""
        self.check_registered()
        return models.ARCH_MODEL_REGISTRY[self.architecture]

    def check_registered(self) -> None:
        """Refuse an unknown architecture. The --user-dir that the file names could be any code."""
        if self.architecture not in models.ARCH_MODEL_REGISTRY:
            raise InputError(
                f"{self.path} was trained with --arch {self.architecture}, {UNREGISTERED}"
            )

    def check_direction(self, source: str | None, target: str | None) -> tuple[str | None, ...]:
        """Refuse a model of the other direction. The result is the two languages that it saved."""
        saved = tuple(getattr(self.cfg.task, f"{s}_lang", None) for s in ("source", "target"))
        turned = (given in (None, own) for given, own in zip((target, source), saved, strict=True))
        if (source or target) and all(saved) and all(turned):
            raise self.other_direction(*saved)
        return saved

    def other_direction(self, source: str | None, target: str | None) -> InputError:
        return InputError(
            f"{self.path} translates {source} to {target}, which is the other direction"
        )

    def build_language_model(self, dictionary: Dictionary) -> TransformerLanguageModel:
        if not issubclass(self.kind, TransformerLanguageModel):
            raise InputError(f"{self.path} is a {self.architecture} model; give a transformer_lm")
        return self.build(dictionary, dictionary)

    @single_precision()
    def build(self, source: Dictionary, target: Dictionary) -> models.BaseFairseqModel:
        """The frozen model, in evaluation mode. Building it leaves the random state as it was."""
        self.check_registered()
        task = SimpleNamespace(
            source_dictionary=source, target_dictionary=target, supports_fertilities=True
        )
        with torch.random.fork_rng(devices=[]), always_safe():  # It may name a second checkpoint.
            return self.load_into(models.build_model(self.cfg.model, task, from_checkpoint=True))

    def load_into(self, model: models.BaseFairseqModel) -> models.BaseFairseqModel:
        try:
            model.load_state_dict(self.weights, model_cfg=self.cfg.model)
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise InputError(
                f"{self.path} does not fit this data; was it trained with another dictionary? "
                f"({cause})"
            ) from None
        return model.eval().requires_grad_(False)
