"""`hf_causal_lm`: the model of a chat folder, whole or with LoRA, as a fairseq model."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.models import FairseqLanguageModel, register_model
from torch import Tensor

from fairseq_ext.checkpoints.reading import Checkpoint, single_precision
from fairseq_ext.errors import InputError, newer_format
from fairseq_ext.extras import require
from fairseq_ext.flags import flag
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.text_layers import idle_parts
from fairseq_ext.hf.pretrained import load_model
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.training.criterion import check_range

ARCHITECTURE = "hf_causal_lm"
FORMAT = 2
"""Format 1 also holds the weights that got no gradient."""
_ALL = "all-linear"
# Their fused kernels would pass over two layers' adapters, so peft refuses those.
_MAMBA = {"mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"}


@dataclass
class CausalConfig(FairseqDataclass):
    lora_rank: int = flag(0, "train LoRA adapters of this rank; 0 trains all the weights")
    lora_alpha: Optional[float] = flag(None, "LoRA's scale (default: twice the rank)")
    lora_modules: str = flag(_ALL, "the layers that get adapters, separated by commas")
    lora_last_blocks: Optional[int] = flag(
        None, "adapt only the model's last N blocks, which shortens the backward pass"
    )


@register_model(ARCHITECTURE, dataclass=CausalConfig)
class CausalModel(FairseqLanguageModel):
    """A checkpoint holds only the weights that were trained. The rest stay in the folder.

    So does the Hugging Face config, which can name code to load, so no checkpoint may bring one.
    """

    def __init__(self, cfg: CausalConfig, folder: ChatFolder) -> None:
        check_range(cfg, "lora_rank", 0)
        check_range(cfg, "lora_alpha", 1e-6)
        check_range(cfg, "lora_last_blocks", 1)
        if not cfg.lora_rank and (
            cfg.lora_alpha or cfg.lora_last_blocks or cfg.lora_modules != _ALL
        ):
            raise InputError("the other --lora flags need --lora-rank")
        folder.check_model()
        super().__init__(HuggingFaceModel(load_model(folder.model_path)))
        network = self.decoder.network
        self._folder = folder
        self._idle = idle_parts(network)
        self._peft = []  # It holds the network too, which would be a submodule twice.
        if cfg.lora_rank:
            self._peft = [_add_adapters(network, cfg, self._idle.layers)]
        else:
            for name, weight in network.named_parameters():
                weight.requires_grad_(name not in self._idle.weights)
        self._trained = [name for name, value in self.named_parameters() if value.requires_grad]
        self.train()

    @classmethod
    def build_model(cls, cfg: CausalConfig, task: Any) -> "CausalModel":
        if not isinstance(getattr(task, "folder", None), ChatFolder):
            raise InputError(f"a {ARCHITECTURE} model needs --task chat, and its chat folder")
        return cls(cfg, task.folder)

    def forward(self, src_tokens: Tensor, **_: Any) -> tuple[Tensor, None]:
        """[batch, time] -> [batch, time, vocabulary]"""
        return self.decoder(src_tokens)

    @property
    def adapted(self) -> Any:
        """The `PeftModel`, under LoRA."""
        return self._peft[0] if self._peft else None

    def unwrapped(self) -> "CausalModel":
        """Itself, also when asked through a distributed wrapper."""
        return self

    def as_imported(self) -> AbstractContextManager[None]:
        """Switch the adapters off for a while."""
        return self.adapted.disable_adapter()

    def state_dict(self, *, destination: Any = None, prefix: str = "", **_: Any) -> Any:  # type: ignore[override]
        weights = dict(self.named_parameters())
        state = untrained_state(self._folder) | {n: weights[n].detach() for n in self._trained}
        destination = {} if destination is None else destination
        destination.update({prefix + name: value for name, value in state.items()})
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *_: Any, **__: Any) -> Any:
        """One without weights, such as the folder's `model.pt`, leaves the model as imported."""
        weights = dict(state_dict)
        version = weights.pop("format", None)
        digest = weights.pop("digest", None)
        if version is not None and version > FORMAT:
            raise newer_format("the checkpoint", int(version), FORMAT)
        if digest is None or digest.tolist() != list(self._folder.digest):
            raise InputError(
                f"the checkpoint was not trained from the model in {self._folder.path}; give the "
                "folder that it was trained on"
            )
        weights = {name: value for name, value in weights.items() if not self._is_idle(name)}
        ours = dict(self.named_parameters())
        shapes = {name: ours[name].shape for name in self._trained}
        if weights and {name: value.shape for name, value in weights.items()} != shapes:
            raise InputError(
                "the checkpoint was trained with other --lora flags; `fairseq-ext model-flags` "
                "prints them. To change them, export it with export-hf and import the result"
            )
        return torch.nn.Module.load_state_dict(self, weights, strict=False)

    def _is_idle(self, name: str) -> bool:
        """A stored checkpoint may hold weights that got no gradient, and so change nothing."""
        name = name.removeprefix("decoder.network.")
        return name in self._idle.weights or name.partition(".lora_")[0] in self._idle.layers


def untrained_state(folder: ChatFolder) -> dict[str, Tensor]:
    return {"format": torch.tensor(FORMAT), "digest": torch.tensor(list(folder.digest))}


@single_precision()
def load_checkpoint(path: Path, folder: ChatFolder) -> CausalModel:
    """The frozen model, in evaluation mode. Building it leaves the random state as it was."""
    checkpoint = Checkpoint(path)
    if checkpoint.kind is not CausalModel:
        raise InputError(
            f"{path} is a {checkpoint.architecture} model, which a chat folder cannot run; give "
            "the data that it was trained on"
        )
    cfg = CausalConfig(
        **{name: checkpoint.cfg.model[name] for name in CausalConfig.__annotations__}
    )
    with torch.random.fork_rng(devices=[]):
        model = CausalModel(cfg, folder)
    try:
        model.load_state_dict(checkpoint.weights)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return model.eval().requires_grad_(False)


def _add_adapters(network: Any, cfg: CausalConfig, idle: set[str]) -> Any:
    peft = require("peft", "hf")
    names = [name.strip() for name in cfg.lora_modules.split(",")]
    layers = dict(network.named_modules())
    tables = network.get_input_embeddings(), network.get_output_embeddings()
    for name in names if names != [_ALL] else ():
        found = [key for key in layers if f".{key}".endswith(f".{name}") and key not in idle]
        if not found or any(layers[key] in tables for key in found):
            raise InputError(
                f"--lora-modules: '{name}' is no layer between the model's embeddings and its "
                "output layer; give names such as q_proj,v_proj, or all-linear"
            )
    skipped = set(idle)
    if cfg.lora_last_blocks:  # The first number in a layer's name is its block's.
        first = network.config.get_text_config().num_hidden_layers - cfg.lora_last_blocks
        blocks = {key: re.match(r"\D*\.(\d+)\.", key) for key in layers}
        skipped |= {key for key, block in blocks.items() if block and int(block[1]) < first}
    if network.config.model_type in _MAMBA:
        skipped |= {key for key in layers if key.endswith((".out_proj", ".conv1d"))}
    settings = peft.LoraConfig(
        exclude_modules=sorted(key for key in skipped if hasattr(layers[key], "weight")) or None,
        task_type="CAUSAL_LM",
        r=cfg.lora_rank,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora_rank,
        target_modules=names[0] if names == [_ALL] else names,
    )
    try:
        adapted = peft.get_peft_model(network, settings)
    except ValueError as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"--lora-modules: peft cannot adapt these layers ({cause})") from None
    for layer in network.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # Under autocast it would cast there and back.
    return adapted
