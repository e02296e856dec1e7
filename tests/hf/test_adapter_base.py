"""An exported adapter finds its base model, and names no folder of the machine that made it."""

import json
import shutil

import pytest
import torch
import transformers

from fairseq_ext import InputError
from fairseq_ext.hf.adapter_base import base_name
from fairseq_ext.hf.pretrained import load_model
from tests.chat import import_chat, save_tiny, train_chat
from tests.support import ext, snapshot


@pytest.fixture
def work(tiny_llama, tmp_path):
    """A folder with a chat folder `data`, and a checkpoint that was trained on it."""
    data = import_chat(tiny_llama, tmp_path / "work")
    train_chat(data, tmp_path / "work", "--lora-rank", 2, "--disable-validation")
    return tmp_path / "work"


def export(work, name, *flags):
    checkpoint = work / "checkpoint_last.pt"
    ext("export-hf", work / "data", "--path", checkpoint, "--out", work / name, *flags)
    return work / name


def logits(model):
    return model(torch.tensor([[5, 6, 7]])).logits


def test_no_export_holds_a_path_and_the_adapter_loads_after_a_move(work, tmp_path):
    merged = load_model(export(work, "merged"))
    export(work, "adapter", "--adapter")
    for name in ("merged", "adapter"):
        for file, content in snapshot(work / name).items():
            assert tmp_path.parent.name.encode() not in content, file
    moved = shutil.move(work, tmp_path / "moved")
    torch.testing.assert_close(logits(load_model(moved / "adapter")), logits(merged))

    shutil.rmtree(moved / "data")
    import_chat(save_tiny(tmp_path / "other", seed=1), moved)
    with pytest.raises(InputError, match=r"found no \./data/model"):
        load_model(moved / "adapter")


def test_transformers_loads_the_adapter_from_where_it_was_made(work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    merged = load_model(export(work, "merged"))
    config = json.loads((export(work, "adapter", "--adapter") / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "./work/data/model"
    adapted = transformers.AutoModelForCausalLM.from_pretrained("work/adapter")
    torch.testing.assert_close(logits(adapted), logits(merged), atol=1e-4, rtol=1e-4)
    renamed = work.rename(tmp_path / "renamed")
    torch.testing.assert_close(logits(load_model(renamed / "adapter")), logits(merged))


def test_a_model_of_the_hub_keeps_its_name(tmp_path):
    assert base_name("owner/model", tmp_path) == "owner/model"
