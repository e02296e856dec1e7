"""`--verify`, against fairseq's own search and scores."""

from unittest import mock

import numpy as np
import pytest
import torch

from fairseq_ext import InputError, Translator
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.engines.eager import EagerTeacher
from fairseq_ext.nat.engines.generator import BeamSearch
from fairseq_ext.nat.engines.stages import TeacherStages
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.runtime.batching import padded
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.search.hypothesis import Hypothesis
from fairseq_ext.runtime.search.verification import Verifier
from tests.nat.engines.test_engines import GUIDED, untrained
from tests.nat.engines.test_engines import student as random_student
from tests.support import (
    EOS,
    PAD,
    TEACHER,
    best_texts,
    dictionary,
    ext,
    ext_error,
    ext_json,
    lines_of,
    random_rows,
    stock,
)

SOURCES = random_rows([6, 1, 4, 9, 0, 3, 3, 12], end=[EOS])


def random_teacher(*flags):
    """It ends some sentences at once, and others not before its limit."""
    teacher = untrained(*TEACHER, "--decoder-layers", 2, *flags)
    teacher.decoder.output_projection.weight[EOS] *= 1.5
    return teacher


def verified(teacher, *flags, sources=SOURCES, **options):
    search = Engines(random_student(*flags)).search(Decoding(**options), teacher)
    return search.best(sources)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], []),
        (GUIDED, ["--decoder-learned-pos", "--layernorm-embedding", "--encoder-embed-dim", 16]),
        (["--max-target-positions", 4], ["--cross-self-attention"]),
    ],
)
def test_without_slack_an_untrained_student_gives_the_teachers_greedy_text(ours, theirs):
    found = [one.output() for one in verified(random_teacher(*theirs), *ours, verify=0)]
    expected = BeamSearch([random_teacher(*theirs)], dictionary(), 1).translate(SOURCES)
    assert found == expected and len({tuple(one.tokens) for one in found}) > 2
    assert [one.cut_short for one in found] == [one.cut_short for one in expected]


@pytest.mark.parametrize("slack", [1, 2, 4])
def test_each_token_is_within_the_slack_and_has_the_teachers_score(slack):
    teacher = random_teacher()
    gaps = []
    sources = [*SOURCES, *random_rows(range(1, 25), seed=1, end=[EOS])]
    found = verified(teacher, *GUIDED, sources=sources, verify=slack)
    for source, one in zip(sources, found, strict=True):
        tokens = torch.from_numpy(one.tokens)
        scores = teacher(torch.tensor([source]), None, tokens.roll(1)[None])[0][0].log_softmax(1)
        own = scores.gather(1, tokens[:, None])[:, 0]
        np.testing.assert_allclose(one.scores, own, atol=1e-4)
        scores[:, PAD] = scores[0, EOS] = -torch.inf
        own_gaps = (scores.amax(dim=1) - own).tolist()
        gaps += own_gaps[:-1] if one.cut_short else own_gaps  # That end was forced.
        assert one.copied[-1] == len(source) - 1
        assert (one.copied[:-1] < max(len(source) - 1, 1)).all()
    assert slack / 2 < max(gaps) < slack


def test_a_teacher_that_never_ends_is_cut_short():
    teacher = random_teacher()
    teacher.decoder.output_projection.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(EOS), -99)
    )
    rows = [one.output() for one in verified(teacher, verify=3)]
    assert {(cut_short, len(row), row[-1]) for row, cut_short in rows} == {(True, 24, EOS)}


def test_a_teacher_that_overflows_is_named():
    teacher = random_teacher()
    teacher.decoder.layers[0].fc2.bias.fill_(torch.inf)
    with pytest.raises(InputError, match=r"the teacher.*NaN or infinite"):
        verified(teacher, verify=3)


def as_draft(tokens):
    return Hypothesis(
        tokens=np.array(tokens),
        copies=np.array([len(tokens)]),
        places=np.arange(len(tokens)),
        scores=np.zeros(0),
        cut_short=False,
    )


