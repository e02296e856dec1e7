"""`hf_causal_lm`: the model of a chat folder, whole or with LoRA, as a fairseq model."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

import torch
import torch.nn.functional as F
from fairseq.dataclass import FairseqDataclass
from fairseq.models import FairseqLanguageModel, register_model
from torch import Tensor, nn

from fairseq_ext.checkpoints.reading import Checkpoint, single_precision
from fairseq_ext.errors import InputError, newer_format
from fairseq_ext.extras import require
from fairseq_ext.flags import flag
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.idle_parts import find_idle_parts
from fairseq_ext.hf.pretrained import Network, first_line_of, load_model
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.training.criterion import check_range

ARCHITECTURE = "hf_causal_lm"
FORMAT = 2
"""Format 1 also holds the weights that got no gradient."""
_ALL_LINEAR = "all-linear"
# Their fused kernels would pass over two layers' adapters, so peft refuses those.
_MAMBA_MODELS = {"mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"}
_FUSED_MAMBA_LAYERS = (".out_proj", ".conv1d")
_BLOCK_NUMBER = re.compile(r"\D*\.(\d+)\.")  # The first number in a layer's name is its block's.
_LORA_FLAGS = ("lora_rank", "lora_alpha", "lora_modules", "lora_last_blocks")
_LEAST_ALPHA = 1e-6
_LONGEST_CAUSE = 200  # Characters of an error of peft, which may print a whole layer.


@dataclass
class CausalConfig(FairseqDataclass):
    lora_rank: int = flag(0, "train LoRA adapters of this rank; 0 trains all the weights")
    lora_alpha: Optional[float] = flag(None, "LoRA's scale (default: twice the rank)")
    lora_modules: str = flag(_ALL_LINEAR, "the layers that get adapters, separated by commas")
    lora_last_blocks: Optional[int] = flag(
        None, "adapt only the model's last N blocks; the others then run only in decoding"
    )
    checkpoint_activations: bool = flag(
        default=False, text="save memory, by running each block again in the backward pass"
    )


@register_model(ARCHITECTURE, dataclass=CausalConfig)
class CausalModel(FairseqLanguageModel):
    """A checkpoint holds only the weights that were trained. The rest stay in the folder.

    So does the Hugging Face config, which can name code to load, so no checkpoint may bring one.
    """

    def __init__(
        self, cfg: CausalConfig, folder: ChatFolder, dtype: torch.dtype = torch.float32
    ) -> None:
        """Load the folder's model in `dtype`. Adapters are in single precision."""
        _check_lora_flags(cfg)
        folder.check_model()
        super().__init__(HuggingFaceModel(load_model(folder.model_path, dtype)))
        network = self.decoder.network
        self._folder = folder
        self._idle = find_idle_parts(network)
        # A list hides it from torch. It holds the network too, which would be a submodule twice.
        self._peft_models = []
        if cfg.lora_rank:
            self._peft_models.append(_add_adapters(network, cfg, self._idle.layers))
        else:
            for name, weight in network.named_parameters():
                weight.requires_grad_(name not in self._idle.weights)
        if cfg.lora_last_blocks:
            self.decoder.reuse_lower_blocks(_first_adapted_block(network, cfg))
        if cfg.checkpoint_activations:
            if not self.decoder.blocks:
                raise InputError("--checkpoint-activations finds no list of blocks in this model")
            self.decoder.checkpoints_activations = True
        self._trained_names = [
            name for name, weight in self.named_parameters() if weight.requires_grad
        ]
        self.train()

    @classmethod
    def build_model(cls, cfg: CausalConfig, task: Any) -> "CausalModel":
        if not isinstance(getattr(task, "folder", None), ChatFolder):
            raise InputError(f"a {ARCHITECTURE} model needs --task chat, and its chat folder")
        return cls(cfg, task.folder, task.loading_precision(has_adapters=bool(cfg.lora_rank)))

    def forward(
        self, src_tokens: Tensor, lower_states: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        """Return the [batch, time, vocabulary] logits of [batch, time] tokens."""
        return self.decoder(src_tokens, lower_states=lower_states)

    @property
    def peft_model(self) -> Network | None:
        """The `PeftModel` around the network, under LoRA."""
        return self._peft_models[0] if self._peft_models else None

    def unwrapped(self) -> "CausalModel":
        """Return this model, also when it is asked through a distributed wrapper."""
        return self

    def as_imported(self) -> AbstractContextManager[None]:
        """Switch the adapters off for a while."""
        assert self.peft_model is not None
        return self.peft_model.disable_adapter()

    def merge_adapters(self) -> Network:
        """Return the network with any adapters merged in. Their layers become single precision."""
        if self.peft_model is None:
            return self.decoder.network
        for layer in _adapted_layers(self.decoder.network):
            layer.float()
        return self.peft_model.merge_and_unload()

    def _trained_weights(self) -> dict[str, Tensor]:
        weights = dict(self.named_parameters())
        return {name: weights[name].detach() for name in self._trained_names}

    def state_dict(self, *, destination: Any = None, prefix: str = "", **_: Any) -> Any:  # type: ignore[override]
        """Return the weights that train, with the format and the digest of the folder's model."""
        if destination is None:
            destination = {}
        state = untrained_state(self._folder) | self._trained_weights()
        for name, value in state.items():
            destination[prefix + name] = value
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *_: Any, **__: Any) -> Any:
        """Load the trained weights of a checkpoint that belongs to this folder and these flags.

        One without weights, such as the folder's `model.pt`, leaves the model as imported.
        """
        stored = dict(state_dict)
        version = stored.pop("format", None)
        digest = stored.pop("digest", None)
        if version is not None and version > FORMAT:
            raise newer_format("the checkpoint", int(version), FORMAT)
        if digest is None or digest.tolist() != list(self._folder.digest):
            raise InputError(
                f"the checkpoint was not trained from the model in {self._folder.path}; give the "
                "folder that it was trained on"
            )
        # Format 1 holds weights that got no gradient, and so change nothing.
        weights = {name: value for name, value in stored.items() if not self._is_idle(name)}
        if weights and _shapes_of(weights) != _shapes_of(self._trained_weights()):
            raise InputError(
                "the checkpoint was trained with other --lora flags; `fairseq-ext model-flags` "
                "prints them. To change them, export it with export-hf and import the result"
            )
        return nn.Module.load_state_dict(self, weights, strict=False)

    def _is_idle(self, name: str) -> bool:
        """Whether a weight is idle, or belongs to the adapter of an idle layer."""
        name_in_network = name.removeprefix("decoder.network.")
        adapted_layer = name_in_network.partition(".lora_")[0]
        return name_in_network in self._idle.weights or adapted_layer in self._idle.layers


