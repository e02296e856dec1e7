"""Reading a checkpoint without its task, its data or its training folder."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import torch
from fairseq import checkpoint_utils, models
from fairseq.data import Dictionary
from fairseq.models.transformer_lm import TransformerLanguageModel

from fairseq_ext.errors import InputError


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            state = checkpoint_utils.load_checkpoint_to_cpu(str(path))
            self.cfg, self.weights = state["cfg"], state["model"]
        except FileNotFoundError:
            raise InputError(f"there is no checkpoint at {path}") from None
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} was refused: it is no checkpoint, or holds objects that could run code"
            ) from None
        except (RuntimeError, EOFError, OSError, LookupError, TypeError, AttributeError):
            raise InputError(f"{path} is truncated or is not a fairseq checkpoint") from None

    @property
    def architecture(self) -> str:
        return getattr(self.cfg.model, "_name", None) or self.cfg.model.arch

    @property
    def kind(self) -> type:
        """The model's class, or `object` if this fairseq does not know it."""
        return models.ARCH_MODEL_REGISTRY.get(self.architecture, object)

    def build_language_model(self, dictionary: Dictionary) -> TransformerLanguageModel:
        if not issubclass(self.kind, TransformerLanguageModel):
            raise InputError(f"{self.path} is a {self.architecture} model; give a transformer_lm")
        return self.build(dictionary, dictionary)

    def build(self, source: Dictionary, target: Dictionary) -> models.BaseFairseqModel:
        """The frozen model, in evaluation mode. Building it leaves the random state as it was."""
        task = SimpleNamespace(
            source_dictionary=source, target_dictionary=target, supports_fertilities=True
        )
        with torch.random.fork_rng(devices=[]):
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
