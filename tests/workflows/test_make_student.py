import json
import re
import shutil
from itertools import permutations
from unittest import mock

import pytest
import torch

from fairseq_ext import InputError, Translator, cli
from fairseq_ext.checkpoints.placement import Placement, choose_placement
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.evaluate.quality_table import QualityTable
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.search import teacher_search
from fairseq_ext.nat.teacher.text_teacher import TextTeacher
from fairseq_ext.workflows import commands as pipeline
from fairseq_ext.workflows.commands import Inputs
from fairseq_ext.workflows.make_student import teachers
from fairseq_ext.workflows.make_student.hardware import Hardware
from fairseq_ext.workflows.make_student.preview import show_translations
from fairseq_ext.workflows.make_student.verdict import (
    SHARES,
    Comparison,
)
from tests.support import ext, ext_error, snapshot, stock, write_lines
from tests.translators import ENGLISH, SHORT, save_ending, save_translator
from tests.workflows.stand_ins import do_nothing, printed_commands, settings_of


@pytest.fixture(autouse=True)
def training_in_this_process():
    with mock.patch.object(pipeline, "train", lambda flags, *_: stock("train", *flags)):
        yield


@pytest.fixture
def printed(capsys):
    """The names of the commands that have run since the last call."""

    def names():
        found = []
        for program, *arguments in printed_commands(capsys):
            found.append(arguments[0] if program == "fairseq-ext" else program)
        return found

    return names


def settings(out):
    return json.loads((out / "model/export.json").read_text())["decoding"]


ENDING = ["fairseq-train", "export", "evaluate-mt", "export", "evaluate-mt"]


@pytest.mark.slow
def test_a_run_that_is_stopped_goes_on_and_redoes_only_what_has_changed(
    teacher, text, tmp_path, printed
):
    source = shutil.copy(text / "train.en", tmp_path)
    out = tmp_path / "my student"
    command = ["make-student", teacher, source, "--out", out, "--max-update", 3, "--cpu"]
    with mock.patch.object(pipeline, "train", side_effect=KeyboardInterrupt):
        assert cli.main(list(map(str, command))) == 130
    assert printed() == ["prepare", "distill", "align", "fairseq-train"]
    output = ext(*command)
    assert printed() == ENDING
    for row in "teacher, beam 4", "teacher, greedy", "student, one pass", "student, verified":
        assert output.count(f"\n{row} ") == 1
    assert max(len(line) for line in output.splitlines() if str(out) not in line) <= 100
    assert (
        "Do not ship" in output and "Translate with" not in output and settings(out)["verify"] == 2
    )

    # The verdicts find the rows by their order.
    trial = QualityTable.from_json(json.loads((out / "trial.json").read_text()))
    names = {id(score): name for name, score in trial.scores.items()}
    roles = Comparison.from_table(trial, students=2, shares=list(SHARES))
    assert names[id(roles.teacher_greedy)].startswith("teacher, greedy")
    for path, form in zip(("checkpoint_last.pt", "trial"), roles.students, strict=True):
        assert names[id(form[0])].endswith(f"{path}, one pass, running, guided")
        assert names[id(form[0.4])].endswith(f"{path}, 40% verified, slack 2")

    lines = (out / "data/references/test.en").read_text().splitlines()
    greedy = json.loads((out / "report.json").read_text())["rows"][1]["translations"]
    verified = Translator(out / "model", verify=0, split=False).translate(lines)
    assert sum(map(str.__eq__, verified, greedy)) >= 0.8 * len(lines)  # Either may be in int8.

    moved = shutil.move(out, tmp_path / "moved")
    command[4] = moved
    assert ext(*command) == output
    assert not printed()
    renamed = shutil.copy(source, tmp_path / "renamed.txt")
    logging_flags = "--train-flags=--log-interval 7 --save-interval-updates 9 --seed 1"
    with (
        mock.patch.object(Hardware, "choose", return_value=Hardware(gpus=2)),
        mock.patch.object(Hardware, "placement", choose_placement(cpu=True, fp16=False)),
    ):
        ext(*command[:2], renamed, *command[3:], logging_flags, "--max-dropped", 0.9)
    assert not printed()
    with mock.patch.object(teachers, "distill_folder", side_effect=KeyboardInterrupt):
        cli.main([*map(str, command), "--keep-copies"])
    assert printed() == ["distill"]
    write_lines(tmp_path / "train.en", (text / "valid.en").read_text().splitlines())
    with mock.patch.object(pipeline, "train", side_effect=KeyboardInterrupt):
        cli.main(list(map(str, command)))
    assert printed() == ["prepare", "distill", "align", "fairseq-train"]
    assert (moved / "checkpoints.old1/checkpoint_last.pt").is_file()