def _shapes_of(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def untrained_state(folder: ChatFolder) -> dict[str, Tensor]:
    """Return the state of a checkpoint that stands for the folder's model as it came."""
    return {"format": torch.tensor(FORMAT), "digest": torch.tensor(list(folder.digest))}


@single_precision()
def load_checkpoint(
    path: Path, folder: ChatFolder, frozen_dtype: torch.dtype = torch.float32
) -> CausalModel:
    """Load a frozen model, in evaluation mode. Building it leaves the random state as it was.

    The folder's weights are loaded in `frozen_dtype`, unless the checkpoint has trained them.
    """
    checkpoint = Checkpoint(path)
    if checkpoint.model_class is not CausalModel:
        raise InputError(
            f"{path} is a {checkpoint.architecture} model, which a chat folder cannot run; give "
            "the data that it was trained on"
        )
    cfg = CausalConfig(**{name: checkpoint.cfg.model[name] for name in _LORA_FLAGS})
    is_untrained = checkpoint.weights.keys() == untrained_state(folder).keys()
    dtype = frozen_dtype if cfg.lora_rank or is_untrained else torch.float32
    with torch.random.fork_rng(devices=[]):
        model = CausalModel(cfg, folder, dtype)
    try:
        model.load_state_dict(checkpoint.weights)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return model.eval().requires_grad_(requires_grad=False)


def _check_lora_flags(cfg: CausalConfig) -> None:
    check_range(cfg, "lora_rank", 0)
    check_range(cfg, "lora_alpha", _LEAST_ALPHA)
    check_range(cfg, "lora_last_blocks", 1)
    has_other_flags = cfg.lora_alpha or cfg.lora_last_blocks or cfg.lora_modules != _ALL_LINEAR
    if has_other_flags and not cfg.lora_rank:
        raise InputError("the other --lora flags need --lora-rank")


def _add_adapters(network: Network, cfg: CausalConfig, idle_layers: set[str]) -> Network:
    """Put LoRA adapters into the network, and return the `PeftModel` around it."""
    peft = require("peft", "hf")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=cfg.lora_rank,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora_rank,
        target_modules=_target_layers(network, cfg, idle_layers),
        exclude_modules=_excluded_layers(network, cfg, idle_layers) or None,
    )
    try:
        peft_model = peft.get_peft_model(network, settings)
    except ValueError as error:
        cause = first_line_of(error)[:_LONGEST_CAUSE]
        raise InputError(f"--lora-modules: peft cannot adapt these layers ({cause})") from None
    for layer in _adapted_layers(network):
        if not isinstance(layer, peft.tuners.lora.Linear):
            continue
        layer.cast_input_dtype_enabled = False
        for factors in (layer.lora_A, layer.lora_B):
            for name, factor in factors.items():
                factors[name] = _LoraFactor(factor.weight)
    return peft_model


