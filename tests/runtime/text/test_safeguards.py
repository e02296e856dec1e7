"""An output that is cut short or has overflowed never passes for a translation."""

import json
import shutil

import pytest
import torch

from fairseq_ext import InputError, Translator
from fairseq_ext.data.folder import PreparedFolder
from tests.support import STUDENT, ext, ext_error, stock, train, write_lines

TASK = ["--task", "translation_distill"]


def changed(path, out, name, change):
    """A copy of a checkpoint, in which `change` has been applied to one weight."""
    state = torch.load(path, weights_only=True)
    change(state["model"][name])
    torch.save(state, out)
    return out


def scale_to_overflow(weight):
    """Make a weight nearly as large as half precision can hold."""
    weight.mul_(6e4 / weight.abs().max())


@pytest.fixture(scope="module")
def lines(text):
    return (text / "test.en").read_text().splitlines()


def test_a_line_that_outgrows_the_output_is_split_or_named(
    aligned, student, lines, tmp_path, caplog
):
    roomy = ["--path", student, "--nat-extra-copies", 10]
    given = [lines[0], " ".join(lines[:11]), lines[1]]  # Far within the limit for sources.
    file = write_lines(tmp_path / "text", given)
    ext("export", aligned, *roomy, "--out", tmp_path / "model")
    for flags in ([aligned, *roomy, "--cpu"], [tmp_path / "model"]):
        found = ext("translate", *flags, "--input", file, "--no-split", "--json").splitlines()
        parts = []
        for line in found:
            parts.append([sentence["source"] for sentence in json.loads(line)["sentences"]])
        assert [" ".join(sources) for sources in parts] == given
        assert [len(sources) > 1 for sources in parts] == [False, True, False]

    raw = ["--bpe", "sentencepiece", "--sentencepiece-model", aligned / "sentencepiece.model"]
    for run in (
        lambda: ext("explain", aligned, *roomy, "--text", given[1], "--cpu"),
        lambda: stock("interactive", aligned, *TASK, *roomy, *raw, "--input", file),
    ):
        caplog.clear()
        run()
        assert caplog.text.count("may lack the end of the source") == 1


def test_the_table_and_distill_name_outputs_that_are_cut_short(
    aligned, teacher, student, tmp_path, caplog
):
    for path in (teacher, student):
        state = torch.load(path, weights_only=True)
        state["cfg"]["model"].max_target_positions = 6
        for name in [name for name in state["model"] if name.endswith("embed_positions.weights")]:
            del state["model"][name]
        torch.save(state, tmp_path / path.parent.name)
    teacher, student = (tmp_path / path.parent.name for path in (teacher, student))
    table = ext("evaluate-mt", aligned, "--path", student, "--teacher", teacher, "--cpu")
    notes = [line for line in table.splitlines() if "reached the model's limit" in line]
    assert [note.split(", line")[0] for note in notes] == [
        "note: teacher, beam 4",
        "note: one pass, argmax",
    ]
    data = shutil.copytree(aligned, tmp_path / "data")
    ext("distill", data, "--teacher", teacher, "--cpu", "--max-dropped", 1)
    assert "more: the output has reached" in caplog.text
    stored = PreparedFolder(data).targets("train", "distilled")
    whole = PreparedFolder(aligned).targets("train", "distilled")
    long = whole.sizes > 6
    assert long.any() and (stored.sizes[long] == 1).all()


@pytest.mark.parametrize(
    "name",
    [
        "encoder.layers.0.fc1.weight",
        "fertility_predictor.weight",
        "decoder.layers.0.fc2.weight",
        "decoder.layer_norm.weight",
    ],
)
def test_an_overflow_in_the_student_stops_the_translation(aligned, student, lines, tmp_path, name):
    path = changed(student, tmp_path / "large.pt", name, scale_to_overflow)
    assert len(Translator(aligned, path).translate(lines)) == 13
    with pytest.raises(InputError, match=r"the student .* leave out --fp16"):
        Translator(aligned, path, dtype=torch.float16).translate(lines)


def test_an_overflow_in_the_teacher_stops_npd_and_distilling(
    folder, teacher, student, text, tmp_path
):
    name = "decoder.layers.0.fc2.weight"
    path = changed(teacher, tmp_path / "large.pt", name, scale_to_overflow)
    given = ["--teacher", path, "--fp16", "--cpu"]
    npd = ["--path", student, "--npd-samples", 2, "--input", text / "test.en"]
    for command in (["distill", folder], ["translate", folder, *npd]):
        assert "the teacher gives scores that are NaN" in ext_error(*command, *given)


def test_an_overflow_in_a_language_model_stops_its_table(tales, language_model, tmp_path):
    name = "decoder.layers.0.fc2.weight"
    out = tmp_path / "large.pt"
    path = changed(language_model, out, name, scale_to_overflow)
    flags = ["--path", path, "--prefixes", 2, "--fp16", "--cpu"]
    assert "large.pt gives scores that are NaN" in ext_error("evaluate-lm", tales, *flags)


def test_the_stock_commands_stop_at_a_diverged_model(aligned, teacher, student, tmp_path):
    name = "decoder.layers.0.fc1.bias"
    for model, task in ((student, TASK), (teacher, [])):
        path = changed(model, tmp_path / "nan.pt", name, lambda w: w[3].fill_(torch.nan))
        with pytest.raises(InputError, match=r"nan\.pt has NaN .* diverged"):
            stock("generate", aligned, *task, "--path", path)
    with pytest.raises(InputError, match="diverged"):
        train(aligned, tmp_path / "run", *STUDENT, "--eval-bleu", "--lr", 1e30, updates=1)


@pytest.mark.parametrize("options", [{}, {"nat_onnx": "float32"}, {"npd_samples": 3}], ids=str)
def test_the_callers_precision_changes_nothing(aligned, teacher, student, text, options):
    lines = (text / "train.en").read_text().splitlines()[:150]

    def translate():
        more = {"teacher": teacher, "nat_extra_copies": 0.3}
        return Translator(aligned, student, **more, **options).translate(lines)

    expected = translate()
    with torch.autocast("cpu", torch.bfloat16):
        assert translate() == expected
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert translate() == expected
    finally:
        torch.set_default_dtype(torch.float32)
