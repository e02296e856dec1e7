"""From a Hugging Face GPT-2 to a stock fairseq language model with its data, and back."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import torch
from fairseq import models
from fairseq.data import Dictionary
from fairseq.models.transformer import TransformerDecoderBase
from fairseq.models.transformer_lm import TransformerLanguageModel
from omegaconf import DictConfig
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.checkpoints.untrained import training_config, write_start
from fairseq_ext.data.storage import write_rows
from fairseq_ext.data.text_folder import TOKENIZER, TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.staging import explain_write_errors, new_folder
from fairseq_ext.files.text import LineCount, read_lines
from fairseq_ext.hf.gpt2 import weights as gpt2
from fairseq_ext.hf.model_files import copy_side_files, set_precision
from fairseq_ext.hf.pretrained import Config, HfTokenizer, Network, load_config, load_pretrained
from fairseq_ext.hf.weights import round_at_random

logger = logging.getLogger(__name__)

_LINES_PER_BATCH = 1000


def import_model(name: str, texts: dict[str, Path], out: Path) -> None:
    """Write `model.pt`, the dictionary, the tokenizer and each split of `texts` to a new folder."""
    with new_folder(out) as draft:
        # Blank lines at the end of a file are left out.
        line_counts = {
            split: LineCount.of(read_lines(path)).filled for split, path in texts.items()
        }
        for split, path in texts.items():
            if line_counts[split] == 0:
                raise InputError(f"{path} is empty")

        network, tokenizer = load_pretrained(name)
        dictionary = Dictionary()
        for symbol in _token_symbols(tokenizer, dictionary):
            dictionary.add_symbol(symbol)
        dictionary.save(str(draft / "dict.txt"))
        cfg, model = as_stock_model(network, tokenizer, dictionary, out)
        with explain_write_errors(out):
            copy_side_files(name, draft / TOKENIZER)

        indices = _dictionary_indices(tokenizer, dictionary)
        for split, path in texts.items():
            lines = islice(read_lines(path), line_counts[split])
            progress = tqdm(lines, desc=split, total=line_counts[split], unit=" lines")
            write_rows(draft / split, _encode_lines(progress, tokenizer, indices), len(dictionary))
        with explain_write_errors(out):
            write_start(draft / "model.pt", cfg, model.state_dict())
    logger.info("wrote %s", out / "model.pt")


def as_stock_model(
    network: Network, tokenizer: HfTokenizer, dictionary: Dictionary, data: Path
) -> tuple[DictConfig, TransformerLanguageModel]:
    """Return the settings and the `transformer_lm` that equal a GPT-2, for the folder `data`."""
    config = network.config
    if len(tokenizer) != config.vocab_size:
        raise InputError(
            f"{network.name_or_path} has {config.vocab_size} embeddings, but its tokenizer "
            f"has {len(tokenizer)} tokens; resize the embeddings first"
        )
    cfg = training_config(data, ["--task", "language_modeling", *gpt2.fairseq_flags(config)])
    task = SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
    model = models.build_model(cfg.model, task)
    indices = _dictionary_indices(tokenizer, dictionary)
    gpt2_weights = network.transformer.state_dict()
    weights = gpt2.to_fairseq(gpt2_weights, config.n_layer, indices, len(dictionary))
    with torch.no_grad():
        for name, weight in weights.items():
            model.decoder.get_parameter(name).copy_(weight)
    return cfg, model


def export_model(folder: TextFolder, path: Path, out: Path, dtype: torch.dtype | None) -> None:
    """Write the checkpoint and the folder's tokenizer as a new Hugging Face model folder."""
    tokenizer = folder.tokenizer
    dictionary = folder.dictionary
    if tokenizer is None:
        raise InputError(f"{folder.path} has no tokenizer; give the folder that import-hf made")
    imported_files = folder.path / TOKENIZER
    with new_folder(out) as draft:
        decoder = Checkpoint(path).build_language_model(dictionary).decoder
        network = _as_gpt2(decoder, tokenizer, dictionary)
        imported_config = None
        if (imported_files / "config.json").is_file():
            imported_config = load_config(imported_files)
        precision = dtype or _precision_of(imported_config)
        for weight in network.parameters():
            weight.data = round_at_random(weight.data, precision)

        with explain_write_errors(out):
            network.save_pretrained(draft)
            own_config = (draft / "config.json").read_bytes()
            copy_side_files(imported_files, draft)
            if not _is_same_architecture(imported_config, network.config):
                # It is another model, which was only trained on this data.
                (draft / "config.json").write_bytes(own_config)
            set_precision(draft, dtype)
    logger.info("wrote %s", out)


