"""`evaluate-mt` on translators that are no students, against `fairseq-generate`, and its plot."""

import shutil
import sys
from unittest import mock
from xml.etree import ElementTree

import fairseq
import pytest
import torch
from matplotlib.figure import Figure

from fairseq_ext import cli
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.evaluate.quality import TranslationTest
from tests.support import TEACHER, ext, ext_error, ext_json, lines_of, sizes, stock, train

SIZES = sizes("encoder", "decoder")
REFINING = ["--task", "translation_lev", "--criterion", "nat_loss", *SIZES]
LSTM = ["--encoder-embed-dim", 16, "--decoder-embed-dim", 16, "--decoder-out-embed-dim", 16]
MULTILINGUAL = ["--task", "multilingual_translation", "--lang-pairs", "en-xx,xx-en"]
TRAINING = {
    "cmlm": [*REFINING, "--arch", "cmlm_transformer", "--noise", "random_mask"],
    "levenshtein": [*REFINING, "--arch", "levenshtein_transformer", "--noise", "random_delete"],
    "nat": [*REFINING, "--arch", "nonautoregressive_transformer", "--noise", "full_mask"],
    "crf": [*REFINING, "--arch", "nacrf_transformer", "--noise", "full_mask"],
    "insertion": [*REFINING, "--arch", "insertion_transformer", "--noise", "random_delete"],
    "shallow": [*TEACHER, "--task", "translation_distill", "--encoder-layers", 2],
    "lstm": ["--task", "translation", "--arch", "lstm", *LSTM],
    "multilingual": [*MULTILINGUAL, "--arch", "multilingual_transformer", *SIZES],
}
EAGER = "--iter-decode-eos-penalty 9"  # Or else a weak model inserts nothing.
LAB = """
from fairseq.models import ARCH_CONFIG_REGISTRY, register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from dataclasses import dataclass


@register_model("lab_translator")
class Translator(TransformerModel):
    pass


register_model_architecture("lab_translator", "lab_translator")(ARCH_CONFIG_REGISTRY["transformer"])


@dataclass
class Config(TranslationConfig):
    lab_tokens: int = 3


@register_task("lab_translation", dataclass=Config)
class Task(TranslationTask):
    def build_generator(self, models, args, **kwargs):
        generator = super().build_generator(models, args, **kwargs)
        generator.min_len = generator.max_len_b = self.cfg.lab_tokens
        return generator
"""


@pytest.fixture(scope="module")
def trained(prepared, tmp_path_factory):
    """A function that gives the checkpoint of a name in `TRAINING`. They are all very weak."""
    out = tmp_path_factory.mktemp("others")

    def checkpoint(name):
        path = out / name / "checkpoint_last.pt"
        if not path.exists():
            train(prepared, path.parent, *TRAINING[name], "--disable-validation", updates=8)
        return path

    return checkpoint


def command(data, path, *flags_of_rows):
    flags = [f"--generate-flags={flags}" for flags in flags_of_rows]
    return "evaluate-mt", data, "--cpu", "--singles", 1, "--path", path, *flags


def generated(data, path, task, flags):
    words = ["--path", path, "--task", task, "--post-process", "sentencepiece", *flags.split()]
    hypotheses = lines_of(stock("generate", data, *words), "D")
    return [lines[0][-1] for lines in hypotheses.values()]


def rewritten(source, path, change):
    state = torch.load(source, weights_only=True)
    change(state)
    torch.save(state, path)
    return path


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("cmlm", "--iter-decode-max-iter 0", "--iter-decode-max-iter 3 --iter-decode-with-beam 3"),
        ("levenshtein", "--iter-decode-max-iter 2", "--iter-decode-eos-penalty 3"),
        ("nat", "--iter-decode-max-iter 0", "--iter-decode-with-beam 3"),
        ("crf", "--iter-decode-max-iter 0", "--iter-decode-with-beam 3"),
        ("insertion", f"{EAGER} --iter-decode-max-iter 1", f"{EAGER} --iter-decode-max-iter 2"),
        ("shallow", "--beam 1 --max-len-b 9", "--max-len-b 9 --no-repeat-ngram-size 2"),
        ("lstm", "--beam 1 --max-len-b 9", "--beam 2 --min-len 11 --max-len-b 12"),
    ],
)
def test_each_row_has_the_text_of_fairseq_generate(prepared, trained, name, first, second):
    path = trained(name)
    rows = ext_json(*command(prepared, path, first, second))["rows"]
    task = "translation_lev" if "translation_lev" in TRAINING[name] else "translation"
    for row, flags in zip(rows, (first, second), strict=True):
        assert row["system"].endswith(flags)
        assert row["translations"] == generated(prepared, path, task, flags)
    assert rows[0]["translations"] != rows[1]["translations"]


