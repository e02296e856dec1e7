"""The `fairseq-train` flags that rebuild a checkpoint's model."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import asdict

from fairseq.models import (
    ARCH_CONFIG_REGISTRY,
    ARCH_MODEL_NAME_REGISTRY,
    ARCH_MODEL_REGISTRY,
    MODEL_DATACLASS_REGISTRY,
    FairseqLanguageModel,
)
from omegaconf import OmegaConf

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.flags import flag_of

# These belong to the task, but the model reads them.
_TASK_FLAGS = ("add_bos_token", "max_source_positions", "max_target_positions")


def model_flags(checkpoint: Checkpoint) -> list[str]:
    """Those that differ from the architecture's defaults. No word holds a space."""
    name = checkpoint.architecture
    saved = checkpoint.cfg.model
    parser = ArgumentParser(argument_default=SUPPRESS)
    checkpoint.kind.add_args(parser)
    if OmegaConf.is_config(saved):
        saved = Namespace(**OmegaConf.to_container(saved))  # type: ignore[arg-type]
    ARCH_CONFIG_REGISTRY[name](saved)
    options = {action.dest: action.option_strings[0] for action in parser._actions}
    options |= {dest: flag_of(dest) for dest in _TASK_FLAGS}

    defaults = _defaults(name, parser)
    base = ARCH_MODEL_NAME_REGISTRY[name]
    # No flag turns off what an architecture turns on, but older releases and Hydra could.
    turned_on = (dest for dest in options if getattr(defaults, dest, None) is True)
    if base in ARCH_CONFIG_REGISTRY and any(getattr(saved, d, None) is False for d in turned_on):
        name = base
        defaults = _defaults(base, parser)

    flags = ["--arch", name]
    for dest, option in options.items():
        value = getattr(saved, dest, None)
        if dest == "max_target_positions" and value is None:
            value = getattr(saved, "tokens_per_sample", None)
        if value is None or value is False or value == getattr(defaults, dest, None):
            continue
        if isinstance(value, list):
            value = ",".join(map(str, value))
        flags += [option] if value is True else [option, str(value).replace(" ", "")]
    return flags


def _defaults(architecture: str, parser: ArgumentParser) -> Namespace:
    defaults = parser.parse_args([])
    ARCH_CONFIG_REGISTRY[architecture](defaults)
    kind = ARCH_MODEL_REGISTRY[architecture]
    base = ARCH_MODEL_NAME_REGISTRY[architecture]
    if issubclass(kind, FairseqLanguageModel) and base in MODEL_DATACLASS_REGISTRY:
        # What its named architectures leave open falls back on the dataclass.
        return Namespace(**asdict(MODEL_DATACLASS_REGISTRY[base]()) | vars(defaults))
    return defaults
