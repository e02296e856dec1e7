import random
import sys
from collections import Counter

import pytest

from fairseq_ext.align import builtin
from fairseq_ext.align.corpus import Corpus
from fairseq_ext.files.text import read_lines
from fairseq_ext.tokenization.subwords import SentencePieces
from tests import twins
from tests.support import ext, ext_error, write_lines


@pytest.mark.parametrize("cells", [1 << 20, 10])
def test_the_builtin_aligner_matches_a_loop(monkeypatch, cells):
    monkeypatch.setattr(builtin, "_STACK_CELLS", cells)
    rng = random.Random(0)
    pairs = []
    for _ in range(60):
        source = rng.choices(range(12), k=rng.randint(1, 6))
        target = [word for word in source for _ in range(rng.choice([1, 1, 2]))]
        pairs.append((source, [*target[1:], rng.randrange(12)]))
    found = builtin.align(Corpus(pairs))
    for i, posteriors in enumerate(twins.align(pairs)):
        chosen = [shares[link] for link, shares in zip(found[i], posteriors, strict=True)]
        assert chosen == pytest.approx([max(shares) for shares in posteriors])


def test_the_builtin_aligner_agrees_with_fast_align_on_multi30k(corpora, tmp_path):
    subwords = SentencePieces(corpora / "models/multi30k/sentencepiece.model")
    data = corpora / "data/multi30k"
    sources = [subwords.cut(line) for line in read_lines(data / "train.en.gz")]
    targets = [subwords.cut(line) for line in read_lines(data / "train.de.gz")]
    pairs = (" ".join([*s, "|||", *t]) for s, t in zip(sources, targets, strict=True))
    ours = ext("align-text", write_lines(tmp_path / "pairs", pairs), "--aligner", "builtin")
    theirs = read_lines(data / "train.fast_align.gz")

    def fertilities(line):
        return Counter(int(link.split("-")[0]) for link in line.split())

    same = 0
    for source, our_line, their_line in zip(sources, ours.splitlines(), theirs, strict=True):
        our_counts = fertilities(our_line)
        their_counts = fertilities(their_line)
        same += sum(our_counts[i] == their_counts[i] for i in range(len(source)))
    assert same / sum(map(len, sources)) >= 0.95


PAIRS = ["a b ||| x y", "", "a |||", "||| x", "b a|||y x", "a ||| x"]


def test_empty_pairs_keep_their_lines(tmp_path):
    links = ext("align-text", write_lines(tmp_path / "pairs", PAIRS), "--aligner", "builtin")
    assert links.splitlines() == ["0-0 1-1", "", "", "", "0-0 1-1", "0-0"]


@pytest.mark.parametrize("line", ["a b", "a ||| b ||| c"])
def test_a_line_needs_one_separator(tmp_path, line):
    assert "line 2" in ext_error("align-text", write_lines(tmp_path / "pairs", ["a ||| b", line]))


def fake_binary(tmp_path, monkeypatch, body):
    program = write_lines(
        tmp_path / "a folder" / "fast_align",
        [
            f"#!{sys.executable}",
            "import sys",
            "assert sys.argv[3:] == ['-d', '-o', '-v', '-N']",
            "pairs = [line.split(' ||| ') for line in open(sys.argv[2])]",
            "assert all(source.split() and target.split() for source, target in pairs)",
            "links = [' '.join(f'0-{j}' for j in range(len(t.split()))) for _, t in pairs]",
            body,
        ],
    )
    program.chmod(0o755)
    monkeypatch.setenv("FAST_ALIGN", str(program))
    return write_lines(tmp_path / "pairs", PAIRS)


def test_the_binary_is_used_when_present(tmp_path, monkeypatch):
    pairs = fake_binary(tmp_path, monkeypatch, "print(*links, sep='\\n')")
    assert ext("align-text", pairs).splitlines() == ["0-0 0-1", "", "", "", "0-0 0-1", "0-0"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.exit('out of memory')", "status 1 (out of memory)"),
        ("print(links[0])", "1 lines for 3 pairs"),
        ("print('\\n' * 2)", "3 pairs blank"),
    ],
)
def test_a_failing_binary_stops_the_command(tmp_path, monkeypatch, body, message):
    assert message in ext_error("align-text", fake_binary(tmp_path, monkeypatch, body))


def test_a_missing_binary_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("FAST_ALIGN", raising=False)
    assert "--aligner builtin" in ext_error("align-text", "-", "--aligner", "fast_align")