def test_a_length_beam_works_in_bfloat16(prepared, trained):
    flags = ["--iter-decode-max-iter 0", "--iter-decode-max-iter 0 --iter-decode-with-beam 3"]
    one, three = ext_json(*command(prepared, trained("cmlm"), *flags), "--bf16")["rows"]
    assert all(three["translations"]) and three["translations"] != one["translations"]


def test_a_multilingual_model_takes_the_folders_direction(prepared, trained):
    path = trained("multilingual")
    flags = "--min-len 4 --max-len-b 4"
    (row,) = ext_json(*command(prepared, path, flags))["rows"]
    flags += " --lang-pairs en-xx,xx-en -s en -t xx"
    assert row["translations"] == generated(prepared, path, "multilingual_translation", flags)
    assert any(row["translations"])


def test_a_good_model_keeps_its_lines_apart_in_any_batches(prepared, teacher):
    flags = ["--teacher", teacher, "--beam", 5, "--max-tokens", 60]
    as_teacher, as_other = ext_json(*command(prepared, teacher), *flags)["rows"]
    assert as_other["system"] == "checkpoint_last.pt --beam 5"
    assert as_other["translations"] == as_teacher["translations"]
    assert len(set(as_other["translations"])) > 6


@pytest.mark.parametrize("name", ["levenshtein", "insertion"])
def test_decoding_needs_no_libnat(prepared, trained, monkeypatch, name):
    path = trained(name)
    monkeypatch.delattr(fairseq, "libnat", raising=False)
    monkeypatch.setitem(sys.modules, "fairseq.libnat", None)
    (row,) = ext_json(*command(prepared, path, f"{EAGER} --iter-decode-max-iter 1"))["rows"]
    assert any(row["translations"])


def test_a_row_is_as_full_as_a_students(aligned, student, trained):
    paths = ["--path", student, "--path", trained("cmlm")]
    arguments = ["evaluate-mt", aligned, *paths, "--cpu", "--bootstrap"]
    ours, other = ext_json(*arguments)["rows"]
    assert other["system"].endswith("cmlm/checkpoint_last.pt --iter-decode-max-iter 10")
    assert other["signature"].startswith(
        "arch:cmlm_transformer|task:translation_lev|generator:IterativeRefinementGenerator|"
    )
    assert (ours["engine"], other["engine"]) == ("fairseq-ext", "fairseq")
    for figure in ("sentences_per_second", "single_seconds", "chrf_margin"):
        assert ours[figure] > 0 and other[figure] > 0
    assert ours["chrf_p"] is None and other["chrf_p"] < 0.05
    assert other["notes"] == []


def test_the_table_of_one_row(prepared, trained):
    table = ext(*command(prepared, trained("nat")), "--bootstrap")
    for part in ("± (BLEU)", "sentences/s", "ms, one", "arch:nonautoregressive_transformer"):
        assert part in table
    assert "p (BLEU)" not in table


def test_repeats_are_removed_for_the_row_that_asks(prepared, trained):
    flags = "--iter-decode-max-iter 0"
    arguments = command(prepared, trained("nat"), flags, f"{flags} --nat-remove-repeats")
    plain, cleaned = ext_json(*arguments)["rows"]
    assert plain["adjacent_repeats"] > cleaned["adjacent_repeats"] == 0