def _as_gpt2(
    decoder: TransformerDecoderBase, tokenizer: HfTokenizer, dictionary: Dictionary
) -> Network:
    """Return the `GPT2LMHeadModel` that equals a stock decoder."""
    transformers = require("transformers", "hf")
    indices = _dictionary_indices(tokenizer, dictionary)
    config = transformers.GPT2Config(
        vocab_size=len(indices),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **gpt2.gpt2_settings(decoder),
    )
    weights = gpt2.to_gpt2(dict(decoder.named_parameters()), config.n_layer, indices)
    network = transformers.GPT2LMHeadModel(config)
    network.transformer.load_state_dict(weights)
    return network


def _precision_of(config: Config | None) -> torch.dtype:
    return getattr(config, "dtype", None) or torch.float32


def _is_same_architecture(imported: Config | None, exported: Config) -> bool:
    return imported is not None and gpt2.fairseq_flags(imported) == gpt2.fairseq_flags(exported)


def encode_text(folder: TextFolder, texts: list[str]) -> list[list[int]]:
    """Return the dictionary's indices for each text, as the folder's tokenizer cuts it.

    Without a tokenizer, each word is a symbol and each line feed is an end-of-sentence.
    """
    dictionary = folder.dictionary
    tokenizer = folder.tokenizer
    if tokenizer is None:
        return [_encode_words(text, dictionary) for text in texts]
    indices = _dictionary_indices(tokenizer, dictionary)
    rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return [indices[row].tolist() for row in rows]


def _encode_words(text: str, dictionary: Dictionary) -> list[int]:
    words = text.replace("\n", f" {dictionary.eos_word} ").split()
    return [dictionary.index(word) for word in words]


def _encode_lines(
    lines: Iterable[str], tokenizer: HfTokenizer, indices: Tensor
) -> Iterator[Tensor]:
    """Yield the dictionary's indices for each line.

    A line ends as GPT-2 knows it: with a line feed, not with end-of-text.
    """
    ended_lines = (f"{line}\n" for line in lines)
    while batch := list(islice(ended_lines, _LINES_PER_BATCH)):
        rows = tokenizer(batch, add_special_tokens=False, split_special_tokens=True, verbose=False)
        for row in rows["input_ids"]:
            yield indices[row]


def _token_symbols(tokenizer: HfTokenizer, dictionary: Dictionary) -> list[str]:
    """Return the dictionary's symbol for each token. End-of-text becomes end-of-sentence."""
    symbols = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    symbols[tokenizer.eos_token_id] = dictionary.eos_word
    has_duplicates = len(set(symbols)) < len(symbols)
    has_white_space = any(symbol.split() != [symbol] for symbol in symbols)
    if has_duplicates or has_white_space:
        raise InputError(
            "a fairseq dictionary cannot hold this tokenizer: a token holds white space, or "
            f"{dictionary.eos_word} is a token other than end-of-text"
        )
    return symbols


def _dictionary_indices(tokenizer: HfTokenizer, dictionary: Dictionary) -> Tensor:
    """Return each token's index in the dictionary, as a [tokenizer's vocabulary] tensor."""
    symbols = _token_symbols(tokenizer, dictionary)
    for symbol in symbols:
        if symbol not in dictionary:
            raise InputError(f"dict.txt lacks the tokenizer's '{symbol}'; run import-hf again")
    return torch.tensor([dictionary.index(symbol) for symbol in symbols])
