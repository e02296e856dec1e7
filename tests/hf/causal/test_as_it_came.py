"""A Hugging Face model comes back as it came, but for what training changed."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.idle_parts import IdleParts
from fairseq_ext.hf.causal.model import load_checkpoint
from fairseq_ext.hf.model_files import fingerprint
from fairseq_ext.hf.weights import Rounding
from tests.chat import PLAIN, import_chat, save_tiny, tiny_network, tiny_tokenizer, train_chat
from tests.hf.causal.test_wrapping import assert_same_logits, load
from tests.support import ext, ext_error, snapshot, weights
from tests.unlikelihood.chat.test_chat import build

QUICK = [*PLAIN, "--ul-joint", "--disable-validation"]


def tensors(folder):
    found = {}
    for file in folder.glob("*.safetensors"):
        found |= load_file(file)
    return found


def other_files(folder):
    return {str(k): v for k, v in snapshot(folder).items() if "safetensors" not in k.name}


def export(data, path, out, *flags):
    ext("export-hf", data, "--path", path, "--out", out, *flags)
    return out


def test_precision_shards_and_every_other_file_are_kept(tmp_path):
    source = tmp_path / "source"
    tiny_network().bfloat16().save_pretrained(source, max_shard_size="9KB")
    tiny_tokenizer().save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    config = {k: v for k, v in config.items() if k not in ("rope_parameters", "dtype")}
    config |= {"rope_theta": 123.0, "torch_dtype": "bfloat16"}  # As transformers 4 wrote it.
    (source / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.model", "preprocessor_config.json", "LICENSE", "README.md"):
        (source / name).write_text("{}")
    before = other_files(source)
    (source / "secrets.jsonl").write_text("{}")

    data = import_chat(source, tmp_path)
    path = train_chat(data, tmp_path / "run", *QUICK, "--lora-rank", 2).path
    out = export(data, path, tmp_path / "out")
    assert other_files(out) == before and len(list(out.glob("*.safetensors"))) > 1
    old = tensors(source)
    new = tensors(out)
    assert {value.dtype for value in new.values()} == {torch.bfloat16} and {*new} == {*old}
    assert {name for name in old if not torch.equal(old[name], new[name])} == {
        name for name in old if "_proj" in name
    }
    wide = export(data, path, tmp_path / "wide", "--dtype", "float32")
    assert json.loads((wide / "config.json").read_text()) == config | {"torch_dtype": "float32"}
    assert_same_logits(load_checkpoint(path, ChatFolder(data)), load(wide))
    torch.testing.assert_close(new, tensors(wide), check_dtype=False, rtol=2**-7, atol=0)
    assert "LICENSE" in other_files(export(data, path, tmp_path / "adapter", "--adapter"))


@pytest.mark.parametrize("size", [1e-4, 1e-1])
def test_a_change_survives_the_rounding(size):
    torch.manual_seed(0)
    old = torch.randn(300, 300).bfloat16()
    change = size * torch.randn(300, 1) * torch.randn(300)
    new = old.float() + change

    def kept(rounded):
        return ((rounded.float() - old.float()) * change).sum() / change.square().sum()

    assert kept(Rounding().round(old, new, torch.bfloat16)) == pytest.approx(1, abs=0.1)
    is_nearest = torch.equal(Rounding().round(old, new, torch.bfloat16), new.bfloat16())
    assert is_nearest == (kept(new.bfloat16()) > 0.95) == (size == 1e-1)


def test_tensors_that_transformers_does_not_load_stay_and_a_tied_copy_follows(tmp_path):
    source = save_tiny(tmp_path / "source")
    old = tensors(source) | {"mtp.weight": torch.arange(3.0)}
    old["lm_head.weight"] = old["model.embed_tokens.weight"].clone()
    save_file(old, source / "model.safetensors", {"format": "pt"})
    data = import_chat(source, tmp_path)
    new = tensors(export(data, train_chat(data, tmp_path / "run", *QUICK).path, tmp_path / "out"))
    assert torch.equal(new["mtp.weight"], old["mtp.weight"])
    assert torch.equal(new["lm_head.weight"], new["model.embed_tokens.weight"])
    assert not torch.equal(new["lm_head.weight"], old["lm_head.weight"])


SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 32, "vocab_size": 324}
SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}


def save(network, folder):
    network.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def assert_all_that_trains_gets_a_gradient(data, rank):
    model, criterion, sample, _ = build(data, "--ul-seq-rate", 0, "--lora-rank", rank)
    criterion(model, sample)[0].backward()
    assert not [n for n, w in model.named_parameters() if w.requires_grad and w.grad is None]


def test_a_vision_model_keeps_its_class_and_its_adapter_fits_the_original(tmp_path):
    linear = {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
    linear |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    text = SIZE | linear | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 16, "patch_size": 2}
    )
    kind = transformers.Qwen3_5ForConditionalGeneration
    source = save(kind(config), tmp_path / "source")
    data = import_chat(source, tmp_path)
    for rank in (0, 2):
        assert_all_that_trains_gets_a_gradient(data, rank)
    path = train_chat(data, tmp_path / "run", *QUICK, "--lora-rank", 2).path
    model = load_checkpoint(path, ChatFolder(data))
    out = export(data, path, tmp_path / "out")
    assert other_files(out) == other_files(source) and {*tensors(out)} == {*tensors(source)}
    assert_same_logits(model, kind.from_pretrained(out))
    adapter = export(data, path, tmp_path / "adapter", "--adapter")
    assert_same_logits(model, peft.PeftModel.from_pretrained(kind.from_pretrained(source), adapter))

    with mock.patch.multiple(
        "fairseq_ext.hf.causal.model", FORMAT=1, find_idle_parts=lambda _: IdleParts(set(), set())
    ):  # As format 1 was written.
        start = import_chat(source, tmp_path / "old")
        old = train_chat(start, tmp_path / "old/run", *QUICK, "--lora-rank", 2, updates=1).path
    assert any("visual" in name for name in weights(old))
    train_chat(start, old.parent, *QUICK, "--lora-rank", 2)
    assert {*weights(old)} == {*weights(path)}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mamba", {}),
        (
            "falcon_h1",
            {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
        ),
    ],
)
def test_the_default_adapters_suit_mamba_layers(tmp_path, kind, changes):
    config = transformers.AutoConfig.for_model(kind, **SIZE | changes)
    source = save(transformers.AutoModelForCausalLM.from_config(config), tmp_path / "source")
    data = import_chat(source, tmp_path)
    assert_all_that_trains_gets_a_gradient(data, 2)
    path = train_chat(data, tmp_path / "run", *QUICK, "--lora-rank", 2, updates=1).path
    assert any("in_proj" in name for name in weights(path))
    assert_same_logits(
        load_checkpoint(path, ChatFolder(data)), load(export(data, path, tmp_path / "out"))
    )


@pytest.mark.parametrize("kind", ["marian", "whisper"])
def test_a_model_with_an_encoder_is_refused_for_chat(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / "source")
    (tmp_path / "prompts.txt").write_text("Why?")
    flags = ["--train", tmp_path / "prompts.txt", "--out", tmp_path / "out"]
    assert "has an encoder" in ext_error("import-hf", tmp_path / "source", *flags)


@pytest.mark.parametrize("fault", ["bit", "swap", "template", "config"])
def test_a_folder_whose_model_has_changed_is_refused(chat, tmp_path, fault):
    model = shutil.copytree(chat, tmp_path / "data") / "model"
    before = fingerprint(model)
    file = model / "model.safetensors"
    if fault == "bit":
        file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    elif fault == "swap":
        shutil.copy(save_tiny(tmp_path / "other", seed=1) / file.name, file)
    elif fault == "template":
        (model / "chat_template.jinja").unlink()
    else:
        (model / "config.json").write_text((model / "config.json").read_text().replace("400", "40"))
    flags = ["--path", chat / "model.pt", "--out", tmp_path / "out"]
    assert "imported; restore" in ext_error("export-hf", model.parent, *flags)
    assert fingerprint(model) != before and not (tmp_path / "out").exists()


def test_a_gpt2_that_trains_on_running_text_comes_back_alike(tiny_gpt2, tmp_path):
    source = shutil.copytree(tiny_gpt2, tmp_path / "source")
    load(source).bfloat16().save_pretrained(source)
    (source / "LICENSE").write_text("Free.")
    ext("import-hf", source, "--running-text", "--out", tmp_path / "data")
    out = export(tmp_path / "data", tmp_path / "data/model.pt", tmp_path / "out")
    assert other_files(out) == other_files(source)
    torch.testing.assert_close(tensors(out), tensors(source), rtol=0, atol=0)
