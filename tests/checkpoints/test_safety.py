"""Checkpoints that carry code, are damaged, or hold NaN. A payload only makes a file."""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils

from fairseq_ext import InputError, Translator
from fairseq_ext.checkpoints.averaging import write_checkpoint
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.vocabularies import load_dictionary
from tests.support import LM, ext, ext_error, stock, train, weights

UNSAFE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
KEY = "decoder.layers.0.fc1.weight"


class _Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def changed(tmp_path):
    def changed(path, settings=(), model=(), name="bad.pt", **more):
        state = torch.load(path, weights_only=True) | more
        saved = state["cfg"]["model"]
        if not isinstance(saved, dict):
            saved = vars(saved)
        saved.update(settings)
        state["model"].update(model)
        torch.save(state, tmp_path / name)
        return tmp_path / name

    return changed


def build(path, prepared):
    words = load_dictionary(prepared / "dict.en.txt")
    return Checkpoint(path).build_model(words, words)


def test_our_commands_refuse_code_though_safe_loading_is_off(
    prepared, tales, teacher, language_model, changed, mark, tmp_path, monkeypatch
):
    sound = Checkpoint(changed(teacher))
    bad = changed(teacher, extra=_Payload(mark))
    monkeypatch.setenv(UNSAFE, "1")
    for command in (
        ["model-flags", bad],
        ["distill", prepared, "--teacher", bad],
        ["evaluate-lm", tales, "--path", language_model, "--judge", bad],
    ):
        assert "bad.pt was refused" in ext_error(*command)
    flags = [*LM, "--criterion", "unlikelihood_seq", "--ul-kl-weight", 1, "--ul-kl-model", bad]
    for use in (
        lambda: Translator(prepared, bad),
        lambda: train(tales, tmp_path / "run", *flags),
        lambda: write_checkpoint(sound, tmp_path / "out.pt"),  # Its file has changed since.
    ):
        with pytest.raises(InputError, match=r"bad\.pt was refused"):
            use()
    assert not mark.exists()


def test_fairseq_loads_code_only_at_the_user_s_word(teacher, changed, mark, monkeypatch):
    bad = changed(teacher, extra=_Payload(mark))
    with pytest.raises(pickle.UnpicklingError):
        checkpoint_utils.load_checkpoint_to_cpu(str(bad))
    with bad.open("rb") as stream, pytest.raises(pickle.UnpicklingError):
        checkpoint_utils.torch.load(stream, map_location="cpu", weights_only=False)  # As on main.
    assert not mark.exists()
    monkeypatch.setenv(UNSAFE, "1")
    checkpoint_utils.load_checkpoint_to_cpu(str(bad))
    assert mark.exists()


def test_a_checkpoint_that_another_names_runs_nothing(
    prepared, teacher, changed, mark, monkeypatch
):
    second = changed(teacher, name="second.pt", extra=_Payload(mark))
    settings = {
        "_name": "fconv_self_att",
        "pretrained": "True",
        "pretrained_checkpoint": str(second),
    }
    monkeypatch.setenv(UNSAFE, "1")
    with pytest.raises(pickle.UnpicklingError):
        build(changed(teacher, settings), prepared)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("key", "form"),
    [
        ("adaptive_softmax_cutoff", str),
        ("adaptive_input_cutoff", " {}".format),
        ("character_filters", str.encode),
        ("encoder_xformers_att_config", str),
        ("decoder", lambda code: {"xformers_att_config": code}),
        ("decoder_layers", str),  # For fconv.
        ("decoder_attention", repr),
        ("adaptive_softmax_cutoff", lambda _: "${model.elsewhere}"),
        ("activation_fn", lambda _: "${oc.env:HOME}"),
    ],
)
def test_code_in_a_setting_is_refused(prepared, teacher, changed, mark, key, form):
    bad = changed(teacher, {key: form(f"open({str(mark)!r}, 'w')")})
    for load in (build, lambda *_: checkpoint_utils.load_model_ensemble([str(bad)])):
        with pytest.raises(InputError, match=r"bad\.pt was refused: its setting '\w+' could run"):
            load(bad, prepared)
    assert not mark.exists()


def test_harmless_settings_pass_and_named_files_are_not_used(prepared, teacher, changed, mark):
    plugin = mark.with_name("plugin")
    plugin.mkdir()
    (plugin / "__init__.py").write_text(f"open({str(mark)!r}, 'w')")
    settings = {
        "user_dir": str(plugin),
        "encoder_embed_path": "absent.vec",
        "save_dir": "runs/model (copy)",
        "max_tokens_valid": "${dataset.max_tokens}",
        "character_filters": "[(1, 64)] * 2 + [(3, -1)]",
    }
    model = build(changed(teacher, settings), prepared)
    assert torch.equal(model.get_parameter(KEY), weights(teacher)[KEY]) and not mark.exists()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_weights_that_are_not_finite_are_named(teacher, changed, value, dtype):
    weight = weights(teacher)[KEY].to(dtype)
    weight[5, 7] = value
    message = ext_error("model-flags", changed(teacher, model={KEY: weight}))
    assert f"bad.pt has NaN or infinite values in {KEY}: its training diverged" in message


def test_idle_tensors_may_hold_anything(teacher, changed):
    idle = ["decoder.embed_positions._float_tensor", "encoder.layers.0.fc1_bias"]
    model = dict.fromkeys(idle, torch.tensor([torch.nan])) | {"empty": torch.empty(0)}
    assert ext("model-flags", changed(teacher, model=model)) == ext("model-flags", teacher)


def test_a_mean_that_overflows_is_not_written(teacher, changed, tmp_path):
    weight = weights(teacher)[KEY]
    out = tmp_path / "mean.pt"
    half = changed(teacher, model={KEY: weight.half()}, name="half.pt")
    large = changed(teacher, model={KEY: weight + 1e6})
    export = ["export", "--checkpoint", "--out", out, "--path"]
    assert f"the mean of {KEY} overflows" in ext_error(*export, half, large) and not out.exists()
    ext(*export, large, half)
    torch.testing.assert_close(weights(out)[KEY], weight + 5e5)


@pytest.mark.parametrize("place", ["weight", "settings", "attributes"])
def test_a_flipped_bit_is_found(prepared, teacher, tmp_path, place):
    content = bytearray(teacher.read_bytes())
    bad = tmp_path / "bad.pt"
    offset = {
        "weight": content.index(weights(teacher)[KEY].numpy().tobytes()),
        "settings": content.index(b"relu"),
        # In the list of records, where this bit marks one as a folder.
        "attributes": content.rindex(b"PK\x01\x02", 0, content.rindex(b"/data/1")) + 38,
    }
    content[offset[place]] ^= 0x10
    bad.write_bytes(content)
    message = "bad.pt is truncated or damaged: the record"
    assert message in ext_error("model-flags", bad)
    with pytest.raises(InputError, match=message):
        stock("generate", prepared, "--path", bad)


def test_a_file_without_checksums_loads(teacher, changed):
    torch.serialization.set_crc32_options(False)
    try:
        path = changed(teacher)
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip()
    assert torch.equal(Checkpoint(path).weights[KEY], weights(teacher)[KEY])
