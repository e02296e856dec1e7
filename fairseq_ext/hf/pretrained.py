"""Loading from the Hugging Face hub, or from a folder in its format."""

from typing import Any

import torch

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require


def load_pretrained(name: str) -> tuple[Any, Any]:
    """A causal language model, frozen and in single precision, and its tokenizer."""
    transformers = require("transformers", "hf")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"cannot load '{name}' as a Hugging Face language model: {cause}"
        ) from None
    return model.eval().requires_grad_(False), tokenizer
