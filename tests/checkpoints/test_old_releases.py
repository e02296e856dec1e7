"""Today's models, saved in the way of old releases, must behave as they did before."""

import re
import shutil
import sys
from argparse import Namespace
from collections import OrderedDict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.folder import PreparedFolder
from tests.support import (
    ADAPTIVE,
    LM,
    best_texts,
    build,
    dictionary,
    ext,
    ext_error,
    ext_json,
    stock,
    train,
    weights,
)

METERS = {
    name: type(name, (), {"__module__": "fairseq.meters"})
    for name in ("AverageMeter", "StopwatchMeter", "TimeMeter")
}
TRAINING = {
    "criterion": "cross_entropy",
    "optimizer": "nag",
    "lr_scheduler": "fixed",
    "lr": [0.25],
    "min_lr": 1e-9,
    "max_sentences": None,
    "raw_text": False,
    "relu_dropout": 0.0,
    "dropout": 0.0,
}
SIZES = {"layers": 1, "embed_dim": 32, "ffn_embed_dim": 64, "attention_heads": 2}
DECODER = {f"decoder_{name}": size for name, size in SIZES.items()}
ENCODER = {f"encoder_{name}": size for name, size in SIZES.items()}
PRE_NORM_LM = [*LM, "--decoder-normalize-before"]  # Old releases had no other kind.
OLD_LM = DECODER | {
    "arch": "transformer_lm",
    "task": "language_modeling",
    "sample_break_mode": None,
    "tokens_per_sample": 60,
}


def old_weights(modern, decoder_version):
    """Joined attention weights, numbered norms, and an output layer that is a bare matrix."""
    old = OrderedDict(modern)
    for key in modern:
        if ".q_proj." in key:
            parts = [old.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            old[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        elif key.startswith("encoder.layers.") and "layer_norm" in key:
            number = 1 if "final" in key else 0
            old[re.sub(r"\w+_layer_norm", f"layer_norms.{number}", key)] = old.pop(key)
    output = old.pop("decoder.output_projection.weight", None)
    if output is not None and not torch.equal(output, old["decoder.embed_tokens.weight"]):
        old["decoder.embed_out"] = output
    old["decoder.embed_positions._float_tensor"] = torch.tensor([torch.nan])
    old["decoder.version"] = torch.tensor([float(decoder_version)])
    return old


def save_old(path, modern, settings, decoder_version=2):
    meters = OrderedDict((name, kind()) for name, kind in METERS.items())
    vars(meters["AverageMeter"]).update(val=torch.tensor(2.0), sum=4.0, count=2, avg=2.0)
    state = {
        "args": Namespace(**TRAINING | settings),
        "model": old_weights(modern, decoder_version),
        "optimizer_history": [{"criterion_name": "Old", "lr_scheduler_state": {"best": 3.0}}],
        "last_optimizer_state": OrderedDict(state=OrderedDict(), param_groups=[]),
        "extra_state": {"epoch": 3, "batch_offset": 0, "val_loss": 3.0, "train_meters": meters},
    }
    with mock.patch.dict(sys.modules, {"fairseq.meters": SimpleNamespace(**METERS)}):
        torch.save(state, path, _use_new_zipfile_serialization=False)
    return path


def assert_starts_a_run(data, old, modern, out, *flags):
    flags = [*flags, *ext("model-flags", old).split(), "--finetune-from-model", old, "--lr", 0]
    run = train(data, out, *flags, "--disable-validation", updates=1)
    torch.testing.assert_close(weights(run.path), weights(modern))


def test_an_old_teacher(prepared, teacher, tmp_path):
    settings = ENCODER | DECODER | {"arch": "transformer_wmt_en_de_big_t2t"}  # It has no task.
    settings |= {"data": [str(prepared)], "source_lang": "en", "target_lang": "xx"}
    settings |= {"left_pad_source": "True", "share_all_embeddings": True, "criterion": "a_fork_s"}
    old = save_old(tmp_path / "old.pt", weights(teacher), settings)
    slim = tmp_path / "slim.pt"
    ext("export", "--checkpoint", "--path", old, "--out", slim)

    flags = ["--beam", 1, "--max-len-b", 20]
    expected, *found = (
        best_texts(stock("generate", prepared, "--path", path, *flags))
        for path in (teacher, old, slim)
    )
    assert found == [expected, expected]

    def distilled(path):
        folder = shutil.copytree(prepared, tmp_path / path.stem)
        ext("distill", folder, "--teacher", path, "--beam", 1, "--cpu")
        return [row.tolist() for row in PreparedFolder(folder).targets("train", "distilled")]

    assert distilled(old) == distilled(teacher)
    assert_starts_a_run(prepared, old, teacher, tmp_path / "run")


def test_an_old_language_model(tales, tmp_path):
    flags = [*PRE_NORM_LM, "--tokens-per-sample", 60, "--disable-validation"]
    language_model = train(tales, tmp_path / "modern", *flags).path
    old = save_old(tmp_path / "old.pt", weights(language_model), OLD_LM, decoder_version=3)
    found, expected = (
        str(ext_json("evaluate-lm", tales, "--path", path, "--cpu")).replace(str(path), "")
        for path in (old, language_model)
    )
    assert found == expected
    flags = ["--task", "language_modeling", "--tokens-per-sample", 60]
    assert_starts_a_run(tales, old, language_model, tmp_path / "run", *flags)


@pytest.mark.parametrize("tied", [True, False])
def test_an_adaptive_model_in_the_style_of_wikitext_103(tmp_path, tied):
    """It has half weights, no final norm, and the old name for tying the projections."""
    flags = [*PRE_NORM_LM, *ADAPTIVE, "--adaptive-input", "--adaptive-input-cutoff", "8,12"]
    flags += ["--adaptive-input-factor", 2, "--tie-adaptive-weights", "--no-decoder-final-norm"]
    if tied:
        flags.append("--tie-adaptive-proj")
    modern, _ = build(*flags)
    modern.eval()
    halves = {name: weight.half() for name, weight in modern.state_dict().items()}
    modern.load_state_dict(halves)
    settings = OLD_LM | {"arch": "transformer_lm_wiki103", "no_tie_adaptive_proj": not tied}
    settings |= {"adaptive_input": True, "tie_adaptive_weights": True}
    for side in ("input", "softmax"):
        settings |= {f"adaptive_{side}_cutoff": "8,12", f"adaptive_{side}_factor": 2}
    old = save_old(tmp_path / "old.pt", halves, settings)

    checkpoint = Checkpoint(old)
    flags = ext("model-flags", old).split()
    assert "--add-bos-token" not in flags
    rebuilt = checkpoint.load_into(build(*LM[:2], *flags)[0])
    models = modern, Checkpoint(old).build_language_model(dictionary()), rebuilt
    tokens = torch.tensor([[2, 5, 9, 14]])
    expected, *found = (model.get_normalized_probs(model(tokens), True) for model in models)
    torch.testing.assert_close(found, [expected, expected])


@pytest.mark.parametrize("name", ["arch", "task"])
def test_a_name_from_a_fork_is_named(language_model, tmp_path, name):
    old = save_old(tmp_path / "old.pt", weights(language_model), OLD_LM | {name: "forked"})
    assert f"old.pt was trained with --{name} forked" in ext_error("model-flags", old)
