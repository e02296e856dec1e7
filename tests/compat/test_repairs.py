import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils, options, utils
from fairseq.data import data_utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from tests.support import LM, PLUGIN, TEACHER, best_texts, stock, train, train_flags, weights

OTHER_BIN = os.environ.get("FAIRSEQ_EXT_OTHER_BIN")


@pytest.mark.parametrize("count", [0, 1, 5, 8, 13, 20, 64])
@pytest.mark.parametrize("limit", [{"max_sentences": 1}, {"max_sentences": 16}, {"max_tokens": 40}])
def test_no_sentence_is_dropped_from_the_batches(count, limit):
    order = np.random.default_rng(count).permutation(count)
    batches = data_utils.batch_by_size(order, lambda _: 3, required_batch_size_multiple=8, **limit)
    assert [i for batch in batches for i in batch] == order.tolist()
    assert all(len(b) <= limit.get("max_sentences", 13) for b in batches)


def test_a_stock_teacher_decodes_every_sentence(prepared, teacher):
    assert list(best_texts(stock("generate", prepared, "--path", teacher))) == list(range(13))


def test_moses_needs_no_languages_on_the_command_line(prepared, teacher):
    flags = [prepared, "--path", teacher, "--beam", 1, "--sacrebleu", "--tokenizer", "moses"]
    inferred = best_texts(stock("generate", *flags))
    assert len(inferred) == 13
    assert inferred == best_texts(stock("generate", *flags, "-s", "en", "-t", "xx"))


def test_the_sacrebleu_flag_scores_with_sacrebleu(prepared, teacher):
    def score(*flags):
        output = stock("generate", prepared, "--path", teacher, "--beam", 1, *flags)
        return output.partition("Generate test with beam=1: ")[2].splitlines()[0]

    assert score("--sacrebleu") == score("--scoring", "sacrebleu") != score()


def test_an_architecture_that_is_not_registered_is_named(prepared, teacher, tmp_path):
    state = torch.load(teacher, weights_only=True)
    state["cfg"]["model"]._name = "of_a_lab"
    torch.save(state, tmp_path / "lab.pt")
    with pytest.raises(ValueError, match=r"--arch of_a_lab, .* --user-dir"):
        stock("generate", prepared, "--path", tmp_path / "lab.pt")


def test_moses_takes_the_languages_of_the_folder(tmp_path):
    (tmp_path / "test.fr-de.fr.idx").touch()
    flags = [str(tmp_path), "--tokenizer", "moses"]
    args = options.parse_args_and_arch(options.get_generation_parser(), flags)
    cfg = convert_namespace_to_omegaconf(args)
    assert (cfg.tokenizer.source_lang, cfg.tokenizer.target_lang) == ("fr", "de")


def test_a_stock_teacher_trains_on_every_sentence_and_resumes_with_bleu(prepared, tmp_path):
    flags = [*TEACHER, "--eval-bleu", "--eval-bleu-args", '{"beam": 1, "max_len_b": 5}']
    first = train(prepared, tmp_path, *flags, "--max-epoch", 1, updates=1000)
    epoch = first.train[0]
    assert epoch["bsz"] * epoch["num_updates"] == pytest.approx(520, abs=1)
    assert first.valid[0]["bsz"] == (8 + 5) / 2
    second = train(prepared, tmp_path, *flags, "--max-epoch", 2, updates=1000)
    assert [log["num_updates"] for log in second.train] == [2 * epoch["num_updates"]]


def test_flags_that_need_names_that_numpy_removed(prepared, tales, tmp_path):
    assert train(prepared, tmp_path / "mt", *TEACHER, "--num-batch-buckets", 2).path.is_file()
    assert train(tales, tmp_path / "lm", *LM, "--sample-break-mode", "eos").path.is_file()


def test_a_full_disk_leaves_the_last_checkpoint_whole(tales, tmp_path, monkeypatch):
    def fill(_, target, **__):
        Path(target).write_bytes(b"")
        raise OSError(28, "No space left on device")

    path = train(tales, tmp_path, *LM).path
    before = path.read_bytes()
    monkeypatch.setattr("shutil.copyfile", fill)
    with pytest.raises(OSError, match="No space"):
        train(tales, tmp_path, *LM, "--save-interval-updates", 1, updates=3)
    assert path.read_bytes() == before and not list(tmp_path.glob("*.tmp"))


def test_the_weight_copies_of_fairseq_0_12_2_are_dropped(teacher, tmp_path):
    state = torch.load(teacher, weights_only=True)
    state["model"]["encoder.layers.0.fc1_weight"] = state["model"]["encoder.layers.0.fc1.weight"]
    torch.save(state, tmp_path / "old.pt")
    (model,), _ = checkpoint_utils.load_model_ensemble([str(tmp_path / "old.pt")])
    expected = weights(teacher)["encoder.layers.0.fc1.weight"]
    assert torch.equal(model.encoder.layers[0].fc1.weight, expected)


@pytest.mark.slow
def test_importing_the_plugin_leaves_logging_alone():
    code = "import logging, fairseq_ext, fairseq; print(logging.root.level, logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "30 []\n"


@pytest.mark.skipif(not OTHER_BIN, reason="FAIRSEQ_EXT_OTHER_BIN is not set")
def test_teachers_pass_between_two_builds_of_fairseq(prepared, teacher, tmp_path):
    def other(command, *arguments):
        line = [Path(OTHER_BIN, f"fairseq-{command}"), *arguments, "--user-dir", PLUGIN, "--cpu"]
        return subprocess.check_output([*map(str, line)], text=True)

    other("train", *train_flags(prepared, tmp_path, 30), *TEACHER)
    for path in (teacher, tmp_path / "checkpoint_last.pt"):
        flags = [prepared, "--path", path, "--beam", 1, "--max-len-b", 20]
        ours, theirs = (best_texts(run("generate", *flags)) for run in (stock, other))
        assert ours == theirs and len(ours) == 13


def test_swish_is_a_function():
    x = torch.linspace(-3, 3, 7)
    torch.testing.assert_close(utils.get_activation_fn("swish")(x), x * x.sigmoid())