def test_samples_follow_the_seed(prepared, trained):
    flags = "--sampling --beam 1 --max-len-b 5"
    seeds = (flags, f"{flags} --seed 1", f"{flags} --seed 2")
    rows = ext_json(*command(prepared, trained("lstm"), *seeds))["rows"]
    assert rows[0]["translations"] == rows[1]["translations"] != rows[2]["translations"]


def test_a_model_that_writes_only_padding_has_not_overflowed(prepared, trained, tmp_path):
    def silence(state):
        state["model"]["decoder.output_projection.weight"].zero_()[1] = 1
        state["model"]["decoder.layers.0.final_layer_norm.bias"].fill_(10)

    path = rewritten(trained("nat"), tmp_path / "silent.pt", silence)
    (row,) = ext_json(*command(prepared, path, "--iter-decode-max-iter 0"))["rows"]
    assert row["translations"] == [""] * 13

    # Nothing is a share of no BLEU, and a score of 0 has as many digits as any other.
    table = ext(*command(prepared, path, "--iter-decode-max-iter 0"), "--tokenized-bleu")
    assert " 0.00 " in table and " 0.0 " not in table.partition("\n\n")[0]


def test_a_weak_model_without_its_dictionaries_gets_a_row_and_a_note(prepared, trained, tmp_path):
    def move(state):
        state["cfg"]["task"]["data"] = str(tmp_path / "gone")

    path = rewritten(trained("cmlm"), tmp_path / "moved.pt", move)
    (row,) = ext_json(*command(prepared, path))["rows"]
    assert row["bleu"] < 5
    assert "dictionaries were not found" in row["notes"][0]

    for file in prepared.glob("dict.*"):
        shutil.copy(file, tmp_path)
    assert ext_json(*command(prepared, path))["rows"][0]["notes"] == []


def test_other_languages_get_a_note_and_the_other_direction_is_refused(prepared, trained, tmp_path):
    def with_languages(source, target):
        def rename(state):
            state["cfg"]["task"].update(source_lang=source, target_lang=target)

        return command(prepared, rewritten(trained("cmlm"), tmp_path / "model.pt", rename))

    assert "trained to translate en to fr" in ext(*with_languages("en", "fr"))
    assert "the other direction" in ext_error(*with_languages("xx", "en"))


def test_another_dictionary_is_refused(prepared, trained, tmp_path):
    path = shutil.copy(trained("cmlm"), tmp_path)
    lines = (prepared / "dict.xx.txt").read_text().splitlines(keepends=True)
    (tmp_path / "dict.xx.txt").write_text("".join(reversed(lines)))
    assert "dict.xx.txt differs from" in ext_error(*command(prepared, path))


def test_a_source_must_fit_beside_the_symbol_that_the_task_adds(prepared, trained, tmp_path):
    sources = PreparedFolder(prepared).sources("test")
    lengths = sources.sizes

    def shorten(state):
        state["cfg"]["task"]["max_source_positions"] = int(lengths.max())

    path = rewritten(trained("cmlm"), tmp_path / "short.pt", shorten)
    (row,) = ext_json(*command(prepared, path, "--iter-decode-max-iter 0"))["rows"]
    assert "the source is too long" in row["notes"][0]
    assert [not text for text in row["translations"]] == list(lengths == lengths.max())


def test_a_language_model_is_refused(prepared, language_model):
    assert "use evaluate-lm" in ext_error(*command(prepared, language_model))


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("cmlm", "--bean 4", "Did you mean --beam?"),
        ("cmlm", "4", "cannot take 4"),
        ("cmlm", "--nbest 2", "cannot take --nbest"),
        ("cmlm", "--source-lang xx", "cannot take --source-lang"),
        ("cmlm", "--iter-decode-max-iter many", "invalid int value: 'many'"),
        ("cmlm", "--beam 4", "--beam would do nothing"),
        ("cmlm", "--iter-decode-eos-penalty 1", "--iter-decode-eos-penalty would do nothing"),
        ("levenshtein", "--iter-decode-with-beam 2", "does not support decoding with length beam"),
        ("shallow", "--npd-samples 2", "cannot take --npd-samples"),
        ("lstm", "--max-len-b 5 --iter-decode-max-iter 2", "--iter-decode-max-iter would do"),
        ("lstm", "--max-len-b 5 --seed 2", "--seed would do nothing"),
        ("lstm", "--sampling-topk 3", "requires --sampling"),
    ],
)
def test_bad_flags_are_refused_before_any_row_runs(prepared, trained, name, flags, message):
    with mock.patch.object(TranslationTest, "measure_system") as run:
        assert message in ext_error(*command(prepared, trained(name), flags))
    run.assert_not_called()


