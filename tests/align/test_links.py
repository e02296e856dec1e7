import numpy as np
import pytest

from fairseq_ext.align.links import count_fertilities
from fairseq_ext.data.folder import PreparedFolder
from tests.support import ext, ext_error, write_lines


@pytest.mark.parametrize(
    ("links", "length", "expected"),
    [
        ([0, 2, 2, 0], 4, [2, 0, 2, 0]),
        ([-1, 1, -1, -1, 2], 3, [0, 3, 2]),  # The unlinked follow their nearest neighbour.
        ([-1] * 4, 2, [2, 2]),
        ([2] * 120, 5, [0, 49, 49, 22, 0]),
        ([], 2, [0, 0]),
    ],
)
def test_fertilities(links, length, expected):
    assert count_fertilities(np.array(links, int), length).tolist() == expected


def test_fertilities_sum_to_the_target_length_wherever_they_can():
    rng = np.random.default_rng(0)
    for _ in range(300):
        source = rng.integers(1, 5)
        target = rng.integers(1, 150)
        counts = count_fertilities(rng.integers(-1, source, target), source)
        if target > 49 * source:
            assert counts is None
        else:
            assert counts.sum() == target and counts.max() <= 49 and len(counts) == source


@pytest.mark.parametrize(("split", "kind"), [("train", "distilled"), ("valid", "references")])
def test_stored_fertilities_fit_their_pairs(aligned, split, kind):
    folder = PreparedFolder(aligned)
    rows = folder.fertilities(split, kind)
    assert list(map(len, rows)) == list(map(len, folder.sources(split)))
    assert [int(row.sum()) for row in rows] == list(map(len, folder.targets(split, kind)))
    assert all(row[-1] == 1 for row in rows)


def test_links_from_elsewhere(folder, tmp_path):
    links = write_lines(tmp_path / "links", ["0-0 1-0 1-2"] * 520)
    ext("align", folder, "--from", links, "--aligner", "builtin")
    data = PreparedFolder(folder)
    lengths = map(len, data.targets("train", "references"))
    for row, length in zip(data.fertilities("train", "references"), lengths, strict=True):
        assert row[:2].tolist() == [2, length - 3]
    assert len(data.fertilities("valid", "references")) == 13


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["0-0"] * 519, "has 519 lines"),
        ([""] * 520, "blank for 520"),
        (["0-0", "0-99", *["0-0"] * 518], "line 2: link 0-99 does not fit"),
        (["0:0"] * 520, "not a link"),
    ],
)
def test_bad_links_are_refused(folder, tmp_path, lines, message):
    assert message in ext_error("align", folder, "--from", write_lines(tmp_path / "links", lines))
    assert not (folder / "parts").exists()
