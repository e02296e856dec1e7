import logging
import shutil

import pytest
import sacrebleu
import torch
from fairseq import options, tasks

from fairseq_ext import InputError
from tests.support import (
    STUDENT,
    TEACHER,
    best_texts,
    ext,
    ext_error,
    ext_json,
    lines_of,
    stock,
    train,
    weights,
    write_lines,
)

TASK = ["--task", "translation_distill"]
JOIN = ["--post-process", "sentencepiece"]


def generate(data, student, *flags):
    return stock("generate", data, *TASK, "--path", student, *flags)


def setup_task(data, *flags):
    parser = options.get_training_parser()
    args = options.parse_args_and_arch(parser, [*map(str, (data, *STUDENT, *flags))])
    return tasks.setup_task(args), args


@pytest.mark.parametrize("rule", ["argmax", "average", "npd"])
def test_generate_interactive_and_the_table_agree(text, aligned, teacher, student, rule):
    npd = ["--teacher", teacher, "--npd-samples", 5]
    flags = [*JOIN, *(npd if rule == "npd" else ["--fertility-decoding", rule])]
    found = best_texts(generate(aligned, student, *flags))
    assert list(found) == list(range(13))
    other = ["--batch-size", 3, "--left-pad-source", "--iter-decode-max-iter", 9]
    assert best_texts(generate(aligned, student, *flags, *other)) == found

    raw = ["--bpe", "sentencepiece", "--sentencepiece-model", aligned / "sentencepiece.model"]
    typed = stock(
        "interactive", aligned, *TASK, "--path", student, *flags, *raw, "--input", text / "test.en"
    )
    assert best_texts(typed) == found

    rules = ["--fertility-decoding", "argmax", "average"]
    rows = ext_json("evaluate-mt", aligned, "--path", student, *npd, *rules, "--cpu")["rows"]
    (row,) = (row for row in rows if rule in row["system"].lower())
    references = (text / "test.xx").read_text().splitlines()
    assert row["translations"] == list(found.values())
    assert row["bleu"] == sacrebleu.corpus_bleu(row["translations"], [references]).score > 10


def test_the_table_compares_another_system(text, aligned, student):
    flags = ["--path", student, "--compare", text / "test.xx", "--bootstrap", "--tokenized-bleu"]
    ours, perfect = ext_json("evaluate-mt", aligned, *flags, "--cpu")["rows"]
    assert (perfect["bleu"], perfect["tokenized_bleu"]) == pytest.approx((100, 100))
    assert ours["bleu_p"] is None and perfect["bleu_p"] < 0.05
    assert f"{ours['chrf']:.2f}" in ext("evaluate-mt", aligned, *flags, "--cpu")


def test_equal_systems_do_not_differ_significantly(aligned, student, tmp_path):
    flags = ["--path", student, "--path", shutil.copy(student, tmp_path), "--bootstrap", "--cpu"]
    _, second = ext_json("evaluate-mt", aligned, *flags)["rows"]
    assert second["bleu_p"] == second["chrf_p"] == 1


def test_nbest_and_alignments(aligned, teacher, student):
    flags = ["--teacher", teacher, "--npd-samples", 20, "--nbest", 3, "--print-alignment"]
    output = generate(aligned, student, *flags)
    lists = lines_of(output).values()
    assert max(map(len, lists)) == 3
    for lines, links in zip(lists, lines_of(output, "A").values(), strict=True):
        scores = [float(score) for score, _ in lines]
        assert scores == sorted(scores, reverse=True)
        assert len({words for _, words in lines}) == len(lines)
        assert len(links[0][0].split()) == len(lines[0][1].split())


def test_eval_bleu_scores_the_student_and_picks_the_best(aligned, teacher, tmp_path):
    best = ["--best-checkpoint-metric", "bleu", "--maximize-best-checkpoint-metric"]
    run = train(aligned, tmp_path, *STUDENT, "--teacher", teacher, "--eval-bleu", *best, updates=40)
    path = tmp_path / "checkpoint_best.pt"
    table = ext_json("evaluate-mt", aligned, "--path", path, "--split", "valid", "--cpu")
    highest = max(log["bleu"] for log in run.valid)
    assert 0 < highest == pytest.approx(table["rows"][0]["bleu"], abs=0.011)


def test_a_new_student_starts_from_the_teacher_and_a_loaded_one_does_not(
    aligned, teacher, student, tmp_path
):
    flags = [*STUDENT, "--teacher", teacher, "--lr", 0]
    new = weights(train(aligned, tmp_path / "new", *flags).path)
    loaded = weights(
        train(aligned, tmp_path / "old", *flags, "--finetune-from-model", student).path
    )
    theirs = {k: v for k, v in weights(teacher).items() if k.startswith("encoder.")}
    torch.testing.assert_close({key: new[key] for key in theirs}, theirs)
    torch.testing.assert_close(loaded, weights(student))
    assert new.keys() == weights(train(aligned, tmp_path / "alone", *STUDENT).path).keys()


