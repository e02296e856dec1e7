"""Source text without references: from `prepare` to training, and out again as a `data-bin`."""

import shutil

import pytest

from fairseq_ext import InputError
from fairseq_ext.data.folder import EXTRA, PreparedFolder
from tests.support import EOS, STUDENT, TEACHER, ext, ext_error, snapshot, train, write_lines


def rows(dataset):
    return [dataset[i].tolist() for i in range(len(dataset))]


def prepare(text, out, extra):
    command = ["prepare", "-s", "en", "-t", "xx", "--vocab-size", 300]
    for split in ("train", "valid", "test"):
        command += [f"--{split}", text / split]
    return [*command, "--out", out, "--extra", extra]


@pytest.fixture(scope="module")
def extended(text, tmp_path_factory):
    """The extra text is a blank line and then the first 30 training sources."""
    place = tmp_path_factory.mktemp("extended")
    lines = ["", *(text / "train.en").read_text().splitlines()[:30], "", ""]
    ext(*prepare(text, place / "data", write_lines(place / "more", lines)))
    return place / "data"


@pytest.fixture
def folder(extended, tmp_path):
    return shutil.copytree(extended, tmp_path / "data")


def test_the_rest_of_the_folder_is_as_without_it(extended, prepared):
    ours = snapshot(extended)
    theirs = snapshot(prepared)
    assert {name: ours.pop(name) for name in theirs} == theirs
    assert sorted(map(str, ours)) == [f"{EXTRA}.en-xx.en.{end}" for end in ("bin", "idx")]


def test_it_is_distilled_aligned_trained_on_and_exported(folder, teacher, aligned, tmp_path):
    ext("distill", folder, "--teacher", teacher, "--cpu")
    ext("align", folder, "--aligner", "builtin")
    ours = PreparedFolder(folder)
    usual = rows(PreparedFolder(aligned).targets("train", "distilled"))
    assert rows(ours.targets(EXTRA, "distilled")) == [[EOS], *usual[:30]]
    extra_fertilities = rows(ours.fertilities(EXTRA, "distilled"))
    train_fertilities = rows(ours.fertilities("train", "distilled"))
    assert extra_fertilities[1:] == train_fertilities[:30]

    def pairs(data, *flags):
        epoch = ["--max-epoch", 1, "--max-tokens", 99999, "--no-save", "--disable-validation"]
        return train(data, tmp_path / "run", *flags, *epoch).train[0]["bsz"]

    kept = [row for row in usual + usual[:30] if row != [EOS]]  # The teacher loops now and then.
    assert len(kept) > 540
    assert pairs(folder, *STUDENT, "--required-batch-size-multiple", 1) == len(kept)
    ext("align", folder, "--aligner", "builtin", "--targets", "references")
    assert (
        pairs(folder, *STUDENT, "--train-targets", "references") == pairs(folder, *TEACHER) == 520
    )

    ext("export-data", folder, "--out", tmp_path / "plain")
    plain = PreparedFolder(tmp_path / "plain")
    assert rows(plain.targets("train", "references")) == kept
    sources = rows(ours.sources("train"))
    both = zip(sources + sources[:30], usual + usual[:30], strict=True)
    assert rows(plain.sources("train")) == [source for source, target in both if target != [EOS]]
    assert plain.splits() == ["test", "train", "valid"]
    assert plain.original_references("test") == ours.original_references("test")
    assert pairs(plain.path, *TEACHER, "--required-batch-size-multiple", 1) == len(kept)
    assert "already exists" in ext_error("export-data", folder, "--out", plain.path)


def test_ready_translations_must_cover_both_texts(folder, prepared, text, tmp_path):
    command = ["distill", folder, "--from", text / "train.xx"]
    before = snapshot(folder)
    lines = ["", *(text / "train.xx").read_text().splitlines()[:30]]
    assert "--extra-from" in ext_error(*command)
    short = write_lines(tmp_path / "short", lines[:-1])
    assert "has 30 lines but the train_extra split has 31" in ext_error(
        *command, "--extra-from", short
    )
    assert "prepare --extra" in ext_error("distill", prepared, *command[2:], "--extra-from", short)
    assert "fairseq-ext distill" in ext_error("export-data", folder, "--out", tmp_path / "plain")
    assert snapshot(folder) == before and not (tmp_path / "plain").exists()

    ext(*command, "--extra-from", write_lines(tmp_path / "whole", lines))
    ours = PreparedFolder(folder)
    assert (
        rows(ours.targets(EXTRA, "distilled"))[1:] == rows(ours.targets("train", "references"))[:30]
    )


def test_training_does_not_go_on_without_it_in_silence(folder, aligned, tmp_path):
    shutil.copytree(aligned, folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match=f"no {EXTRA}.en-xx.distilled; run `fairseq-ext distill"):
        train(folder, tmp_path, *STUDENT)


def test_held_out_sentences_are_dropped_and_an_empty_file_is_refused(text, tmp_path, caplog):
    caplog.set_level("INFO")
    lines = ["the fox .", (text / "test.en").read_text().splitlines()[3].upper()]
    assert "is empty" in ext_error(
        *prepare(text, tmp_path / "data", write_lines(tmp_path / "e", [""]))
    )
    ext(*prepare(text, tmp_path / "data", write_lines(tmp_path / "more", lines)))
    assert "dropped 1 validation or test sources" in caplog.text
    assert (PreparedFolder(tmp_path / "data").sources(EXTRA).sizes > 1).tolist() == [True, False]
