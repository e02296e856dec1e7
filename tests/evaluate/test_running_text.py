"""`evaluate-lm` on a language model's running text."""

import math
import re
from html.parser import HTMLParser
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq_cli import eval_lm

from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.ops import seq_rep
from tests import twins
from tests.support import ADAPTIVE, EOS, LM, ext, ext_error, ext_json, stock, train, write_lines

SHORT = ["--prefix-length", 10, "--continuation-length", 20, "--cpu"]


def evaluate(data, path, *flags):
    return ext_json("evaluate-lm", data, "--path", path, *SHORT, *flags)


@pytest.fixture(scope="module")
def model(language_model):
    return checkpoint_utils.load_model_ensemble([str(language_model)])[0][0].eval()


@pytest.mark.parametrize(
    ("mode", "flags"),
    [
        ("none", []),
        ("eos", []),
        ("complete", [*ADAPTIVE, "--criterion", "unlikelihood_token"]),
        ("none", ["--add-bos-token"]),
    ],
)
def test_perplexity_equals_fairseq_eval_lm(tales, tmp_path, mode, flags):
    path = train(tales, tmp_path, *LM, *flags, "--tokens-per-sample", 300, updates=20).path
    same = ["--sample-break-mode", mode, "--tokens-per-sample", 300]
    found = []
    original = eval_lm.eval_lm

    def record(**arguments):
        found.append(original(**arguments))
        return found[0]

    with mock.patch.object(eval_lm, "eval_lm", record):
        bos = [flag for flag in flags if flag == "--add-bos-token"]
        stock("eval_lm", tales, "--path", path, "--batch-size", 2, *same, *bos)
    ours = evaluate(tales, path, *same)["rows"][1]["ppl"]
    assert ours == pytest.approx(float(found[0]["perplexity"]), rel=1e-4)


def test_next_token_figures_match_a_loop(tales, language_model, model):
    stream = TextFolder(tales).stream("test").tolist()
    cases = []
    for start in range(0, len(stream), 60):
        targets = stream[start : start + 60]
        inputs = [EOS, *stream][start : start + len(targets)]
        best = model(torch.tensor([inputs]))[0][0].argmax(dim=1).tolist()
        cases += [(inputs[: t + 1], targets[t], best[t]) for t in range(len(targets))]
    human, row = evaluate(tales, language_model)["rows"]
    assert row["acc"] == pytest.approx(np.mean([best == true for _, true, best in cases]))
    assert row["uniq"] == len({best for *_, best in cases})
    for n in (16, 32, 128, 512):
        repeats = [best in seen[-n:] for seen, _, best in cases]
        wrong_repeats = [best in seen[-n:] and best != true for seen, true, best in cases]
        true_repeats = [true in seen[-n:] for seen, true, _ in cases]
        assert row[f"rep/{n}"] == pytest.approx(np.mean(repeats))
        assert row[f"wrep/{n}"] == pytest.approx(np.mean(wrong_repeats))
        assert human[f"rep/{n}"] == pytest.approx(np.mean(true_repeats))


def test_continuation_figures_match_a_loop(tales, language_model, model):
    table = evaluate(tales, language_model, "--prefixes", 3, "--judge", language_model)
    stream = TextFolder(tales).stream("test").tolist()
    count = (len(stream) - 20) // 10
    starts = [10 * (i * count // 3) for i in range(3)]
    prefixes = [stream[start : start + 10] for start in starts]
    human = [stream[start + 10 : start + 30] for start in starts]
    greedy = [twins.beam_search(model, prefix, 20) for prefix in prefixes]
    for row, texts in zip(table["rows"], (human, greedy), strict=True):
        assert row["seq-rep-2"] == pytest.approx(seq_rep(texts, 2))
        assert row["uniq-seq"] == len({token for text in texts for token in text})
        log_probs = [
            twins.next_logits(model, prefix + text[:t])[text[t]].item()
            for prefix, text in zip(prefixes, texts, strict=True)
            for t in range(20)
        ]
        assert row["judge-ppl"] == pytest.approx(math.exp(-np.mean(log_probs)), rel=1e-4)
    assert table["rows"][0]["freq-jsd"] == pytest.approx(0, abs=1e-9)
    assert table["rows"][1]["freq-jsd"] > 0.01
    assert "prefixes:3|" in table["signature"]


def test_every_search_is_the_same_in_any_batches(tales, language_model):
    def rows_by_search(*flags):
        table = evaluate(tales, language_model, "--search", "all", "--prefixes", 4, *flags)
        return {row["search"]: row for row in table["rows"]}

    whole = rows_by_search()
    in_small_batches = rows_by_search("--max-tokens", 30)
    reseeded = rows_by_search("--seed", 2)
    assert len(whole) == 8 and whole["greedy+block:4"]["seq-rep-4"] == 0
    for name, row in whole.items():
        assert row["continuations"] == in_small_batches[name]["continuations"]
    assert whole["nucleus:0.9"]["continuations"] != reseeded["nucleus:0.9"]["continuations"]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_text_stays_text(tmp_path):
    text = write_lines(tmp_path / "text", ["<script> alert(1) </script> <unk> &amp; " * 9] * 3)
    splits = ["--trainpref", text, "--validpref", text, "--testpref", text]
    stock("preprocess", "--only-source", *splits, "--destdir", tmp_path / "data")
    path = train(tmp_path / "data", tmp_path, *LM, "--tokens-per-sample", 30).path
    path = path.rename(tmp_path / "<b>$x^$.pt")
    flags = ["--path", path, *SHORT, "--show", 1, "--html", tmp_path / "page.html"]
    assert "<script> alert(1)" in ext("evaluate-lm", tmp_path / "data", *flags)
    source = (tmp_path / "page.html").read_text()
    page = Page(source)
    assert {"table", "img", "mark"} <= page.tags and not {"script", "unk", "b"} & page.tags
    assert "<script> alert(1) </script> <unk> &amp;" in page.text and path.name in page.text
    assert re.findall(r'(?:src|href)="(.{5})', source) == ["data:"]


def test_mistakes(tales, prepared, language_model, teacher):
    for data, flags, message in (
        (prepared, [], "no stock Transformer for translation"),
        (tales / "absent", [], "has no dict.txt"),
        (tales, ["--split", "dev"], "no split named 'dev'"),
        (tales, ["--prefix-length", 9999], "fewer than a prefix"),
        (tales, ["--path", "absent.pt"], "no checkpoint at absent.pt"),
        (tales, ["--judge", teacher], "give a transformer_lm"),
    ):
        assert message in ext_error("evaluate-lm", data, "--path", language_model, *flags)
