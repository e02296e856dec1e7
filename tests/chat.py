"""Tiny random Hugging Face models with a chat template, and folders of prompts for them."""

import json
from functools import cache
from itertools import product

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
_ANSWERS = {"birds": "Owl, jay", "rivers": "- Tay\n- Dee", "cafés": "None."}
PAIRS = [
    (f"Name {number} {thing}.\n\nThe {thing} of the north are all well known.", _ANSWERS[thing])
    for number, thing in product(("two", "three", "many"), _ANSWERS)
]


@cache
def _tokenizer_json():
    texts = []
    for prompt, answer in PAIRS:
        texts += [prompt, answer]
    texts.append("user assistant")
    learner = ByteLevelBPETokenizer()
    # Only a pair that comes twice is merged.
    learner.train_from_iterator(
        texts * 2, vocab_size=320, special_tokens=["<|endoftext|>", "<|start|>", "<|end|>"]
    )
    return learner.to_str()


def tiny_tokenizer(template=TEMPLATE):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_tokenizer_json()),
        eos_token="<|endoftext|>",
        chat_template=template,
    )


def tiny_network(kind="llama", seed=0, **changes):
    """Make a random model whose vocabulary is larger than the tokenizer's, as many are."""
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "vocab_size": 324}
    settings = SHAPES[kind] | ids | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_tiny(folder, kind="llama", template=TEMPLATE, **changes):
    network = tiny_network(kind, **changes)
    network.generation_config.max_new_tokens = 77
    network.save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder


def write_json(path, records):
    return write_lines(path, [json.dumps(record) for record in records])


def write_prompts(path, answers=True):
    records = []
    for prompt, answer in PAIRS:
        records.append({"prompt": prompt, "completion": answer if answers else None})
    return write_json(path, records)


def import_chat(model, place, answers=True):
    file = write_prompts(place / "prompts.jsonl", answers)
    splits = ["--train", file, "--valid", file, "--test", file]
    ext("import-hf", model, "--out", place / "data", *splits)
    return place / "data"


CHAT = ["--task", "chat", "--arch", "hf_causal_lm", "--criterion", "unlikelihood_seq"]
CHAT += ["--ul-continuation-length", 16, "--ul-ngram", 2, "--batch-size", 3]
PLAIN = ["--quotations", 0, "--frames", 0, "--sampled-opening", 0]


def train_chat(data, out, *flags, **options):
    return train(data, out, *CHAT, "--finetune-from-model", data / "model.pt", *flags, **options)


@torch.no_grad()
def generate(network, prompt, length, **settings):
    """Return the answer of `transformers` itself."""
    settings.setdefault("eos_token_id", [END_OF_TURN, END_OF_TEXT])
    found = network.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=length,
        pad_token_id=0,
        **settings,
    )
    return found[0, len(prompt) :].tolist()