@pytest.mark.slow
def test_a_large_vocabulary_is_trimmed_for_student_and_teacher(tmp_path, printed):
    model = save_translator("marian", tmp_path / "hub", [f"ж{n}" for n in range(5000)])
    save_ending(model)
    out = tmp_path / "out"
    text = write_lines(tmp_path / "text", SHORT)
    ext("make-student", model, text, "--out", out, "--max-update", 1, "--vocab-size", 300, "--cpu")
    assert printed() == ["import-hf", "prepare", "distill", "trim", "align", *ENDING]
    assert len(json.loads((out / "model/vocabulary.json").read_text())["source"]) == 300
    assert len(Translator(out / "model", npd_samples=2).translate(ENGLISH)) == len(ENGLISH)


@pytest.mark.slow
def test_any_other_translator_teaches_by_its_text(tmp_path, printed):
    def shout(model, sources, _):
        texts = model.tokenizer.batch_decode(sources, skip_special_tokens=True)
        return [text.partition(" ")[2].upper() for text in texts]

    model = save_translator("t5", tmp_path / "t5")
    out = tmp_path / "out"
    command = ["make-student", model, write_lines(tmp_path / "text", SHORT), "--out", out, "--cpu"]
    assert "needs -t; it offers de, fr" in ext_error(*command)
    small = "--train-flags=--encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 16"
    with mock.patch.object(EncoderDecoder, "translate", shout):
        command += ["-t", "de", "--max-update", 1, small]
        assert cli.main(list(map(str, command))) == 1  # This teacher only copies, in capitals.
        assert printed() == ["split-text", "translate-hf"]
        output = ext(*command, "--keep-copies")
    assert printed() == ["translate-hf", "prepare", "align", *ENDING]
    assert "verified" not in output and "cannot verify" in output and not settings(out)["verify"]
    sources, targets = ((out / f"text/train.{lang}").read_text() for lang in ("en", "de"))
    assert json.loads((out / "report.json").read_text())["rows"][0]["exact"] == 1
    assert len(targets.splitlines()) == len(sources.splitlines()) and "THE FOX" in targets


@pytest.mark.parametrize(("family", "prefix"), [("t5", "de: "), ("marian", "")])
def test_a_teacher_by_text_writes_what_transformers_does(tmp_path, family, prefix):
    model = EncoderDecoder(str(save_translator(family, tmp_path)), None, "de")
    end = model.tokenizer.eos_token_id
    steps = []

    def end_even_sources(_, inputs, named, output):
        """After five tokens. A random model would never end."""
        steps.append(None)
        if len(steps) > 5:
            output.logits[named["attention_mask"].sum(dim=1) % 2 == 0, -1, end] += 999

    assert model.start_tokens == [model.tokenizer.pad_token_id]
    model.model.get_encoder().register_forward_hook(lambda *_: steps.clear())
    model.model.register_forward_hook(end_even_sources, with_kwargs=True)
    model.model.generation_config.suppress_tokens = [model.tokenizer.pad_token_id]
    expected = []
    for line in ENGLISH:
        inputs = model.tokenizer([prefix + line], return_tensors="pt")
        (row,) = model.model.generate(**inputs, max_length=30)
        text = model.tokenizer.decode(row, skip_special_tokens=True).strip()
        expected.append(text if row[-1] == end else "")
    found = TextTeacher(model, 1, 1000).translate([*ENGLISH, "", "x " * 600])
    assert any(expected) and not all(expected) and found == [*expected, "", ""]


