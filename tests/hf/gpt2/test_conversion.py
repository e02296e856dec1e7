import math
import os

import pytest
import torch
import torch.nn.functional as F
import transformers
from fairseq import checkpoint_utils

from fairseq_ext.data.text_folder import TextFolder
from tests.support import ROOT, ext, ext_error, ext_json, train, write_lines
from tests.test_docs import blocks

LINES = ["The fox met a café owner , who said <unk> and <|endoftext|> twice .", "", "x </s> y"] * 4


def import_hf(name, tmp_path):
    file = write_lines(tmp_path / "text", LINES)
    splits = ["--train", file, "--valid", file, "--test", file]
    ext("import-hf", name, "--out", tmp_path / "data", *splits, "--running-text")
    return tmp_path / "data"


@torch.no_grad()
def assert_same_model(data, path, name):
    folder = TextFolder(data)
    stream = folder.stream("test")[:150]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    symbols = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    symbols[tokenizer.eos_token_id] = "</s>"
    places = torch.tensor([folder.dictionary.index(symbol) for symbol in symbols])
    ids = (stream[:, None] == places).byte().argmax(dim=1)
    assert "".join(f"{line}\n" for line in LINES).startswith(tokenizer.decode(ids).strip("\ufffd"))

    (model,), _ = checkpoint_utils.load_model_ensemble([str(path)])
    logits, _ = model.eval()(stream[None])
    ours = logits[0].log_softmax(dim=1)
    original = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    theirs = original(ids[None]).logits[0].log_softmax(dim=1)
    torch.testing.assert_close(ours[:, places], theirs, atol=1e-3, rtol=0)
    our_perplexity = math.exp(F.nll_loss(ours[:-1], stream[1:]))
    their_perplexity = math.exp(F.nll_loss(theirs[:-1], ids[1:]))
    assert our_perplexity == pytest.approx(their_perplexity, rel=1e-3)


def test_the_model_and_the_flag_decide_the_kind_of_folder(tiny_gpt2, tiny_llama, tmp_path):
    plain = write_lines(tmp_path / "plain.txt", ["Why, then?", "[1] Because."])
    records = write_lines(tmp_path / "records.txt", ['{"prompt": "Why?"}'])
    cases = [(plain, ["--running-text"], True), (records, ["--no-running-text"], False)]
    cases += [(plain, ["--no-running-text"], False), (records, ["--running-text"], True)]
    for number, (file, flags, is_running) in enumerate(cases):
        ext("import-hf", tiny_gpt2, "--train", file, "--out", tmp_path / str(number), *flags)
        assert (tmp_path / str(number) / "dict.txt").exists() == is_running
    flags = ["--train", plain, "--out", tmp_path / "llama", "--running-text"]
    assert "needs a GPT-2" in ext_error("import-hf", tiny_llama, *flags)


def test_import_fine_tune_evaluate_and_export(tiny_gpt2, tmp_path):
    data = import_hf(tiny_gpt2, tmp_path)
    start = data / "model.pt"
    assert_same_model(data, start, tiny_gpt2)

    flags = ["--task", "language_modeling", *ext("model-flags", start).split()]
    flags += ["--criterion", "unlikelihood_seq", "--tokens-per-sample", 60, "--ul-joint"]
    path = train(data, tmp_path / "run", *flags, "--finetune-from-model", start).path
    ext("export-hf", data, "--path", path, "--out", tmp_path / "back")
    assert_same_model(data, path, tmp_path / "back")

    table = ext_json(
        "evaluate-lm", data, "--path", start, "--judge", tiny_gpt2, "--prefixes", 2, "--cpu"
    )
    assert table["prefixes"][0].startswith("The fox met a café")
    assert all(row["judge-ppl"] > 1 for row in table["rows"])
    assert table["rows"][0]["word-uniq-seq"] == len(
        {word for text in table["rows"][0]["continuations"] for word in text.split()}
    )


@pytest.mark.skipif(not os.environ.get("FAIRSEQ_EXT_HUB"), reason="FAIRSEQ_EXT_HUB is not set")
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_real_models(name, tmp_path):
    data = import_hf(name, tmp_path)
    assert_same_model(data, data / "model.pt", name)


def test_the_training_loop_in_the_docs(tiny_gpt2, text):
    (code,) = blocks(ROOT / "docs" / "python.md", "python", "The losses in your own loop")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_gpt2)
    ids = transformers.AutoTokenizer.from_pretrained(tiny_gpt2).encode(
        (text / "test.txt").read_text()
    )
    torch.manual_seed(0)
    names = {"model": model, "batches": [torch.tensor(ids[:120]).view(2, 60)] * 4}
    before = model.eval()(names["batches"][0], labels=names["batches"][0]).loss
    exec(code, names)
    assert names["repeats"].any()
    assert model.eval()(names["batches"][0], labels=names["batches"][0]).loss < before


def test_mistakes(tales, language_model, tmp_path):
    out = ["--out", tmp_path / "out"]
    assert "cannot load" in ext_error("import-hf", tales, *out)
    assert "no tokenizer" in ext_error("export-hf", tales, "--path", language_model, *out)
    assert not list(tmp_path.iterdir())