@pytest.mark.parametrize(("start", "parts"), [("none", 0), ("encoder", 1), ("all", 2)])
def test_the_parts_that_start_from_the_teacher(aligned, teacher, start, parts):
    task, args = setup_task(aligned, "--teacher", teacher, "--teacher-init", start)
    ours = task.build_model(args).state_dict()
    theirs = weights(teacher)
    keys = [f"{side}.layers.0.self_attn.v_proj.weight" for side in ("encoder", "decoder")]
    assert [torch.equal(ours[key], theirs[key]) for key in keys] == [parts > 0, parts > 1]


def test_the_teacher_is_frozen_and_other_shapes_are_logged(aligned, teacher, caplog):
    task, args = setup_task(aligned, "--teacher", teacher, "--encoder-layers", 2)
    task.build_model(args).train()
    assert "encoder: the teacher's shapes do not match" in caplog.text
    assert not any(module.training for module in task.teacher.modules())
    assert not any(parameter.requires_grad for parameter in task.teacher.parameters())


@pytest.mark.parametrize("kind", ["auto", "references"])
def test_training_takes_the_targets_it_logs(aligned, kind, caplog):
    task, _ = setup_task(aligned, "--train-targets", kind, "--criterion", "nat_loss")
    with caplog.at_level(logging.INFO):
        task.load_dataset("train")
    kind = kind.replace("auto", "distilled")
    assert f"targets: {kind}" in caplog.text
    assert task.dataset("train").tgt_sizes.tolist() == list(
        map(len, task.folder.targets("train", kind))
    )


def test_a_student_decodes_after_its_teacher_and_data_have_moved(aligned, teacher, tmp_path):
    data = shutil.copytree(aligned, tmp_path / "data")
    copy = shutil.copy(teacher, tmp_path)
    path = train(data, tmp_path / "run", *STUDENT, "--teacher", copy).path
    before = best_texts(generate(data, path))
    data.rename(tmp_path / "moved")
    (tmp_path / teacher.name).unlink()
    assert best_texts(generate(tmp_path / "moved", path)) == before


def test_half_precision(aligned, teacher, tmp_path):
    flags = ["--fp16", "--fp16-no-flatten-grads", "--fp16-init-scale", 1, "--teacher", teacher]
    path = train(aligned, tmp_path, *STUDENT, *flags).path
    found = generate(aligned, path, "--fp16", "--teacher", teacher, "--npd-samples", 2)
    assert len(best_texts(found)) == 13 and "nan" not in [h[0][0] for h in lines_of(found).values()]


def test_a_teacher_with_another_dictionary_order_is_refused(folder, teacher, tmp_path):
    first, second, *rest = (folder / "dict.en.txt").read_text().splitlines()
    swapped = write_lines(tmp_path / "teacher" / "dict.txt", [second, first, *rest])
    given = ext_error("distill", folder, "--teacher", teacher, "--teacher-dict", swapped)
    beside = ext_error("distill", folder, "--teacher", shutil.copy(teacher, swapped.parent))
    assert "symbol 4" in given and given == beside


def test_a_teacher_with_no_dictionary_must_translate_the_pairs(folder, student, teacher, tmp_path):
    state = torch.load(teacher, weights_only=True)
    path = tmp_path / "teacher.pt"
    state["cfg"]["task"]["data"] = str(tmp_path / "gone")
    torch.save(state, path)
    ext("explain", folder, "--path", student, "--teacher", path, "--npd-samples", 2, "--text", "a")
    table = state["model"]["encoder.embed_tokens.weight"]  # All three are this one tensor.
    table[4:] = table[4:].roll(1, dims=0)
    torch.save(state, path)
    assert "cannot translate the pairs" in ext_error("distill", folder, "--teacher", path)
    for file in folder.glob("*.idx"):
        file.unlink()
    flags = ["--path", student, "--teacher", path, "--out", tmp_path / "out"]
    assert "has no pairs to try it on" in ext_error("export", folder, *flags)


def test_mistakes_name_their_remedy(prepared, aligned, teacher, student, tmp_path):
    for message, run in (
        ("--task translation_distill", lambda: stock("generate", aligned, "--path", student)),
        ("needs a --teacher", lambda: generate(aligned, student, "--npd-samples", 2)),
        ("between 0 and 1000", lambda: generate(aligned, student, "--npd-samples", 1001)),
        ("one --path", lambda: generate(aligned, f"{student}:{teacher}")),
        ("fairseq-ext align", lambda: train(prepared, tmp_path, *STUDENT)),
        ("autoregressive", lambda: train(aligned, tmp_path, *STUDENT, "--teacher", student)),
        (
            "align --targets references",
            lambda: train(aligned, tmp_path, *STUDENT, "--train-targets", "references"),
        ),
        (
            "--criterion nat_fertility_loss",
            lambda: train(aligned, tmp_path, *STUDENT, "--criterion", "cross_entropy"),
        ),
        (
            "nat_fertility --arch",
            lambda: train(aligned, tmp_path, *TEACHER, "--criterion", "nat_fertility_loss"),
        ),
    ):
        with pytest.raises(InputError, match=message):
            run()


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_checkpoint_is_named(folder, teacher, tmp_path, share):
    whole = teacher.read_bytes()
    (tmp_path / "cut.pt").write_bytes(whole[: int(share * len(whole))])
    assert "cut.pt is truncated" in ext_error("distill", folder, "--teacher", tmp_path / "cut.pt")