def test_flags_in_the_wrong_place_are_refused(aligned, student, trained, capsys):
    other = command(aligned, trained("cmlm"))
    assert "takes no --generate-flags" in ext_error(*command(aligned, student, "--beam 1"))
    assert "--beam is for a --teacher" in ext_error(*other, "--beam", 2)
    assert "--ctranslate2 is for a --teacher" in ext_error(*other, "--ctranslate2", "int8")
    assert "--npd-samples is for students" in ext_error(*other, "--npd-samples", 2)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["evaluate-mt", "data", "--generate-flags=--beam 1", "--path", "model.pt"])
    assert "must follow the --path" in capsys.readouterr().err


def test_a_labs_model_decodes_with_its_own_task_and_flags(prepared, teacher, tmp_path):
    lab = tmp_path / "translating_lab"
    lab.mkdir()
    (lab / "__init__.py").write_text(LAB)

    def rename(state):
        state["cfg"]["model"]._name = state["cfg"]["model"].arch = "lab_translator"
        state["cfg"]["task"].update(_name="lab_translation", lab_tokens=2)

    path = rewritten(teacher, tmp_path / "lab.pt", rename)
    arguments = command(prepared, path, "", "--lab-tokens 4")
    assert "give the folder that defines it as --user-dir" in ext_error(*arguments)

    saved, given = ext_json(*arguments, "--user-dir", lab)["rows"]
    assert saved["signature"].startswith("arch:lab_translator|task:lab_translation|")
    assert saved["translations"] == generated(prepared, path, "lab_translation", "--lab-tokens 2")
    assert given["translations"] == generated(prepared, path, "lab_translation", "--lab-tokens 4")
    assert saved["translations"] != given["translations"]


def test_the_plot_has_each_timed_row_at_its_figures(aligned, student, trained, text, tmp_path):
    flags = ("--iter-decode-max-iter 0", "--iter-decode-max-iter 1")
    arguments = [*command(aligned, trained("cmlm"), *flags), "--path", student]
    arguments += ["--compare", text / "test.xx", "--plot", tmp_path / "plot.svg"]
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        *rows, _compared = ext_json(*arguments)["rows"]
    figure = save.call_args.args[0]

    def points(axes):
        markers = [line for line in axes.lines if line.get_marker() != "None"]
        return [tuple(marker.get_xydata()[0]) for marker in markers]

    alone, batched = figure.axes
    assert points(alone) == [(1 / row["single_seconds"], row["bleu"]) for row in rows]
    assert points(batched) == [(row["sentences_per_second"], row["bleu"]) for row in rows]
    labels = [label.get_text() for label in figure.legends[0].get_texts()]
    assert labels == [row["system"] for row in rows]
    assert [file.name for file in tmp_path.iterdir()] == ["plot.svg"]
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


def test_a_plot_that_cannot_be_made_is_refused_first(prepared, trained, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with mock.patch.object(TranslationTest, "measure_system") as run:
        arguments = [*command(prepared, trained("cmlm")), "--plot", tmp_path / "file" / "plot.png"]
        assert "cannot write --plot" in ext_error(*arguments)
    run.assert_not_called()

    unread = command("no data", "no checkpoint")
    assert "must end in .png, .svg or .pdf" in ext_error(*unread, "--plot", tmp_path / "plot.txt")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install '.[report]'" in ext_error(*unread, "--plot", tmp_path / "plot.png")
    assert [file.name for file in tmp_path.iterdir()] == ["file"]
