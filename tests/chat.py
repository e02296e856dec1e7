"""Tiny random Hugging Face models with a chat template, and folders of prompts for them."""

import json
from functools import cache

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from tests.support import ext, train, write_lines

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
END_OF_TEXT = 0
END_OF_TURN = 2
_SIZE = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "max_position_embeddings": 400,
    "initializer_range": 0.3,
}
_GROUPED = _SIZE | {"num_key_value_heads": 2, "head_dim": 4}
SHAPES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "qwen2": _GROUPED | {"tie_word_embeddings": False},
    "qwen3": _GROUPED | {"tie_word_embeddings": True},
    "gemma2": _GROUPED | {"final_logit_softcapping": 30.0, "sliding_window": 5},
    "gemma3_text": _GROUPED | {"sliding_window": 5},
    "granite": _SIZE | {"logits_scaling": 4.0},
    "phi": _SIZE | {"hidden_size": 32},
    "gpt2": {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 400},
    "bloom": {"n_layer": 2, "hidden_size": 16, "n_head": 2, "initializer_range": 0.3},
    "openai-gpt": {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 400},
}
NOT_LINEAR = {"gemma2", "granite", "phi"}
PAIRS = [
    (f"Name {number} {thing}.\n\nThe {thing} of the north are all well known.", answer)
    for number in ("two", "three", "many")
    for thing, answer in (("birds", "Owl, jay"), ("rivers", "- Tay\n- Dee"), ("cafés", "None."))
]


@cache
def _pieces():
    pieces = ByteLevelBPETokenizer()
    texts = [*(text for pair in PAIRS for text in pair), "user assistant"] * 2
    pieces.train_from_iterator(texts, 320, special_tokens=["<|endoftext|>", "<|start|>", "<|end|>"])
    return pieces.to_str()


def tiny_tokenizer(template=TEMPLATE):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_pieces()),
        eos_token="<|endoftext|>",
        chat_template=template,
    )


def tiny_network(kind="llama", seed=0, **changes):
    """Its vocabulary is larger than the tokenizer's, as many real ones are."""
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "vocab_size": 324}
    config = transformers.AutoConfig.for_model(kind, **SHAPES[kind] | ids | changes)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_tiny(folder, kind="llama", template=TEMPLATE, **changes):
    network = tiny_network(kind, **changes)
    network.generation_config.max_new_tokens = 77
    network.save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder


def write_json(path, records):
    return write_lines(path, map(json.dumps, records))


def write_prompts(path, answers=True):
    return write_json(path, [{"prompt": p, "completion": a if answers else None} for p, a in PAIRS])


def import_chat(model, place, answers=True):
    file = write_prompts(place / "prompts.jsonl", answers)
    splits = [x for split in ("train", "valid", "test") for x in (f"--{split}", file)]
    ext("import-hf", model, "--out", place / "data", *splits)
    return place / "data"


CHAT = ["--task", "chat", "--arch", "hf_causal_lm", "--criterion", "unlikelihood_seq"]
CHAT += ["--ul-continuation-length", 16, "--ul-ngram", 2, "--batch-size", 3]
PLAIN = ["--quotations", 0, "--frames", 0, "--sampled-opening", 0]


def train_chat(data, out, *flags, **options):
    return train(data, out, *CHAT, "--finetune-from-model", data / "model.pt", *flags, **options)


@torch.no_grad()
def generate(network, prompt, length, **settings):
    """The answer of `transformers` itself."""
    found = network.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=length,
        pad_token_id=0,
        **{"eos_token_id": [END_OF_TURN, END_OF_TEXT]} | settings,
    )
    return found[0, len(prompt) :].tolist()