def test_shards_of_a_teacher_by_text_resume_and_join_in_order(tmp_path):
    model = save_translator("t5", tmp_path / "t5")
    folder = tmp_path / "text"
    write_lines(folder / "train.en", ENGLISH)
    command = ["translate-hf", model, folder, "-t", "fr", "--cpu", "--num-shards", 2]
    seen = []

    def translate(_, lines, progress):
        seen.extend(lines)
        return [line.upper() for line in lines]

    with (
        mock.patch.object(TextTeacher, "translate", translate),
        mock.patch("fairseq_ext.nat.teacher.text_teacher.CHUNK", 2),
    ):
        for shard in 0, 0:
            ext(*command, "--shard-id", shard, "--keep-copies")
        assert not (folder / "train.fr").exists()
        ext(*command, "--shard-id", 1, "--keep-copies")
    assert (folder / "train.fr").read_text().splitlines() == [line.upper() for line in ENGLISH]
    assert sorted(seen) == sorted(ENGLISH) and len(snapshot(folder)) <= 3


def test_each_gpu_gets_a_shard(tmp_path, monkeypatch):
    script = [
        "#!/bin/sh",
        f'echo "$CUDA_VISIBLE_DEVICES $3 $4 $6 $8" >>{tmp_path}/log',
        "[ $3 = distill ]",
    ]
    write_lines(tmp_path / "python", script).chmod(0o755)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with pipeline.working_in(tmp_path / "out", "job", ()) as commands:
        for _ in range(2):
            distilling = settings_of("distill", fp16=True)
            commands.add_to_folder("stage", do_nothing, distilling, Inputs(), gpus=2)
        assert sorted((tmp_path / "log").read_text().splitlines()) == [
            "3 distill --fp16 2 0",
            "5 distill --fp16 2 1",
        ]
        with pytest.raises(InputError, match="shard 0 of other failed"):
            commands.add_to_folder("stage", do_nothing, settings_of("other"), Inputs(), gpus=2)


