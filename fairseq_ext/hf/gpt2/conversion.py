"""From a Hugging Face GPT-2 to a stock fairseq language model with its data, and back."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from fairseq import models
from fairseq.data import Dictionary
from fairseq.models.transformer_lm import TransformerLanguageModel
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.checkpoints.start import training_config, write_start
from fairseq_ext.data.storage import write_rows
from fairseq_ext.data.text_folder import TOKENIZER, TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.staging import new_folder, writing
from fairseq_ext.files.text import Extent, read_lines
from fairseq_ext.hf.gpt2 import weights as gpt2
from fairseq_ext.hf.model_files import copy_side_files, set_precision
from fairseq_ext.hf.pretrained import load_config, load_pretrained
from fairseq_ext.hf.weights import rounded_at_random

logger = logging.getLogger(__name__)


def import_model(name: str, texts: dict[str, Path], out: Path) -> None:
    """Write `model.pt`, the dictionary, the tokenizer and each split of `texts` to a new folder."""
    with new_folder(out) as draft:
        counts = {split: Extent.of(read_lines(path)).filled for split, path in texts.items()}
        if empty := [path for split, path in texts.items() if not counts[split]]:
            raise InputError(f"{empty[0]} is empty")
        source, tokenizer = load_pretrained(name)
        dictionary = Dictionary()
        for symbol in _symbols(tokenizer, dictionary):
            dictionary.add_symbol(symbol)
        dictionary.save(str(draft / "dict.txt"))
        cfg, model = as_stock_model(source, tokenizer, dictionary, out)
        with writing(out):
            copy_side_files(name, draft / TOKENIZER)
        places = _places(tokenizer, dictionary)
        for split, path in texts.items():
            lines = tqdm(
                islice(read_lines(path), counts[split]), split, counts[split], unit=" lines"
            )
            rows = _encode(lines, tokenizer, places)
            write_rows(draft / split, rows, len(dictionary))
        with writing(out):
            write_start(draft / "model.pt", cfg, model.state_dict())
    logger.info("wrote %s", out / "model.pt")


def as_stock_model(
    source: Any, tokenizer: Any, dictionary: Dictionary, data: Path
) -> tuple[Any, TransformerLanguageModel]:
    """The settings and the `transformer_lm` that equal a GPT-2, for the folder `data`."""
    if len(tokenizer) != source.config.vocab_size:
        raise InputError(
            f"{source.name_or_path} has {source.config.vocab_size} embeddings, but its tokenizer "
            f"has {len(tokenizer)} tokens; resize the embeddings first"
        )
    cfg = training_config(data, ["--task", "language_modeling", *gpt2.fairseq_flags(source.config)])
    task = SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
    model = models.build_model(cfg.model, task)
    places = _places(tokenizer, dictionary)
    weights = source.transformer.state_dict()
    weights = gpt2.to_fairseq(weights, source.config.n_layer, places, len(dictionary))
    with torch.no_grad():
        for key, value in weights.items():
            model.decoder.get_parameter(key).copy_(value)
    return cfg, model


def export_model(folder: TextFolder, path: Path, out: Path, dtype: torch.dtype | None) -> None:
    """Write the checkpoint and the folder's tokenizer as a new Hugging Face model folder."""
    tokenizer = folder.tokenizer
    dictionary = folder.dictionary
    if tokenizer is None:
        raise InputError(f"{folder.path} has no tokenizer; give the folder that import-hf made")
    transformers = require("transformers", "hf")
    with new_folder(out) as draft:
        decoder = Checkpoint(path).build_language_model(dictionary).decoder
        places = _places(tokenizer, dictionary)
        kept = folder.path / TOKENIZER
        settings = gpt2.gpt2_settings(decoder)
        ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        config = transformers.GPT2Config(vocab_size=len(places), **ends, **settings)
        original = load_config(kept) if (kept / "config.json").is_file() else None
        precision = dtype or getattr(original, "dtype", None) or torch.float32
        weights = gpt2.to_gpt2(dict(decoder.named_parameters()), config.n_layer, places)
        model = transformers.GPT2LMHeadModel(config)
        model.transformer.load_state_dict(weights)
        for weight in model.parameters():
            weight.data = rounded_at_random(weight.data, precision)
        with writing(out):
            model.save_pretrained(draft)
            ours = (draft / "config.json").read_bytes()
            copy_side_files(kept, draft)
            if original is None or gpt2.fairseq_flags(original) != gpt2.fairseq_flags(config):
                (draft / "config.json").write_bytes(ours)  # Another model, trained on this data.
            set_precision(draft, dtype)
    logger.info("wrote %s", out)


def encode_text(folder: TextFolder, texts: list[str]) -> list[list[int]]:
    """Through the folder's tokenizer; or without one, as its dictionary spells words."""
    dictionary = folder.dictionary
    tokenizer = folder.tokenizer
    if tokenizer is None:
        words = (text.replace("\n", f" {dictionary.eos_word} ").split() for text in texts)
        return [list(map(dictionary.index, text)) for text in words]
    places = _places(tokenizer, dictionary)
    rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return [places[row].tolist() for row in rows]


def _symbols(tokenizer: Any, dictionary: Dictionary) -> list[str]:
    """The dictionary's name for each token. End-of-text becomes fairseq's end-of-sentence."""
    symbols = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    symbols[tokenizer.eos_token_id] = dictionary.eos_word
    if len(set(symbols)) < len(symbols) or any(s.split() != [s] for s in symbols):
        raise InputError(
            "a fairseq dictionary cannot hold this tokenizer: a token holds white space, or "
            f"{dictionary.eos_word} is a token other than end-of-text"
        )
    return symbols


def _places(tokenizer: Any, dictionary: Dictionary) -> Tensor:
    """[tokenizer's vocabulary] each token's index in the dictionary."""
    symbols = _symbols(tokenizer, dictionary)
    if missing := [symbol for symbol in symbols if symbol not in dictionary]:
        raise InputError(f"dict.txt lacks the tokenizer's '{missing[0]}'; run import-hf again")
    return torch.tensor([dictionary.index(symbol) for symbol in symbols])


def _encode(text: Iterable[str], tokenizer: Any, places: Tensor) -> Iterator[Tensor]:
    """One row a line. A line ends as GPT-2 knows it: with a line feed, not with end-of-text."""
    lines = (f"{line}\n" for line in text)
    while batch := list(islice(lines, 1000)):
        rows = tokenizer(batch, add_special_tokens=False, split_special_tokens=True, verbose=False)
        yield from (places[row] for row in rows["input_ids"])
