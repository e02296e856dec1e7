"""`align` on a folder in which training pairs have been dropped."""

import pytest

from fairseq_ext.data.folder import DISTILLED, EXTRA, PreparedFolder
from tests.support import EOS, ext, ext_error, prepare, snapshot, write_lines

TRAINING_PAIRS = 520


def drop_all_but(folder, text, tmp_path, kept):
    translations = (text / "train.xx").read_text().splitlines()[:kept]
    translations += [""] * (TRAINING_PAIRS - kept)
    file = write_lines(tmp_path / "translations", translations)
    ext("distill", folder, "--from", file, "--max-dropped", 1)


@pytest.mark.parametrize("has_links", [False, True])
def test_nothing_is_written_if_every_training_pair_was_dropped(folder, text, tmp_path, has_links):
    drop_all_but(folder, text, tmp_path, kept=0)
    command = ["align", folder, "--aligner", "builtin"]
    if has_links:
        command += ["--from", write_lines(tmp_path / "links", ["0-0"] * TRAINING_PAIRS)]
    before = snapshot(folder)
    assert f"all 520 training pairs of {folder} were dropped" in ext_error(*command)
    assert snapshot(folder) == before
    ext(*command, "--targets", "references")


def test_references_that_pair_with_no_source_are_refused(tmp_path):
    ext(*prepare(tmp_path, ["the fox", ""], ["", "die Eule"]))
    message = ext_error("align", tmp_path / "out", "--aligner", "builtin")
    assert "all 2 training pairs" in message and "have an empty side" in message
    assert not (tmp_path / "out" / "parts").exists()


def test_one_training_pair_is_enough(folder, text, tmp_path, caplog):
    drop_all_but(folder, text, tmp_path, kept=1)
    ext("align", folder, "--aligner", "builtin")
    assert "519 pairs get no links" in caplog.text
    assert len(PreparedFolder(folder).fertilities("train", DISTILLED)) == TRAINING_PAIRS


def test_extra_pairs_are_enough(tmp_path):
    extra = write_lines(tmp_path / "extra", ["the owl"])
    ext(*prepare(tmp_path, ["the fox", "the owl met"], ["der Fuchs", "die Eule"]), "--extra", extra)
    folder = PreparedFolder(tmp_path / "out")
    folder.store_distilled("train", [[EOS], [EOS]], "a teacher")
    folder.store_distilled(EXTRA, [folder.targets("train", "references")[1]], "a teacher")
    ext("align", folder.path, "--aligner", "builtin")
    assert len(PreparedFolder(folder.path).fertilities(EXTRA, DISTILLED)) == 1
