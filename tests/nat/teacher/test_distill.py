import random
from unittest import mock

import pytest
import torch
from sentencepiece import SentencePieceProcessor

from fairseq_ext import InputError
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.nat.engines.generator import BeamSearch
from fairseq_ext.nat.teacher import distillation
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.runtime.text.faults import is_loop
from fairseq_ext.tokenization.joining import join_sentencepiece
from tests.support import (
    ADAPTIVE,
    STUDENT,
    TEACHER,
    best_texts,
    ext,
    ext_error,
    snapshot,
    stock,
    train,
    write_lines,
)


def distilled(path):
    folder = PreparedFolder(path)
    return [folder.target_dictionary.string(row) for row in folder.targets("train", "distilled")]


def without_loops(path, translations):
    """Lines of subwords, with a blank where a toy teacher has looped."""
    folder = PreparedFolder(path)
    expected = []
    for source, line in zip(folder.sources("train"), translations, strict=True):
        loops = is_loop(folder.source_text(source), join_sentencepiece(line))
        expected.append("" if loops else line)
    assert expected.count("") <= len(expected) // 20
    return expected


@pytest.fixture(scope="module")
def decoded(prepared, teacher):
    return stock("generate", prepared, "--path", teacher, "--gen-subset", "train", "--beam", 1)


def test_line_n_is_the_teachers_greedy_translation_of_source_n(aligned, decoded):
    assert distilled(aligned) == without_loops(aligned, best_texts(decoded).values())


def test_a_step_of_the_teacher_takes_its_output_layer_in_one_product(prepared, teacher):
    folder = PreparedFolder(prepared)
    model = load_teacher(teacher, folder)
    words = len(folder.target_dictionary)
    search = BeamSearch([model], folder.target_dictionary, 2)
    with torch.profiler.profile(record_shapes=True) as profile:
        search.translate([folder.sources("test")[i] for i in range(3)])
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::bmm")]
    assert {event.name for event in products if words in event.input_shapes[1]} == {"aten::mm"}


def test_shards_give_the_whole_and_no_chunk_is_translated_twice(
    folder, teacher, aligned, monkeypatch
):
    monkeypatch.setattr(distillation, "CHUNK", 200)
    command = ["distill", folder, "--teacher", teacher, "--cpu"]
    with mock.patch.object(
        distillation, "translate_rows", wraps=distillation.translate_rows
    ) as run:
        ext(*command, "--num-shards", 2, "--shard-id", 1)
        with pytest.raises(InputError, match="fairseq-ext distill"):
            distilled(folder)
        for shard in (1, 0, 1):
            ext(*command, "--num-shards", 2, "--shard-id", shard)
    assert [len(call.args[1]) for call in run.call_args_list] == [200, 200, 120]
    assert distilled(folder) == distilled(aligned)
    assert "between 0 and 0" in ext_error(*command, "--shard-id", 1)


@pytest.mark.parametrize("form", ["raw", "subwords", "generate"])
def test_every_form_of_decoded_text_gives_the_same_targets(folder, decoded, tmp_path, form):
    subwords = list(best_texts(decoded).values())
    lines = {
        "raw": [line.replace(" ", "").replace("▁", " ").strip() for line in subwords],
        "subwords": subwords,
        "generate": random.Random(0).sample(decoded.splitlines(), len(decoded.splitlines())),
    }[form]
    if form == "raw":  # A teacher may cut a word its own way, which raw text cannot show.
        cutter = SentencePieceProcessor(str(folder / "sentencepiece.model"))
        known = PreparedFolder(folder).target_dictionary.indices
        subwords = []
        for row in cutter.encode(lines, out_type=str):
            subwords.append(" ".join(subword if subword in known else "<unk>" for subword in row))
    before = snapshot(folder)
    ext("distill", folder, "--from", write_lines(tmp_path / "decoded", lines))
    assert distilled(folder) == without_loops(folder, subwords)
    changed = [
        file.name for file, content in before.items() if (folder / file).read_bytes() != content
    ]
    assert changed == ["manifest.json"]


def test_incomplete_or_foreign_text_changes_nothing(folder, decoded, text, tmp_path):
    ext("distill", folder, "--from", text / "train.xx")
    before = snapshot(folder)
    for lines, message in (
        ([x for x in decoded.splitlines() if not x.startswith("H-17\t")], "missing is H-17"),
        ([*decoded.splitlines(), "H-520\t-1.0\tmore"], "another corpus"),
        (["one line"], "1 lines but the train split has 520"),
        (
            ["▁ЖЖ " * len(x) for x in (text / "train.xx").read_text().splitlines()],
            "not in the dictionary",
        ),
    ):
        assert message in ext_error("distill", folder, "--from", write_lines(tmp_path / "d", lines))
        assert snapshot(folder) == before


