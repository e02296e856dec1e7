"""Parallel text that is out of order."""

import gzip
import re
import shutil

import numpy as np
import pytest

from fairseq_ext import InputError
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.order import check_corpus_order, check_output_order
from scripts.toy_corpus import write_corpora
from tests.support import ext, ext_error, stock, write_lines


def lengths(count):
    """Those of sentences and their translations, about as closely tied as in captions."""
    rng = np.random.default_rng(0)
    sources = rng.lognormal(4, 0.35, count)
    targets = sources * rng.lognormal(0.15, 0.16, count)
    return sources.astype(int) + 1, targets.astype(int) + 1


def shifted(lines, start, stop, offset=1):
    moved = np.array(lines)
    moved[start:stop] = np.roll(moved[start:stop], -offset)
    return moved


def named_lines(message):
    found = re.search(r"in lines (\d+) to (\d+)", str(message))
    return int(found[1]), int(found[2])


@pytest.mark.parametrize("offset", [1, -1, 2, -7])
def test_a_shifted_stretch_of_a_large_corpus_is_located(offset):
    sources, targets = lengths(200_000)
    with pytest.raises(InputError, match="lacks" if offset > 0 else "has gained") as error:
        check_corpus_order(sources, shifted(targets, 123_000, 123_300, offset), "text")
    assert named_lines(error.value) == pytest.approx((123_001, 123_300), abs=15)


def test_a_shift_too_far_to_trace_is_refused_but_summaries_are_not():
    sources, targets = lengths(4000)
    with pytest.raises(InputError, match=r"lines 2001 to .* do not follow"):
        check_corpus_order(sources, shifted(targets, 2000, 4000, 50), "text")
    check_corpus_order(15 * sources, shifted(targets, 0, 4000, 50), "text")


def test_noise_and_short_slips_are_no_reason_to_refuse(caplog):
    sources, targets = lengths(200_000)
    targets[::10] = targets[::10][::-1]
    targets[::97] = 0
    for start in range(1000, 200_000, 5000):
        targets = shifted(targets, start, start + 8)
    check_corpus_order(sources, targets, "text")
    assert not caplog.text
    check_corpus_order(sources, shifted(targets, 70_000, 70_075), "text")
    assert re.search(r"starting near line (6999|7000)\d", caplog.text)


def test_many_short_slips_are_refused():
    sources, targets = lengths(4000)
    for start in range(100, 4000, 300):
        targets = shifted(targets, start, start + 70)
    with pytest.raises(InputError, match="a line is out"):
        check_corpus_order(sources, targets, "text")


def assert_passes_in_any_order(sources, targets):
    keys = np.arange(len(sources)), sources, -targets, sources + targets, sources / (targets + 1)
    for key in keys:
        order = np.argsort(key, kind="stable")
        check_corpus_order(sources[order], targets[order], "text")
        check_output_order(sources[order], targets[order], None, "text")


def test_text_that_is_sorted_by_length_passes(caplog):
    assert_passes_in_any_order(*lengths(50_000))
    assert not caplog.text


@pytest.mark.parametrize(
    ("prefix", "lang"), [("multi30k/train", "de"), ("europarl/train", "fr"), ("wmt22/test", "de")]
)
def test_real_corpora_pass_until_they_are_shifted(corpora, prefix, lang):
    sides = []
    for side in "en", lang:
        path = corpora / "data" / f"{prefix}.{side}.gz"
        if not path.is_file():
            pytest.skip(f"there is no {path}")
        with gzip.open(path) as stream:
            sides.append(np.array([len(line.decode().strip()) for line in stream]))
    assert_passes_in_any_order(*sides)
    with pytest.raises(InputError) as error:
        check_corpus_order(sides[0], shifted(sides[1], 1000, 1200), "text")
    assert named_lines(error.value) == pytest.approx((1001, 1200), abs=15)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """2,000 pairs as `right`, and as `out` with the last 1,900 a line out."""
    place = tmp_path_factory.mktemp("corpus")
    write_corpora(place, 2000)
    targets = (place / "train.xx").read_text().splitlines()
    for name, lines in ("right", targets), ("out", shifted(targets, 100, 2000)):
        shutil.copy(place / "train.en", place / f"{name}.en")
        write_lines(place / f"{name}.xx", lines)
    return place


def assert_names_the_shift(message):
    assert named_lines(message) == pytest.approx((101, 2000), abs=10)
    assert "a line is out" in message and "--trust-order" in message


def prepare_command(corpus, prepared, out, bad_split):
    command = ["prepare", "-s", "en", "-t", "xx", "--out", out]
    command += ["--sentencepiece", prepared / "sentencepiece.model"]
    command += ["--dict", prepared / "dict.en.txt"]
    for split in "train", "valid", "test":
        command += [f"--{split}", corpus / ("out" if split == bad_split else "right")]
    return command


@pytest.mark.parametrize("split", ["train", "valid", "test"])
@pytest.mark.parametrize("flags", [[], ["--distilled"]])
def test_prepare_refuses_any_split_that_is_a_line_out(corpus, prepared, tmp_path, split, flags):
    message = ext_error(*prepare_command(corpus, prepared, tmp_path / "data", split), *flags)
    assert_names_the_shift(message)
    assert "out.xx" in message and not (tmp_path / "data").exists()


@pytest.mark.parametrize("split", ["train", "valid"])
def test_align_refuses_a_data_bin_that_is_a_line_out(corpus, tmp_path, split):
    prefixes = {"train": corpus / "right", "valid": corpus / "right", split: corpus / "out"}
    files = ["--trainpref", prefixes["train"], "--validpref", prefixes["valid"]]
    stock("preprocess", "-s", "en", "-t", "xx", *files, "--destdir", tmp_path)
    message = ext_error("align", tmp_path, "--aligner", "builtin")
    assert_names_the_shift(message)
    assert f"the {split} split" in message and not (tmp_path / "parts").exists()
    ext("align", tmp_path, "--aligner", "builtin", "--trust-order")
    assert len(PreparedFolder(tmp_path).fertilities("train", "references")) == 2000


def test_trust_is_kept_with_the_folder_and_not_extended_to_other_files(
    corpus, prepared, student, tmp_path
):
    data = tmp_path / "data"
    ext(*prepare_command(corpus, prepared, data, "valid"), "--trust-order")
    ext("align", data, "--aligner", "builtin")
    evaluate = ["evaluate-mt", data, "--path", student, "--cpu"]
    assert "BLEU" in ext(*evaluate, "--split", "valid")
    assert_names_the_shift(ext_error(*evaluate, "--references", corpus / "out.xx"))
    assert_names_the_shift(ext_error("distill", data, "--from", corpus / "out.xx"))
    ext("distill", data, "--from", corpus / "out.xx", "--trust-order")
    (data / "order-trusted").unlink()
    assert_names_the_shift(ext_error(*evaluate, "--split", "valid"))
    assert "BLEU" in ext(*evaluate, "--split", "valid", "--trust-order")
