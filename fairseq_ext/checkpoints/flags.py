"""The `fairseq-train` flags that rebuild a checkpoint's model."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterable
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
_TASK_SETTINGS = ("add_bos_token", "max_source_positions", "max_target_positions")


def model_flags(checkpoint: Checkpoint) -> list[str]:
    """List `--arch` and the flags in which a model differs from that architecture's defaults.

    No word of the result holds a space.
    """
    parser = ArgumentParser(argument_default=SUPPRESS)
    checkpoint.model_class.add_args(parser)
    flags = {action.dest: action.option_strings[0] for action in parser._actions}
    for setting in _TASK_SETTINGS:
        flags[setting] = flag_of(setting)
    saved = _saved_settings(checkpoint)

    architecture = checkpoint.architecture
    defaults = _default_settings(architecture, parser)
    base = ARCH_MODEL_NAME_REGISTRY[architecture]
    # No flag turns off what an architecture turns on, but older releases and Hydra could.
    if base in ARCH_CONFIG_REGISTRY and _turns_off_a_default(saved, defaults, flags):
        architecture = base
        defaults = _default_settings(base, parser)

    words = ["--arch", architecture]
    for setting, flag in flags.items():
        value = getattr(saved, setting, None)
        if setting == "max_target_positions" and value is None:
            value = getattr(saved, "tokens_per_sample", None)
        if value != getattr(defaults, setting, None):
            words += _format_flag(flag, value)
    return words


def _saved_settings(checkpoint: Checkpoint) -> Namespace:
    """Get the model's settings, with the architecture's defaults for those that were not saved."""
    saved = checkpoint.cfg.model
    if OmegaConf.is_config(saved):
        saved = Namespace(**OmegaConf.to_container(saved))  # type: ignore[arg-type]
    fill_in_defaults = ARCH_CONFIG_REGISTRY[checkpoint.architecture]
    fill_in_defaults(saved)
    return saved


def _default_settings(architecture: str, parser: ArgumentParser) -> Namespace:
    """Find the settings that a model of this architecture has when no flag is given."""
    defaults = parser.parse_args([])
    fill_in_defaults = ARCH_CONFIG_REGISTRY[architecture]
    fill_in_defaults(defaults)
    is_language_model = issubclass(ARCH_MODEL_REGISTRY[architecture], FairseqLanguageModel)
    config_class = MODEL_DATACLASS_REGISTRY.get(ARCH_MODEL_NAME_REGISTRY[architecture])
    if is_language_model and config_class is not None:
        # What its named architectures leave open falls back on the dataclass.
        settings = asdict(config_class()) | vars(defaults)
        return Namespace(**settings)
    return defaults


def _turns_off_a_default(saved: Namespace, defaults: Namespace, settings: Iterable[str]) -> bool:
    """Whether any of the settings is on by default, and was saved as off."""
    return any(
        getattr(defaults, setting, None) is True and getattr(saved, setting, None) is False
        for setting in settings
    )


def _format_flag(flag: str, value: object) -> list[str]:
    """Write the words that give a flag this value. An unset or false one needs none."""
    if value is None or value is False:
        return []
    if value is True:
        return [flag]
    if isinstance(value, list):
        value = ",".join(str(item) for item in value)
    return [flag, str(value).replace(" ", "")]