def test_mistakes_are_named_before_anything_is_made(teacher, student, tiny_llama, text, tmp_path):
    good = text / "train.en"
    out = tmp_path / "out"
    (tmp_path / "latin").write_bytes(good.read_bytes() + b"caf\xe9\n")
    alone = tmp_path / "alone.pt"
    state = torch.load(teacher, weights_only=False)
    state["cfg"]["task"]["data"] = str(tmp_path / "gone")
    torch.save(state, alone)
    for arguments, message in (
        ([teacher, tmp_path / "none"], "found neither"),
        ([teacher, tmp_path / "latin"], "line 521: not UTF-8"),
        ([teacher, write_lines(tmp_path / "few", ["One. Two."])], "2 distinct sentences"),
        ([tmp_path / "none.pt", good], "no checkpoint"),
        ([teacher.parent, good], "name a checkpoint, such as"),
        ([student, good], "must be an autoregressive"),
        ([alone, good], "--teacher-dict"),
        ([tiny_llama, good], "no translator"),
        ([tiny_llama, good, "--tokenizer", "moses"], "for a fairseq checkpoint"),
        ([teacher, good, "-s", "xx", "-t", "en"], "other direction"),
        ([teacher, good, "--by-text"], "for a Hugging Face translator"),
        ([teacher, good, "--train-flags=--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        ([teacher, good, "--train-flags=--save-dir there"], "cannot set --save-dir"),
        ([teacher, good, "--cpu", "--train-flags=--fp16"], "needs a GPU"),
    ):
        assert message in ext_error("make-student", *arguments, "--out", out) and not out.exists()
    write_lines(out / "model/notes.txt", ["Mine."])
    assert "model already exists" in ext_error("make-student", teacher, good, "--out", out)


@pytest.mark.parametrize(
    "flags", ["--nat-glancing 7", "--encoder-attention-heads 5", "--total-num-update 0"]
)
def test_a_wrong_value_among_the_flags_shows_before_any_stage(teacher, text, tmp_path, flags):
    command = ["make-student", teacher, text / "train.en", "--out", tmp_path, "--cpu"]
    assert ext_error(*command, f"--train-flags={flags}").startswith("--train-flags: ")
    assert not (tmp_path / "data").exists()


def test_a_student_that_cannot_start_from_its_teacher_is_named_first(
    teacher, text, tmp_path, caplog
):
    command = ["make-student", teacher, text / "train.en", "--out", tmp_path, "--cpu"]
    with mock.patch.object(teachers, "prepare_folder", side_effect=KeyboardInterrupt):
        cli.main([*map(str, command), "--train-flags=--encoder-embed-dim 64"])
    assert "nothing is copied" in caplog.text


def test_a_users_file_with_the_records_name_stays_as_it_is(teacher, text, tmp_path):
    write_lines(tmp_path / "make-student.json", ['{"teacher": "mine"}'])
    write_lines(tmp_path / "data/mine.txt", ["Mine."])
    before = snapshot(tmp_path)
    message = ext_error("make-student", teacher, text / "train.en", "--out", tmp_path)
    assert "is no record of an earlier run" in message
    assert snapshot(tmp_path) == before


def test_some_translations_are_shown_before_any_long_stage(teacher, text, tmp_path, caplog):
    with mock.patch.object(teachers, "prepare_folder", side_effect=KeyboardInterrupt):
        cli.main(["make-student", str(teacher), str(text / "train.en"), "--out", str(tmp_path)])
    sources = re.findall("source:  (.*)", caplog.text)
    translations = re.findall("teacher: (.*)", caplog.text)
    sides = [(text / f"train.{lang}").read_text().splitlines() for lang in ("en", "xx")]
    references = dict(zip(*sides, strict=True))
    assert len(sources) == len(translations) == 3
    for source, translation in zip(sources, translations, strict=True):
        assert set(translation.split()) & set(references[source].split())
    assert "run the same command again" in caplog.text
    assert re.search(r"This will take about \d+ (minutes|seconds): ", caplog.text)


def test_a_rubbish_translation_is_marked_and_cannot_steer_the_terminal(caplog):
    caplog.set_level("INFO")
    show_translations(["A dog runs.\x1b[2J"], ["urban " * 200])
    assert "(It loops.)" in caplog.text and "\\x1b[2J" in caplog.text and len(caplog.text) < 700


@pytest.mark.parametrize(
    ("capability", "given", "flags"),
    [(9, {}, ["--bf16"]), (7, {}, []), (9, {"fp32": True}, []), (7, {"fp16": True}, ["--fp16"])],
)
def test_a_gpu_works_in_fp16_only_on_request(capability, given, flags):
    with (
        mock.patch("fairseq_ext.checkpoints.placement.has_usable_gpu", return_value=True),
        mock.patch("torch.cuda.device_count", return_value=2),
        mock.patch("torch.cuda.get_device_capability", return_value=(capability, 0)),
    ):
        hardware = Hardware.choose(**given)
    assert hardware.gpus == 2 and hardware.flags == flags


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_ctranslate2_takes_the_precision_that_the_gpu_was_given(dtype):
    placement = Placement(torch.device("cuda"), getattr(torch, dtype))
    with mock.patch("fairseq_ext.nat.teacher.ctranslate.TranslatorSearch") as search:
        teacher_search([None], placement, "auto", 4)
    assert search.call_args.args[2] == dtype


def test_ctranslate2_leaves_the_later_stages_their_threads(teacher, prepared):
    model = load_teacher(teacher, PreparedFolder(prepared))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        searches = [
            teacher_search([model], choose_placement(True, False), "int8", 1) for _ in range(2)
        ]
    finally:
        torch.set_num_threads(threads)
    assert [search.workers for search in searches] == [2, 2]


def test_a_teacher_that_never_ends_is_named_before_the_training_text(text, tmp_path):
    model = save_ending(save_translator("marian", tmp_path / "hub"), -99)
    lines = [f"The fox sang {' '.join(words)}." for words in permutations("atohen")]
    command = [model, write_lines(tmp_path / "text", lines), "--out", tmp_path / "out", "--cpu"]
    assert "ends none of its translations of test" in ext_error("make-student", *command)
