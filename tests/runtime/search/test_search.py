"""One-pass and noisy parallel decoding, on untrained models, whose fertilities vary widely."""

from itertools import groupby

import pytest
import torch
from fairseq.sequence_scorer import SequenceScorer

from fairseq_ext.errors import InputError
from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.engines.generator import StudentGenerator
from fairseq_ext.ops.fertility import RULES
from fairseq_ext.runtime.batching import translate_rows
from fairseq_ext.runtime.search.decoding import OPTIONS, Decoding
from tests.support import (
    EOS,
    PAD,
    STORED,
    STUDENT,
    TEACHER,
    batch,
    build,
    dictionary,
    padded,
    random_rows,
)

SOURCES = random_rows([6, 1, 4, 9, 0], end=[EOS])


def student(bias=None, *flags):
    model = build(*STUDENT, *flags)[0].eval()
    model.fertility_predictor.bias.data[3:] = -30
    if bias is not None:
        model.fertility_predictor.bias.data[bias] = 99
    return model


@pytest.fixture(scope="module")
def ranker():
    return build(*TEACHER, seed=1)[0].eval()


def npd(ranker, model, **options):
    search = Engines(model).search(Decoding(**{"npd_samples": 6} | options), ranker)
    return StudentGenerator(search, model.encoder.dictionary)


def one_pass(model, **options):
    return npd(None, model, npd_samples=0, **options)


def decode(generator, sources=SOURCES, left=True):
    return generator.generate(None, {"net_input": {"src_tokens": padded(sources, left)}})


def texts(found):
    return [[hypothesis["tokens"].tolist() for hypothesis in sentence] for sentence in found]


@pytest.mark.parametrize(
    "flags", [[], ["--nat-rich-inputs", "--nat-spare-copies", 0.5, STORED], ["--nat-uniform-copy"]]
)
@pytest.mark.parametrize(
    "options",
    [
        *({"npd_samples": 0, "fertility_decoding": rule} for rule in RULES),
        {},
        {"npd_k_best": True, "nat_remove_repeats": True, "nat_extra_copies": 0.3},
    ],
)
def test_a_translation_depends_on_neither_batch_nor_padding(ranker, options, flags):
    generator = npd(ranker, student(None, *flags), **options)
    alone = [texts(decode(generator, [source]))[0] for source in SOURCES]
    assert texts(decode(generator)) == texts(decode(generator, left=False)) == alone
    assert texts(decode(generator, SOURCES[::-1])) == alone[::-1]
    for tokens in (tokens for sentence in alone for tokens in sentence):
        assert tokens[-1] == EOS and not {0, PAD, EOS} & {*tokens[:-1]}


