"""Small trained models and prepared folders, made once. Tests must not change them."""

import os
import shutil
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when transformers imports it.
# On AMD processors CTranslate2 would take oneDNN, whose int8 is coarser on those with only AVX2.
os.environ["CT2_USE_MKL"] = "1"

import transformers
from tokenizers import ByteLevelBPETokenizer

import fairseq_ext  # noqa: F401  # Before fairseq, which would set all logging to DEBUG.
from scripts.toy_corpus import write_corpora
from tests.chat import import_chat, save_tiny
from tests.shell import warm_shell, warm_up
from tests.support import LM, SPLITS, STUDENT, TEACHER, ext, stock, train

warm_up()


@pytest.fixture(scope="session")
def corpora():
    folder = os.environ.get("FAIRSEQ_EXT_CORPORA")
    if not folder:
        pytest.skip("FAIRSEQ_EXT_CORPORA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """520 training pairs, and 13 each for validation and test: no multiple of 8."""
    folder = tmp_path_factory.mktemp("text")
    write_corpora(folder, 520)
    return folder


@pytest.fixture(scope="session")
def prepared(text, tmp_path_factory):
    out = tmp_path_factory.mktemp("prepared")
    splits = []
    for split in SPLITS:
        splits += [f"--{split}", text / split]
    ext("prepare", "-s", "en", "-t", "xx", *splits, "--out", out, "--vocab-size", 300)
    return out


@pytest.fixture
def folder(prepared, tmp_path):
    """A copy of the prepared folder that a test may change."""
    return shutil.copytree(prepared, tmp_path / "prepared folder")


@pytest.fixture(scope="session")
def teacher(prepared, tmp_path_factory):
    out = tmp_path_factory.mktemp("teacher")
    flags = ["--share-all-embeddings", "--disable-validation", "--save-interval", 1000]
    return train(prepared, out, *TEACHER, *flags, updates=300).path


@pytest.fixture(scope="session")
def aligned(prepared, teacher, tmp_path_factory):
    out = shutil.copytree(prepared, tmp_path_factory.mktemp("aligned") / "data")
    ext("distill", out, "--teacher", teacher, "--cpu")
    ext("align", out, "--aligner", "builtin")
    return out


@pytest.fixture(scope="session")
def student(aligned, teacher, tmp_path_factory):
    flags = ["--teacher", teacher, "--disable-validation", "--save-interval", 1000]
    return train(aligned, tmp_path_factory.mktemp("student"), *STUDENT, *flags, updates=100).path


@pytest.fixture(scope="session")
def exported(aligned, teacher, student, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    flags = ["--fertility-decoding", "running", "--nat-extra-copies", 0.2, "--nat-remove-repeats"]
    ext("export", aligned, "--path", student, "--teacher", teacher, *flags, "--out", out)
    return out


@pytest.fixture(scope="session")
def tales(text, tmp_path_factory):
    out = tmp_path_factory.mktemp("tales")
    splits = []
    for split in SPLITS:
        splits += [f"--{split}pref", text / f"{split}.txt"]
    stock("preprocess", "--only-source", *splits, "--destdir", out)
    return out


@pytest.fixture(scope="session")
def language_model(tales, tmp_path_factory):
    flags = ["--tokens-per-sample", 60, "--disable-validation", "--save-interval", 1000]
    return train(tales, tmp_path_factory.mktemp("lm"), *LM, *flags, updates=150).path


@pytest.fixture(scope="session")
def tiny_gpt2(text, tmp_path_factory):
    """A random GPT-2 whose logits lie far below zero, as the real ones do."""
    folder = tmp_path_factory.mktemp("gpt2")
    subwords = ByteLevelBPETokenizer()
    subwords.train([str(text / "train.txt")], 300, special_tokens=["<|endoftext|>"])
    subwords.save_model(str(folder))
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    size = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 400, "initializer_range": 0.7}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **size)
    )
    model.transformer.wte.weight.data[:, 0] = 1
    model.transformer.ln_f.bias.data[0] = -100
    model.transformer.ln_f.weight.data *= 2  # On a flat row, fairseq's added symbols take 1%.
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chat(tiny_llama, tmp_path_factory):
    """A chat folder whose prompts have answers."""
    return import_chat(tiny_llama, tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def shell():
    with warm_shell() as run:
        yield run
