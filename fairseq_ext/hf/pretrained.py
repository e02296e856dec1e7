"""Loading from the Hugging Face hub, or from a folder in its format. Remote code never runs."""

from pathlib import Path
from typing import Any

import torch

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import TOLERANCES, difference
from fairseq_ext.hf.adapter_base import adapted_from


def _load(loader: str, name: str | Path, **settings: Any) -> Any:
    if str(name).startswith(("/", "./", "../")) and not Path(name).exists():
        raise InputError(f"cannot load '{name}' as a Hugging Face model: there is no such folder")
    load = getattr(require("transformers", "hf"), loader).from_pretrained
    try:
        return load(str(name), trust_remote_code=False, **settings)
    except (OSError, ValueError, RuntimeError, require("safetensors").SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load '{name}' as a Hugging Face model: {cause}") from None


def load_config(name: str | Path) -> Any:
    return load_config(base) if (base := adapted_from(name)) else _load("AutoConfig", name)


def load_settings(name: str | Path, config: Any) -> Any:
    """The generation config. Older models have its settings in their `config`."""
    kind = require("transformers", "hf").GenerationConfig
    try:
        return kind.from_pretrained(_holder(name, "generation_config.json"))
    except OSError:
        return kind.from_model_config(config)


def _holder(name: str | Path, pattern: str) -> str | Path:
    """The model that has such a file. peft saves an adapter without those of its base."""
    base = adapted_from(name)
    return _holder(base, pattern) if base and not any(Path(name).glob(pattern)) else name


def load_tokenizer(name: str | Path) -> Any:
    try:
        return _load("AutoTokenizer", _holder(name, "tokenizer*"))
    except (TypeError, AssertionError):  # Some tokenizers are built before their files are sought.
        raise InputError(f"'{name}' lacks its tokenizer's files; save those with it") from None


def load_model(name: str | Path, dtype: torch.dtype | str = torch.float32) -> Any:
    """A frozen causal language model. With `auto` it keeps the precision that it was saved in."""
    if base := adapted_from(name):
        return _merged(load_model(base), name)
    return _load_whole(_loader(load_config(name), name), name, dtype, "causal language model")


def is_translator(config: Any) -> bool:
    """Whether the model has an encoder for text, and a decoder."""
    kinds = require("transformers", "hf").MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return getattr(config, "is_encoder_decoder", False) and type(config) in kinds


def load_encoder_decoder(name: str | Path) -> Any:
    """A frozen translator, in single precision."""
    if base := adapted_from(name):
        return _merged(load_encoder_decoder(base), name)
    return _load_whole("AutoModelForSeq2SeqLM", name, torch.float32, "translator")


def _merged(base: Any, adapter: str | Path) -> Any:
    adapted = require("peft", "hf").PeftModel.from_pretrained(base, str(adapter))
    return adapted.merge_and_unload().eval().requires_grad_(False)


def _load_whole(loader: str, name: str | Path, dtype: torch.dtype | str, kind: str) -> Any:
    if getattr(load_config(name), "quantization_config", None):
        raise InputError(f"'{name}' is quantised; give the model that it was made from")
    # By default, a model on a GPU may fetch kernels from the hub, which are remote code too.
    model, report = _load(loader, name, dtype=dtype, use_kernels=False, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"'{name}' is no whole {kind}: it lacks {missing[0]}")
    return model.eval().requires_grad_(False)


def check_decoder_only(config: Any, name: str | Path) -> None:
    """Refuse a model that its config shows to be no causal language model."""
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"'{name}' has an encoder, which a causal language model would lose; give a model that "
            "has only a decoder"
        )
    library = require("transformers", "hf")
    writers = library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not any(type(config) in kinds for kinds in writers):
        raise InputError(f"'{name}' is a {config.model_type} model, not a causal language model")


def _loader(config: Any, name: str | Path) -> str:
    """A model that also reads images is loaded whole, so that its layers keep their names."""
    check_decoder_only(config, name)
    kinds = require("transformers", "hf").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_whole = type(config) in kinds and kinds[type(config)].__name__ in (
        config.architectures or ()
    )
    return "AutoModelForImageTextToText" if is_whole else "AutoModelForCausalLM"


@torch.no_grad()
@without_cudnn_attention()
def check_causal(model: Any, name: str) -> None:
    """`transformers` also loads encoders such as BERT as causal models, though they look ahead."""
    logits = model(input_ids=torch.tensor([[3, 4, 5], [3, 6, 7]]), return_dict=True).logits
    if difference(*logits[:, 0]) > TOLERANCES.get(logits.dtype, 1e-6):
        raise InputError(f"'{name}' sees later tokens, so it is no causal language model")


def save_model(model: Any, folder: Path, **options: Any) -> None:
    """`transformers` loads some generation settings that it refuses to save, so they go apart."""
    owner = model.get_base_model() if hasattr(model, "get_base_model") else model
    settings = owner.generation_config
    owner.generation_config = type(settings)()
    try:
        model.save_pretrained(folder, **options)
    finally:
        owner.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")


def load_pretrained(name: str) -> tuple[Any, Any]:
    """A frozen causal language model in single precision, and its tokenizer."""
    return load_model(name), load_tokenizer(name)


def is_checkpoint(name: str | Path) -> bool:
    """Whether a model's name means a fairseq checkpoint, and not a Hugging Face model."""
    return Path(name).is_file() or str(name).endswith(".pt")