def test_a_fault_costs_one_pass_and_nothing_is_read_twice(aligned, teacher):
    folder = PreparedFolder(aligned)
    model = load_teacher(teacher, folder)
    sources = folder.sources("train")
    sources = [sources[i].tolist() for i in range(40)]
    greedy = BeamSearch([load_teacher(teacher, folder)], folder.target_dictionary, 1)
    texts = [one.tokens for one in greedy.translate(sources)]
    # One of middle length, without a repeated token.
    chosen = next(i for i, text in enumerate(texts) if 7 < len(set(text)) == len(text) < 12)
    source = sources[chosen]
    text = texts[chosen]
    drafts = [
        text,
        [*text[:3], 299, *text[4:]],
        [*text[:3], *text[2:]],
        [*text[:2], text[3], *text[2:3], *text[4:]],
    ]
    engine = EagerTeacher(TeacherStages(model))
    verifier = Verifier(engine, slack=0, unkpen=0)
    with (
        mock.patch.object(engine, "encode_source", wraps=engine.encode_source) as encode,
        mock.patch.object(engine, "verify_outputs", wraps=engine.verify_outputs) as verify,
    ):
        found = verifier.verify_drafts(padded([source] * 4), [as_draft(row) for row in drafts], 999)
    assert [one.tokens.tolist() for one in found] == [text] * 4
    assert [one.teacher_passes for one in found] == [1, 2, 2, 4]
    assert encode.call_count == 1 and verify.call_count == 4
    starts = []
    for call in verify.call_args_list:
        _, places, _, _ = call.args
        starts.append(places[:, 0].tolist())
    assert starts == [[0] * 4, [4, 4, 3], [4], [5]]


def test_every_command_verifies(aligned, student, teacher, exported, text):
    flags = ["--task", "translation_distill", "--post-process", "sentencepiece"]
    greedy = stock("generate", aligned, *flags, "--path", teacher, "--beam", 1)
    greedy = list(best_texts(greedy).values())
    given = ["--path", student, "--teacher", teacher, "--verify", 0]
    output = stock("generate", aligned, *flags, *given, "--print-alignment")
    assert list(best_texts(output).values()) == greedy and len(lines_of(output, "A")) == 13

    lines = ["--input", text / "test.en", "--no-split"]
    assert ext("translate", aligned, *given, *lines, "--cpu").splitlines() == greedy
    assert ext("translate", exported, "--verify", 0, *lines).splitlines() == greedy
    assert (
        ext("translate", exported, "--verify", 0, "--npd-samples", 2, *lines).splitlines() == greedy
    )
    assert ext("translate", exported, "--verify", "inf", *lines).splitlines() != greedy
    first = (text / "test.en").read_text().splitlines()[0]
    assert ext("explain", aligned, *given, "--text", first, "--cpu").endswith(f"{greedy[0]}\n")

    rows = ext_json("evaluate-mt", aligned, *given, 3, "--cpu")["rows"][1:]
    assert [r["system"] for r in rows] == [
        "one pass, argmax",
        "verified, slack 0",
        "verified, slack 3",
    ]
    assert rows[1]["translations"] == greedy and rows[2]["teacher_score"] > rows[0]["teacher_score"]


def test_spans_and_alignments_come_through(exported):
    (line,) = Translator(exported, verify=0).details(["the <b>fox</b> met {name} near the river ."])
    (sentence,) = line["sentences"]
    text = line["translation"]
    assert 0 <= text.index("<b>") < text.index("</b>") - 3 and text.count("{name}") == 1
    assert [link[1] for link in sentence["alignment"]] == [*range(len(sentence["target_words"]))]


@pytest.mark.parametrize("slack", [-1, float("nan"), True])
def test_a_slack_is_a_number_of_nats(slack):
    with pytest.raises(InputError, match="--verify must be a slack of at least 0"):
        Decoding(verify=slack)


def test_it_needs_a_teacher(aligned, student):
    assert "--verify needs a --teacher" in ext_error(
        "translate", aligned, "--path", student, "--verify", 0
    )