def test_the_output_follows_the_fertilities():
    (found,), *_ = decode(one_pass(student(2)))
    assert found["alignment"] == [(j // 2, j) for j in range(12)]
    assert found["score"] == pytest.approx(found["positional_scores"].mean().item())


def test_all_zero_fertilities_still_give_an_output():
    found = decode(one_pass(student(0)))
    assert [len(best["tokens"]) for (best,) in found] == [2, 2, 2, 2, 1]
    assert all(best["positional_scores"].isfinite().all() for (best,) in found)


def test_the_output_stops_at_the_maximum_length(ranker):
    model = student(49, "--max-target-positions", 60)
    for generator in (one_pass(model), npd(ranker, model)):
        assert [len(found[0]) for found in texts(decode(generator))] == [60, 50, 60, 60, 1]


def test_npd_lists_distinct_candidates_with_the_stock_scores(ranker):
    model = student()
    plain = texts(decode(one_pass(model)))
    found = decode(npd(ranker, model))
    assert len(found[0]) > 3
    for source, hypotheses, (argmax,) in zip(SOURCES, found, plain, strict=True):
        (outputs,) = texts([hypotheses])
        assert argmax in outputs and len({*map(tuple, outputs)}) == len(outputs) <= 6
        sample = batch(outputs, [source] * len(outputs))
        stock = [
            h[0]["score"].item() for h in SequenceScorer(dictionary()).generate([ranker], sample)
        ]
        assert [h["score"] for h in hypotheses] == pytest.approx(stock, abs=1e-5)
        assert stock == sorted(stock, reverse=True)


def test_npd_in_micro_batches_gives_the_same_and_encodes_once(ranker):
    model = student()
    calls = []
    whole = texts(decode(npd(ranker, model)))
    with (
        model.encoder.register_forward_hook(lambda *_: calls.append("encoder")),
        model.decoder.register_forward_hook(lambda *_: calls.append("decoder")),
    ):
        decode(npd(ranker, model))
        assert calls == ["encoder", "decoder"]
        assert texts(decode(npd(ranker, model, npd_max_tokens=20))) == whole
    assert calls.count("encoder") == 2 and calls.count("decoder") > 4


def test_npd_follows_the_seed_and_the_length_penalty(ranker):
    model = student()
    assert texts(decode(npd(ranker, model, seed=2))) != texts(decode(npd(ranker, model)))
    for hypothesis in decode(npd(ranker, model, lenpen=0))[0]:
        assert hypothesis["score"] == pytest.approx(hypothesis["positional_scores"].sum().item())


def test_rows_keep_their_order_and_unusable_ones_their_place():
    model = student(None, "--max-source-positions", 8)
    generator = one_pass(model)
    rows = [one.tokens for one in translate_rows(Engines(model).search(Decoding()), SOURCES, 9)]
    assert rows == [*(texts(decode(generator, [s]))[0][0] for s in SOURCES[:3]), [EOS], [EOS]]


def test_removed_repeats_leave_the_scores_and_the_alignment():
    model = student(3)
    found = (decode(one_pass(model, nat_remove_repeats=r)) for r in (False, True))
    removed = 0
    for (plain,), (tidy,) in zip(*found, strict=True):
        tokens = plain["tokens"].tolist()
        kept = [next(run) for _, run in groupby(range(len(tokens)), tokens.__getitem__)]
        removed += len(tokens) - len(kept)
        assert torch.equal(tidy["tokens"], plain["tokens"][kept])
        assert torch.equal(tidy["positional_scores"], plain["positional_scores"][kept])
        assert tidy["alignment"] == [(old // 3, new) for new, old in enumerate(kept[:-1])]
    assert removed


def test_spare_copies_keep_to_the_maximum_length_and_leave_no_repeat():
    model = student(2, STORED, "--nat-spare-copies", 1, "--max-target-positions", 20)
    widths = []
    with model.decoder.register_forward_hook(lambda *call: widths.extend(call[2][1].sum(dim=1))):
        found = texts(decode(one_pass(model)))
    assert sorted(widths) == [1, 4, 13, 19, 20]
    assert all(row == [token for token, _ in groupby(row)] for (row,) in found)


def test_cold_samples_are_the_argmax_and_no_duplicate_is_decoded(ranker):
    model = student()
    decoded = []
    plain = texts(decode(one_pass(model)))
    with model.decoder.register_forward_hook(lambda _, args, __: decoded.append(len(args[1]))):
        assert texts(decode(npd(ranker, model, npd_temperature=1e-4))) == plain
    assert decoded == [len(SOURCES)]


def test_the_best_fertilities_need_no_seed(ranker):
    found = [texts(decode(npd(ranker, student(), npd_k_best=True, seed=seed))) for seed in (1, 2)]
    assert found[0] == found[1] and len(found[0][0]) > 3


def test_extra_copies_lengthen_the_output():
    generator = one_pass(student(1), nat_extra_copies=0.5)
    assert [len(found[0]) for found in texts(decode(generator))] == [10, 3, 7, 15, 1]
    for bad in (-0.1, 11, float("nan")):
        with pytest.raises(InputError, match="--nat-extra-copies must be between 0 and 10"):
            Decoding(nat_extra_copies=bad)


def test_extra_copies_add_to_the_spare_ones():
    more, fewer = (student(None, STORED, "--nat-spare-copies", spare) for spare in (0.75, 0.25))
    found = texts(decode(one_pass(fewer, nat_extra_copies=0.5)))
    assert found == texts(decode(one_pass(more))) != texts(decode(one_pass(fewer)))


def test_more_samples_than_are_drawn_at_once_keep_the_first(ranker):
    few, many = (texts(decode(npd(ranker, student(), npd_samples=n)))[3] for n in (17, 40))
    assert {*map(tuple, few)} < {*map(tuple, many)} and len(many) > 25


def test_the_flag_offers_every_rule():
    assert list(OPTIONS[0].metadata["choices"]) == ["auto", *RULES]
