import json
import shutil

import peft
import pytest
import torch
import transformers
from fairseq import checkpoint_utils

from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.model import load_checkpoint
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.ops import NO_TOKEN
from tests.chat import (
    NOT_LINEAR,
    SHAPES,
    TEMPLATE,
    import_chat,
    save_tiny,
    tiny_network,
    train_chat,
)
from tests.support import ext, ext_error, padded, random_rows, weights

ROWS = random_rows([12, 3, 8])
load = transformers.AutoModelForCausalLM.from_pretrained


@torch.no_grad()
def assert_same_logits(model, network):
    for left in (False, True):
        tokens = padded(ROWS, left, NO_TOKEN)
        for ours, given, row in zip(model(tokens)[0], tokens, ROWS, strict=True):
            theirs = network(torch.tensor([row])).logits[0]
            torch.testing.assert_close(ours[given != NO_TOKEN], theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", SHAPES)
def test_logits_equal_theirs(kind):
    decoder = HuggingFaceModel(tiny_network(kind))
    assert (decoder.plain_weight() is None) == (kind in NOT_LINEAR)
    assert_same_logits(decoder, tiny_network(kind))


@pytest.mark.parametrize(("kind", "rank"), [("llama", 0), ("qwen2", 2), ("gemma2", 2), ("gpt2", 2)])
def test_import_train_and_export(tmp_path, monkeypatch, kind, rank):
    monkeypatch.chdir(tmp_path)  # An adapter names its base from there.
    source = save_tiny(tmp_path / "source", kind)
    data = import_chat(source, tmp_path)
    assert ext("model-flags", data / "model.pt") == "--arch hf_causal_lm\n"
    (start,), _ = checkpoint_utils.load_model_ensemble([str(data / "model.pt")])
    assert_same_logits(start.eval(), load(source))

    flags = ["--lora-rank", rank, "--ul-joint", "--disable-validation"]
    path = train_chat(data, tmp_path / "run", *flags).path
    assert all(("lora_" in name) == bool(rank) for name in weights(path) if "." in name)
    model = load_checkpoint(path, ChatFolder(data))
    with pytest.raises(AssertionError):
        assert_same_logits(model, load(source))
    exports = {"merged": []}
    if rank:
        exports["adapter"] = ["--adapter"]
    for name, flags in exports.items():
        ext("export-hf", data, "--path", path, "--out", tmp_path / name, *flags)
        assert_same_logits(model, load(tmp_path / name))
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / name).chat_template == TEMPLATE
        assert transformers.GenerationConfig.from_pretrained(tmp_path / name).max_new_tokens == 77
    merged = load(tmp_path / "merged")
    is_tied = merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    assert is_tied == (kind != "qwen2")
    if rank:
        assert_same_logits(
            model, peft.PeftModel.from_pretrained(load(source), tmp_path / "adapter")
        )
        again = import_chat(tmp_path / "adapter", tmp_path / "again")
        assert_same_logits(load_checkpoint(again / "model.pt", ChatFolder(again)), merged)


def test_a_bare_adapter_has_the_tokenizer_and_the_ends_of_its_base(tmp_path):
    source = save_tiny(tmp_path / "source")
    bare = tmp_path / "bare"
    transformers.GenerationConfig(eos_token_id=[17, 18]).save_pretrained(source)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(load(source), settings).save_pretrained(bare)
    ours = Template.load(bare)
    theirs = Template.load(source)
    assert ours.tokenizer.chat_template == TEMPLATE
    assert ours.ends == theirs.ends and {17, 18} < {*ours.ends}
    assert ChatFolder(import_chat(bare, tmp_path)).template.ends == theirs.ends


def test_adapters_on_chosen_layers_and_their_flags(chat, tmp_path):
    flags = ["--lora-rank", "2", "--lora-modules", "q_proj,up_proj", "--lora-last-blocks", "1"]
    path = train_chat(chat, tmp_path, *flags, "--disable-validation").path
    assert ext("model-flags", path).split()[2:] == flags
    layers = {name.partition("layers.")[2].partition(".lora")[0] for name in weights(path)}
    assert layers == {"", "1.self_attn.q_proj", "1.mlp.up_proj"}


def test_half_precision_leaves_the_rotary_frequencies_alone():
    decoder = HuggingFaceModel(tiny_network())
    theirs = dict(tiny_network().named_buffers())
    assert next(decoder.half().parameters()).dtype == torch.float16 and theirs
    torch.testing.assert_close(dict(decoder.network.named_buffers()), theirs, atol=0, rtol=0)


def test_a_moved_folder_works_without_its_source_and_keeps_odd_settings(tmp_path):
    source = save_tiny(tmp_path / "source")
    (source / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    data = import_chat(source, tmp_path).rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "source")
    ext("export-hf", data, "--path", data / "model.pt", "--out", tmp_path / "out")
    assert_same_logits(HuggingFaceModel(load(tmp_path / "out")), tiny_network())
    assert load(tmp_path / "out").generation_config.temperature == 0.6


def test_remote_code_never_runs(chat, tiny_llama, tmp_path):
    assert not load_checkpoint(chat / "model.pt", ChatFolder(chat)).decoder.network.use_kernels
    source = shutil.copytree(tiny_llama, tmp_path / "source")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (source / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": names}))
    assert "custom code" in ext_error("import-hf", source, "--out", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_mistakes(chat, tiny_llama, tales, language_model, tmp_path):
    other = import_chat(save_tiny(tmp_path / "other", seed=1), tmp_path)
    out = ["--out", tmp_path / "out"]
    for data, path, flags, message in (
        (chat, other / "model.pt", [], "was not trained from the model in"),
        (chat, language_model, [], "which a chat folder cannot run"),
        (chat, chat / "model.pt", ["--adapter"], "has no adapter"),
        (tales, language_model, ["--adapter"], "is no chat folder"),
    ):
        assert message in ext_error("export-hf", data, "--path", path, *out, *flags)
    (other / "chat.json").write_text('{"format": 2}')
    assert "has format 2" in ext_error("export-hf", other, "--path", other / "model.pt", *out)

    headless = save_tiny(tmp_path / "headless", "qwen2")
    tiny_network("qwen2").model.save_pretrained(headless)
    assert "lacks lm_head.weight" in ext_error("import-hf", headless, *out)
    size = {"hidden_size": 12, "intermediate_size": 4, "vocab_size": 9, "initializer_range": 0.5}
    transformers.BertForMaskedLM(
        transformers.BertConfig(num_hidden_layers=1, **size)
    ).save_pretrained(headless)
    assert "sees later tokens" in ext_error("import-hf", headless, *out)
    (headless / "model.safetensors").write_bytes(b"cut short")
    assert "cannot load" in ext_error("import-hf", headless, *out)
    assert not (tmp_path / "out").exists()