def test_new_targets_make_the_fertilities_stale(folder, text, decoded, tmp_path):
    ext("distill", folder, "--from", text / "train.xx")
    ext("align", folder, "--aligner", "builtin")
    ext("distill", folder, "--from", write_lines(tmp_path / "d", decoded.splitlines()))
    with pytest.raises(InputError, match="made for other targets; run `fairseq-ext align"):
        PreparedFolder(folder).fertilities("train", "distilled")


@pytest.mark.parametrize(
    "lines",
    [["ein Hund", "die Katzen", "Hunden"], ["ein Hu@@ nd", "die Katz@@ en", "Hu@@ nd@@ en"]],
)
def test_a_plain_data_bin_with_marked_subwords_and_two_dictionaries(tmp_path, lines):
    write_lines(tmp_path / "t.en", ["a do@@ g", "the cat@@ s", "do@@ g@@ s"])
    write_lines(tmp_path / "t.de", ["die Hu@@ nd@@ e", "ein Hu@@ nd", "Katz@@ en"])
    data = tmp_path / "bin"
    prefixes = ["--trainpref", tmp_path / "t", "--validpref", tmp_path / "t"]
    stock("preprocess", "-s", "en", "-t", "de", *prefixes, "--destdir", data)
    ext("distill", data, "--from", write_lines(tmp_path / "decoded", lines))
    assert distilled(data) == ["ein Hu@@ nd", "die Katz@@ en", "Hu@@ nd@@ en"]
    ext("align", data, "--aligner", "builtin")
    run = train(data, tmp_path / "run", *STUDENT, "--arch", "nat_fertility_iwslt", "--eval-bleu")
    assert run.train[0]["wpb"] == 4 + 4 + 4


@pytest.fixture(scope="module")
def unsure(prepared, tmp_path_factory):
    """Two teachers that have learnt little, so that the search matters."""
    flags = [
        *TEACHER,
        "--disable-validation",
        "--save-interval",
        1000,
        "--max-target-positions",
        60,
    ]
    places = (tmp_path_factory.mktemp("unsure") for _ in range(2))
    return [
        train(prepared, out, *flags, "--seed", n, updates=40).path for n, out in enumerate(places)
    ]


@pytest.fixture
def few(folder):
    """A folder whose training split is the test split."""
    for file in folder.glob("test.*"):
        file.replace(folder / file.name.replace("test", "train"))
    return folder


def test_an_ensemble_and_a_length_penalty_give_fairseqs_text(few, unsure):
    found = set()
    for teachers, lenpen in ((unsure, 1), (unsure[:1], 1), (unsure[:1], 0)):
        search = ["--beam", 3, "--lenpen", lenpen]
        ensemble = [f"--teacher={path}" for path in teachers]
        ext("distill", few, *ensemble, *search, "--cpu")
        paths = ":".join(map(str, teachers))
        output = stock("generate", few, "--path", paths, "--gen-subset", "train", *search)
        assert distilled(few) == list(best_texts(output).values())
        found.add(tuple(distilled(few)))
    assert len(found) == 3


def test_ctranslate2_gives_the_same_text(folder, teacher, aligned):
    ext("distill", folder, "--teacher", teacher, "--cpu", "--ctranslate2", "float32")
    assert distilled(folder) == distilled(aligned)
    ext("distill", folder, "--teacher", teacher, "--cpu", "--ctranslate2", "int8", "--beam", 2)
    pairs = zip(distilled(folder), distilled(aligned), strict=True)
    assert sum(quantised == exact for quantised, exact in pairs) > 0.8 * 520
    assert PreparedFolder(folder).distilled_origin("train").endswith("beam 2, CTranslate2 in int8")


def test_ctranslate2_follows_the_length_penalty(few, unsure):
    lengths = []
    for lenpen in (0, 3):
        search = ["--beam", 4, "--lenpen", lenpen, "--ctranslate2", "float32"]
        ext("distill", few, "--teacher", unsure[0], "--cpu", *search)
        lengths.append(len(" ".join(distilled(few)).split()))
    assert lengths[0] < lengths[1]


def test_what_ctranslate2_cannot_run_is_refused(few, teacher, tmp_path):
    command = ["distill", few, "--cpu", "--ctranslate2", "float32"]
    before = snapshot(few)
    for number, flags in enumerate(
        ([*ADAPTIVE, "--criterion", "unlikelihood_token"], ["--decoder-attention-heads", 4])
    ):
        odd = train(few, tmp_path / str(number), *TEACHER, *flags, "--disable-validation").path
        assert "cannot compute what this teacher does" in ext_error(*command, "--teacher", odd)
    command += ["--teacher", teacher]
    assert "no ensemble" in ext_error(*command, "--teacher", teacher)
    assert "no float16 on this CPU" in ext_error(*command, "--ctranslate2", "float16")
    assert "must be a number" in ext_error(*command, "--lenpen", "nan")
    assert snapshot(few) == before