class _LoraFactor(nn.Module):
    """One matrix of an adapter, which is multiplied in the precision of its input.

    peft would widen the far larger input instead, and keep that copy for the backward pass.
    """

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


def _adapted_layers(network: Network) -> list[Any]:
    lora_layer = require("peft", "hf").tuners.lora.LoraLayer
    return [layer for layer in network.modules() if isinstance(layer, lora_layer)]


def _first_adapted_block(network: Network, cfg: CausalConfig) -> int:
    blocks = network.config.get_text_config().num_hidden_layers
    return max(blocks - (cfg.lora_last_blocks or blocks), 0)


def _target_layers(network: Network, cfg: CausalConfig, idle_layers: set[str]) -> str | list[str]:
    """Check the names of --lora-modules, and return them as peft takes them."""
    targets = [name.strip() for name in cfg.lora_modules.split(",")]
    if targets == [_ALL_LINEAR]:
        return _ALL_LINEAR
    layers = {name: layer for name, layer in network.named_modules() if name not in idle_layers}
    embeddings = (network.get_input_embeddings(), network.get_output_embeddings())
    for target in targets:
        matches = [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]
        if not matches or any(layer in embeddings for layer in matches):
            raise InputError(
                f"--lora-modules: '{target}' is no layer between the model's embeddings and its "
                "output layer; give names such as q_proj,v_proj, or all-linear"
            )
    return targets


def _excluded_layers(network: Network, cfg: CausalConfig, idle_layers: set[str]) -> list[str]:
    """List the layers that get no adapter, whatever --lora-modules says."""
    layers = dict(network.named_modules())
    excluded = set(idle_layers)
    if cfg.lora_last_blocks:
        first_adapted_block = _first_adapted_block(network, cfg)
        for name in layers:
            block = _BLOCK_NUMBER.match(name)
            if block and int(block[1]) < first_adapted_block:
                excluded.add(name)
    if network.config.model_type in _MAMBA_MODELS:
        excluded.update(name for name in layers if name.endswith(_FUSED_MAMBA_LAYERS))
    return sorted(name for name in excluded if hasattr(layers[name], "weight"))
