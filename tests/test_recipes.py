"""Every recipe runs from a local folder to its table, with the smoke setting."""

import gzip
import io
import re
import shlex
import tarfile
import zipfile

import pytest
import torch

from fairseq_ext.nat.student.settings import Variant
from tests.chat import write_prompts
from tests.support import ROOT, write_lines

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(shell, tmp_path):
    def run(name, *arguments, **variables):
        script = shlex.join(map(str, [ROOT / "scripts" / f"{name}.sh", *arguments]))
        return shell(script, tmp_path, SMOKE=1, OUT=tmp_path / "my runs", **variables)

    return run


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "my text").mkdir()
    return tmp_path / "my text"


def parallel(text, corpus, other, splits=("train", "valid", "test")):
    for split in splits:
        for old, new in (("en", "en"), ("xx", other)):
            content = gzip.compress((text / f"{split}.{old}").read_bytes())
            (corpus / f"{split}.{new}.gz").write_bytes(content)
    return corpus


def tar(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def sides(text, pattern, other, split="train"):
    """An archive's two files, named by `pattern`."""
    languages = {"en": "en", other: "xx"}
    files = {}
    for language, toy_language in languages.items():
        files[pattern.format(language)] = (text / f"{split}.{toy_language}").read_bytes()
    return files


def assert_translation_table(output):
    for word in ("teacher, beam 4", "one pass", "NPD, 2", "tokenised", "chrF", "tok:13a"):
        assert word in output


def saved(tmp_path, stage, group="model"):
    """The arguments in a stage's checkpoint."""
    (path,) = tmp_path.glob(f"my runs/checkpoints/*/{stage}/checkpoint_last.pt")
    return torch.load(path, weights_only=False)["cfg"][group]


def assert_the_papers_model(tmp_path):
    for stage in ("student", "tuned"):
        model = saved(tmp_path, stage)
        assert model.nat_random_positional_start and model.teacher_init == "encoder"
        assert Variant.from_args(model) == Variant(random_positional_start=True)
        assert model.label_smoothing == model.nat_glancing == 0
    tuned = saved(tmp_path, "tuned")
    assert tuned.criterion == "nat_finetune" and not tuned.nat_no_bp


def assert_the_authors_optimizer(tmp_path, width, warmup, stages=("teacher", "student")):
    for stage in stages:
        flags = saved(tmp_path, stage)
        assert flags.distributed_world_size == 1
        assert (flags.adam_eps, flags.weight_decay, flags.clip_norm) == (1e-9, 0, 0)
        assert flags.best_checkpoint_metric == "bleu" and flags.attention_dropout == flags.dropout
        if stage == "tuned":
            assert (flags.lr_scheduler, flags.lr) == ("fixed", [2e-5])
        else:
            assert (flags.lr_scheduler, flags.warmup_updates) == ("inverse_sqrt", warmup)
            assert flags.lr == pytest.approx([(width * warmup) ** -0.5], rel=1e-3)


def test_quickstart_ends_with_one_screen_and_a_command_that_works(recipe, shell, tmp_path):
    output = recipe("quickstart")
    lines = output[output.index("UNLIKELIHOOD") :].splitlines()
    assert len(lines) <= 40
    assert max(len(line) for line in lines[:-5]) <= 100  # The last lines hold paths.
    labels = {line.split()[0] for line in lines if line}
    assert {"prefix", "before", "cured", "source", "reference", "student", "teacher,"} <= labels
    (command,) = (line for line in lines if "fairseq-ext translate" in line)
    assert shell(command, tmp_path).count("\n") == 1


def test_multi30k_and_a_rerun_that_trains_nothing(recipe, text, corpus, tmp_path):
    (corpus / "extra.en.gz").write_bytes(gzip.compress((text / "train.en").read_bytes()[-999:]))
    assert_translation_table(recipe("multi30k", parallel(text, corpus, "de")))
    times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.pt")}
    output = recipe("multi30k", corpus)
    for row in ("one pass, running, guided", "one pass, running  ", "verified, slack 3"):
        assert f"fast/checkpoint_last.pt, {row}" in output
    assert times and times == {path: path.stat().st_mtime_ns for path in times}
    assert all(Variant.from_args(saved(tmp_path, stage)).blank for stage in ("student", "fast"))
    assert "train_extra.en-de.distilled" in next(tmp_path.rglob("manifest.json")).read_text()
    assert saved(tmp_path, "student").label_smoothing == 0.1
    assert "translation_lev" in recipe("multi30k-peer", corpus)
    output = recipe("multi30k-speed", corpus)
    assert "shallow student, greedy" in output and "fast student, ONNX, int8" in output
    assert next(tmp_path.rglob("frontier.png")).read_bytes().startswith(b"\x89PNG")


def test_numbers(recipe, corpus):
    assert "numbers (of" in recipe("numbers", corpus)


@pytest.fixture
def ready_teacher(prepared, teacher, tmp_path):
    (tmp_path / "teacher.pt").symlink_to(teacher)
    (tmp_path / "dict.txt").symlink_to(prepared / "dict.en.txt")
    (tmp_path / "sentencepiece.model").symlink_to(prepared / "sentencepiece.model")
    return tmp_path


def test_multi30k_by_the_papers_method(recipe, text, corpus, ready_teacher, tmp_path):
    recipe("multi30k", parallel(text, corpus, "de"), ready_teacher, PAPER=1)
    assert_the_papers_model(tmp_path)


def test_the_ablation_with_a_ready_teacher(recipe, text, corpus, ready_teacher):
    output = recipe("multi30k-ablation", parallel(text, corpus, "de"), ready_teacher)
    assert "rl+bp+kd/" in output and "beam-targets/" in output


def test_wmt14(recipe, text, corpus, tmp_path):
    for archive, member in (
        ("europarl-v7", "training/europarl-v7"),
        ("commoncrawl", "commoncrawl"),
        ("nc-v9", "training/news-commentary-v9"),
    ):
        files = sides(text, member + ".de-en.{}", "de")
        (corpus / f"training-parallel-{archive}.tgz").write_bytes(tar(files))
    output = recipe("wmt14", parallel(text, corpus, "de", ("valid", "test")))
    assert_translation_table(output)
    assert output.count("teacher, greedy") > 1 and "speed-up, one" in output and "17.35" in output
    assert (corpus / "train.de").read_text() == 3 * (text / "train.xx").read_text()
    variant = Variant.from_args(saved(tmp_path, "student"))
    assert variant.blank and not variant.random_positional_start
    assert not list(tmp_path.rglob("tuned"))
    assert_the_authors_optimizer(tmp_path, width=512, warmup=16000)


def test_wmt16_into_english_by_the_papers_method(recipe, text, corpus, tmp_path):
    files = sides(text, "training-parallel-ep-v8/europarl-v8.ro-en.{}", "ro")
    (corpus / "training-parallel-ep-v8.tgz").write_bytes(tar(files))
    with zipfile.ZipFile(corpus / "en-ro.txt.zip", "w") as archive:
        for name, content in sides(text, "SETIMES.en-ro.{}", "ro").items():
            archive.writestr(name, content)
    parallel(text, corpus, "ro", ("valid", "test"))
    output = recipe("wmt16", corpus, "ro-en", PAPER=1)
    assert_translation_table(output)
    english = (text / "test.en").read_text().splitlines()[0]
    assert "argmax" in output and re.search(f"reference +{re.escape(english)}", output)
    assert_the_papers_model(tmp_path)
    assert_the_authors_optimizer(tmp_path, 512, 16000, ("teacher", "student", "tuned"))
    assert [path.parent.name for path in tmp_path.rglob("teacher")] == ["wmt16-ro-en-smoke"]


def test_iwslt16(recipe, text, corpus, tmp_path):
    talks = sides(text, "de-en/train.tags.de-en.{}", "de")
    files = {name: b"<url>a talk</url>\n" + content for name, content in talks.items()}
    for split, year in (("valid", 2012), ("test", 2013)):
        pattern = f"de-en/IWSLT16.TED.tst{year}.de-en.{{}}.xml"
        for name, content in sides(text, pattern, "de", split).items():
            segments = (b'<seg id="1">%s</seg>\n' % line for line in content.splitlines())
            files[name] = b"<doc>\n" + b"".join(segments)
    (corpus / "2016-01.tgz").write_bytes(tar({"2016-01/texts/de/en/de-en.tgz": tar(files)}))
    assert_translation_table(recipe("iwslt16", corpus))
    for split in ("train", "test"):
        assert (corpus / f"{split}.de").read_text() == (text / f"{split}.xx").read_text()
    assert_the_authors_optimizer(tmp_path, width=278, warmup=746)


def test_a_failed_download_names_the_file_to_supply(recipe, corpus):
    with pytest.raises(AssertionError, match=r"save it as .*europarl-v7\.tgz"):
        recipe("wmt14", corpus)
    assert not (corpus / "train.en").exists()


def test_wikitext(recipe, text, tmp_path):
    output = recipe("wikitext", text, TABLE_FLAGS="--continuation-length 8")
    ours, _, published = output.partition("Welleck et al.")
    for name in ("likelihood", "token", "sequence", "both", "ours"):
        assert f"{name}/checkpoint_last.pt, greedy" in ours
        assert f"{name}/checkpoint_last.pt, beam:10" in ours
    assert "25.64" in published
    assert next(tmp_path.rglob("results.txt")).read_text() == output
    for name, alpha, start in (("sequence", 0, "likelihood"), ("both", 1, "token")):
        flags = saved(tmp_path, name, "criterion")
        assert (flags["_name"], flags["ul_alpha"]) == ("unlikelihood_seq", alpha)
        assert flags["finetune_from_model"].endswith(f"/{start}/checkpoint_last.pt")


def test_wikitext103(recipe, text, corpus, tmp_path):
    with zipfile.ZipFile(corpus / "wikitext-103-v1.zip", "w") as archive:
        for split in ("train", "valid", "test"):
            archive.write(text / f"{split}.txt", f"wikitext-103/wiki.{split}.tokens")
    output = recipe("wikitext103", corpus)
    for search in ("nucleus:0.9", "beam:10+block:4"):
        assert f"both/checkpoint_best.pt, {search}" in output
    log = next(tmp_path.rglob("token.log")).read_text()
    assert "'best_checkpoint_metric': 'nll_loss'" in log and "25.64" in output


def test_the_student_that_validates_best_is_chosen(shell, tmp_path):
    for name, bleu in (("a", 20.0), ("b", 21.5), ("c", 17.0)):
        torch.save({"extra_state": {"best": bleu}}, tmp_path / name)
    script = shlex.quote(str(ROOT / "scripts/best_student.py"))
    assert shell(f"python {script} a b c", tmp_path) == "b\n"


def test_distilgpt2(recipe, text, tiny_gpt2, tmp_path):
    output = recipe("distilgpt2", text, MODEL=tiny_gpt2, JUDGE=tiny_gpt2, ROWS=1)
    assert "judge-ppl" in output and "cured/" in output and "random" in output
    assert next(tmp_path.rglob("tradeoff.png")).read_bytes().startswith(b"\x89PNG")


def test_chat_from_prompts_alone(recipe, corpus, tiny_llama, tmp_path):
    write_prompts(corpus / "train.jsonl", answers=False)
    sentences = write_lines(tmp_path / "sentences.txt", ["An owl sat."])
    output = recipe("chat", tiny_llama, corpus, SENTENCES=sentences)
    assert "Answers that loop" in output and "DRY 0.8" in output
    work = tmp_path / "my runs/checkpoints/chat-smoke"
    assert (work / "model/config.json").is_file() and (work / "report.html").is_file()
    assert (work / "adapter/adapter_config.json").is_file()
    assert '"num_updates": "2"' in (work / "checkpoints/train.log").read_text()


def test_europarl(recipe, text, corpus):
    output = recipe("europarl", parallel(text, corpus, "fr"))
    for row in (
        "student, one pass",
        "verified, slack 2",
        "40% verified",
        "shallow student, greedy",
        "CTranslate2, greedy",
    ):
        assert row in output
