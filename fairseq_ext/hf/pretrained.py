"""Loading from the Hugging Face hub, or from a folder in its format. Remote code never runs."""

from pathlib import Path
from typing import Any

import torch

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import TOLERANCES, relative_difference
from fairseq_ext.hf.adapter_base import find_base_model
from fairseq_ext.ops.products import limit_kernel_cache

# The classes of `transformers` have no types that can be named without importing it.
Network = Any
"""A `PreTrainedModel`, or a `PeftModel` around one."""
Config = Any
"""A `PretrainedConfig`."""
HfTokenizer = Any
"""A `PreTrainedTokenizerBase`."""

_CAUSAL_TOLERANCE = 1e-6  # For a precision that `TOLERANCES` lacks.


def is_checkpoint(name: str | Path) -> bool:
    """Whether a model's name means a fairseq checkpoint, and not a Hugging Face model."""
    return Path(name).is_file() or str(name).endswith(".pt")


def first_line_of(error: Exception) -> str:
    """Return the start of a library's error, whose advice would not fit our commands."""
    return str(error).strip().partition("\n")[0]


def _from_pretrained(auto_class: str, name: str | Path, **settings: Any) -> Any:
    """Call `from_pretrained` of a class such as `AutoConfig`, and explain any failure in a line."""
    is_path = str(name).startswith(("/", "./", "../"))
    if is_path and not Path(name).exists():
        raise InputError(f"cannot load '{name}' as a Hugging Face model: there is no such folder")
    loader = getattr(require("transformers", "hf"), auto_class)
    try:
        return loader.from_pretrained(str(name), trust_remote_code=False, **settings)
    except (OSError, ValueError, RuntimeError, require("safetensors").SafetensorError) as error:
        cause = first_line_of(error)
        raise InputError(f"cannot load '{name}' as a Hugging Face model: {cause}") from None


def load_config(name: str | Path) -> Config:
    """Load a model's config. An adapter has that of its base."""
    base = find_base_model(name)
    if base is not None:
        return load_config(base)
    return _from_pretrained("AutoConfig", name)


def load_generation_config(name: str | Path, config: Config) -> Any:
    """Load a model's generation config. Older models have its settings in their `config`."""
    transformers = require("transformers", "hf")
    try:
        owner = _model_with_file(name, "generation_config.json")
        return transformers.GenerationConfig.from_pretrained(owner)
    except OSError:
        return transformers.GenerationConfig.from_model_config(config)


def load_tokenizer(name: str | Path) -> HfTokenizer:
    try:
        return _from_pretrained("AutoTokenizer", _model_with_file(name, "tokenizer*"))
    except (TypeError, AssertionError):  # Some tokenizers are built before their files are sought.
        raise InputError(f"'{name}' lacks its tokenizer's files; save those with it") from None


def _model_with_file(name: str | Path, pattern: str) -> str | Path:
    """Return the model itself, or its base if it is an adapter that has no such file.

    peft saves an adapter without the files of its base.
    """
    base = find_base_model(name)
    if base is None or any(Path(name).glob(pattern)):
        return name
    return _model_with_file(base, pattern)


def load_model(name: str | Path, dtype: torch.dtype | str = torch.float32) -> Network:
    """Load a frozen causal language model. With `auto` it keeps the precision of its files.

    An adapter is merged in single precision, whatever the `dtype`.
    """
    base = find_base_model(name)
    if base is not None:
        return _merge_adapter(load_model(base), name)
    limit_kernel_cache()
    config = load_config(name)
    check_decoder_only(config, name)
    # A model that also reads images is loaded whole, so that its layers keep their names.
    auto_class = "AutoModelForImageTextToText" if _reads_images(config) else "AutoModelForCausalLM"
    return _load_weights(auto_class, name, dtype, "causal language model")


def load_pretrained(name: str, dtype: torch.dtype = torch.float32) -> tuple[Network, HfTokenizer]:
    """Load a frozen causal language model, and its tokenizer."""
    return load_model(name, dtype), load_tokenizer(name)


def load_encoder_decoder(name: str | Path) -> Network:
    """Load a frozen translator, in single precision."""
    base = find_base_model(name)
    if base is not None:
        return _merge_adapter(load_encoder_decoder(base), name)
    return _load_weights("AutoModelForSeq2SeqLM", name, torch.float32, "translator")


def _merge_adapter(base: Network, adapter: str | Path) -> Network:
    adapted = require("peft", "hf").PeftModel.from_pretrained(base, str(adapter))
    merged = adapted.merge_and_unload()
    return merged.eval().requires_grad_(requires_grad=False)


def _load_weights(
    auto_class: str, name: str | Path, dtype: torch.dtype | str, description: str
) -> Network:
    """Load a frozen model, and refuse one that is quantised or lacks a weight."""
    if getattr(load_config(name), "quantization_config", None):
        raise InputError(f"'{name}' is quantised; give the model that it was made from")
    # By default, a model on a GPU may fetch kernels from the hub, which are remote code too.
    model, report = _from_pretrained(
        auto_class, name, dtype=dtype, use_kernels=False, output_loading_info=True
    )
    missing = report["missing_keys"]
    if missing:
        raise InputError(f"'{name}' is no whole {description}: it lacks {min(missing)}")
    return model.eval().requires_grad_(requires_grad=False)


def is_translator(config: Config) -> bool:
    """Whether the model has an encoder for text, and a decoder."""
    translators = require("transformers", "hf").MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return getattr(config, "is_encoder_decoder", False) and type(config) in translators


def _reads_images(config: Config) -> bool:
    """Whether a model was saved as one that writes text about images."""
    class_of_config = require("transformers", "hf").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in class_of_config:
        return False
    saved_as = config.architectures or ()
    return class_of_config[type(config)].__name__ in saved_as


def check_decoder_only(config: Config, name: str | Path) -> None:
    """Refuse a model that its config shows to be no causal language model."""
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"'{name}' has an encoder, which a causal language model would lose; give a model that "
            "has only a decoder"
        )
    transformers = require("transformers", "hf")
    text_models = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    vision_models = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in text_models and type(config) not in vision_models:
        raise InputError(f"'{name}' is a {config.model_type} model, not a causal language model")


@torch.no_grad()
@without_cudnn_attention()
def check_causal(model: Network, name: str) -> None:
    """Refuse a model whose logits depend on later tokens.

    `transformers` also loads encoders such as BERT as causal models, though they look ahead.
    """
    same_first_token = torch.tensor([[3, 4, 5], [3, 6, 7]])
    logits = model(input_ids=same_first_token, return_dict=True).logits
    gap = relative_difference(logits[0, 0], logits[1, 0])
    if gap > TOLERANCES.get(logits.dtype, _CAUSAL_TOLERANCE):
        raise InputError(f"'{name}' sees later tokens, so it is no causal language model")


def save_model(model: Network, folder: Path, **options: Any) -> None:
    """Call `save_pretrained`, but write the generation config apart.

    `transformers` loads some generation settings that it refuses to save.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    generation_config = base.generation_config
    base.generation_config = type(generation_config)()
    try:
        model.save_pretrained(folder, **options)
    finally:
        base.generation_config = generation_config
    generation_config.to_json_file(folder / "generation_config.json")
