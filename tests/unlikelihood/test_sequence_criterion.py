from itertools import pairwise

import pytest
import torch

from fairseq_ext import InputError
from fairseq_ext.generate.rules import GREEDY
from tests import twins
from tests.support import (
    ADAPTIVE,
    EOS,
    LM,
    PAD,
    TEACHER,
    assert_same_loss,
    batch,
    build,
    ext,
    ext_json,
    random_rows,
    train,
    weights,
)

SEQ = ["--criterion", "unlikelihood_seq", "--ul-seq-rate", 1, "--ul-ngram", 2]
SEQ += ["--ul-prefix-length", 3, "--ul-continuation-length", 12]
TEXT = batch(random_rows([31, 5, 2]))
ROWS = TEXT["net_input"]["src_tokens"].tolist()
PREFIXES = [ROWS[0][:3], ROWS[0][3:6], ROWS[1][:3]]


def loss_of(*flags, sample=TEXT):
    model, criterion = build(*LM, *SEQ, *flags)
    return criterion(model, sample)


@pytest.mark.parametrize("count_prefix", [False, True])
def test_matches_stepping_under_autograd(count_prefix):
    flags = ["--ul-count-prefix"] if count_prefix else []
    model, criterion = build(*LM, *SEQ, *flags)
    loss, size, _ = criterion(model, TEXT)
    plain = sum(twins.sequence_loss(model, prefix, 12, 2, count_prefix) for prefix in PREFIXES)
    assert_same_loss(loss, plain, model.parameters())
    assert size == 3 * 12


@pytest.mark.parametrize("detours", [0, 1])
@pytest.mark.parametrize("flags", [[], ["--ul-count-prefix"], ["--ul-pairwise"]])
def test_completions_match_stepping_under_autograd(detours, flags):
    rule = ["--ul-candidates", "completion", "--ul-detour-prob", detours]
    model, criterion = build(*LM, *SEQ, *rule, *flags)
    count_prefix = "--ul-count-prefix" in flags
    plain = 0
    for prefix in PREFIXES:
        tokens = list(prefix)
        for _ in range(12):
            scores = twins.allowed_next(model, tokens)
            seen = tokens if count_prefix else tokens[3:]
            best = int(scores.argmax())
            repeats = [second for first, second in pairwise(seen) if first == tokens[-1]]
            scores[repeats] = -torch.inf
            other = int(scores.argmax())
            logits = twins.next_logits(model, tokens)
            if best in repeats and "--ul-pairwise" in flags:
                plain = plain - twins.log_one_minus(logits[[best, other]], 0)
            elif best in repeats:
                plain = plain - twins.log_one_minus(logits, best)
            tokens.append(other if detours else best)
    assert_same_loss(criterion(model, TEXT)[0], plain, model.parameters())


def test_adaptive_softmax_gives_the_true_penalty():
    model, criterion = build(*LM, *ADAPTIVE, *SEQ)
    with torch.no_grad():
        plain = sum(twins.sequence_loss(model, prefix, 12, 2) for prefix in PREFIXES)
    torch.testing.assert_close(criterion(model, TEXT)[0], plain)


def test_decoding_has_no_dropout_and_leaves_the_model_training():
    model, criterion = build(*LM, *SEQ, "--dropout", 0.5)
    rollout = criterion.rollouts.roll_out(model, TEXT, None, GREEDY)
    assert rollout.prefixes.tolist() == PREFIXES and model.decoder.training
    assert rollout.tokens.tolist() == [twins.beam_search(model.eval(), p, 12) for p in PREFIXES]


def test_more_prefixes_a_row():
    assert loss_of("--ul-prefixes-per-row", 4)[1] == (4 + 1) * 12


def test_a_batch_with_no_prefix_and_validation_take_the_token_loss():
    model, criterion = build(*LM, *SEQ)
    _, token = build(*LM, "--criterion", "unlikelihood_token")
    short = batch(random_rows([2, 2]))
    assert criterion(model, short)[0] == token(model, short)[0]
    assert criterion(model.eval(), TEXT)[0] == token(model, TEXT)[0]


def test_the_draw_depends_on_the_seed_alone_and_all_logs_have_the_same_keys():
    model, criterion = build(*LM, *SEQ, "--ul-seq-rate", 0.25)
    logs = []
    for seed in range(60):
        torch.manual_seed(seed)
        first = criterion(model, TEXT)[2]
        torch.rand(5)
        second = criterion(model, batch(random_rows([4], seed)))[2]
        assert bool(first["seq_tokens"]) == bool(second["seq_tokens"])
        logs += [first, second]
    assert 8 <= sum(bool(log["seq_tokens"]) for log in logs[::2]) <= 22
    # fairseq adds the ranks' logs up as one flat buffer, in the order of their keys.
    assert len({tuple(log) for log in logs}) == 1
    assert all(torch.as_tensor(value).dim() == 0 for log in logs for value in log.values())


def test_weight_and_joint_updates():
    sequence = loss_of()[0]
    token = loss_of("--ul-seq-rate", 0)[0]
    loss, size, _ = loss_of("--ul-joint", "--ul-seq-weight", 0.25)
    torch.testing.assert_close(loss, token + 0.25 * sequence)
    assert size == TEXT["ntokens"] + 36


def test_random_candidates_and_token_lists():
    every = loss_of("--ul-candidates", "random", "--ul-penalize-prob", 1)[0]
    symbols = " ".join(["<s>", "</s>", "<unk>", *(f"w{i}" for i in range(4, 16))])
    assert loss_of("--ul-candidates", "random", "--ul-penalize-prob", 0)[0] == 0
    assert 0 < loss_of("--ul-onsets-only")[0] < loss_of()[0] < every
    assert loss_of("--ul-always-penalize", symbols)[0] == every
    assert loss_of("--ul-never-penalize", symbols)[0] == 0


def test_a_translation_is_continued_from_its_source():
    sources = random_rows([6, 3], seed=1, end=[EOS])
    sample = batch(random_rows([8, 5], end=[EOS]), sources)
    model, criterion = build(*TEACHER, *SEQ, "--ul-prefix-length", 1)
    plain = 0
    count = 0
    for source in sources:
        tokens = [EOS]
        while len(tokens) <= 12 and EOS not in tokens[1:]:
            tokens.append(int(twins.allowed_next(model, tokens, source=source).argmax()))
        for t, mark in enumerate(twins.repeat_mask(tokens[1:], 2), 1):
            if mark:
                scores = twins.next_logits(model, tokens[:t], source)
                plain = plain - twins.log_one_minus(scores, tokens[t])
            count = count + 1
        assert PAD not in tokens
    loss, size, _ = criterion(model, sample)
    assert_same_loss(loss, plain, model.parameters())
    assert size == count


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ul-seq-rate", 1.5], "between 0 and 1"),
        (["--ul-continuation-length", 2], "at least 3"),
        (["--ul-true-kl-weight", "inf"], "must be finite"),
        (["--ul-true-rows", 0], "at least 1"),
        (["--ul-kl-weight", 1], "needs --finetune-from-model"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        build(*LM, *SEQ, *flags)


def fine_tune(tales, language_model, out, *flags, updates=2):
    shape = ext("model-flags", language_model).split()
    start = ["--finetune-from-model", language_model, "--tokens-per-sample", 60]
    lengths = ["--ul-prefix-length", 10, "--ul-continuation-length", 40]
    method = ["--task", "language_modeling", "--criterion", "unlikelihood_seq", *lengths]
    return train(tales, out, *shape, *start, *method, *flags, updates=updates)


def test_fine_tuning_lowers_repetition(tales, language_model, tmp_path):
    flags = ["--ul-valid-prefixes", 4, "--validate-interval", 1000, "--save-interval", 1000]
    run = fine_tune(tales, language_model, tmp_path, *flags, updates=60)
    paths = ["--path", language_model, "--path", run.path]
    lengths = ["--prefix-length", 10, "--continuation-length", 40]
    _, before, after = ext_json("evaluate-lm", tales, *paths, *lengths)["rows"]
    assert after["seq-rep-4"] < before["seq-rep-4"] / 2
    assert run.valid[-1]["seq_rep_4"] < before["seq-rep-4"] / 2
    assert {"ppl", "ul_loss", "seq_loss", "seq_rep_4"} <= set(run.train[0])


@pytest.mark.parametrize(
    ("flag", "key"), [("--ul-kl-weight", "kl_loss"), ("--ul-true-kl-weight", "true_kl_loss")]
)
def test_a_kl_penalty_holds_the_model_near_its_start(tales, language_model, tmp_path, flag, key):
    def divergence(weight):
        flags = ["--ul-seq-rate", 1, flag, weight]
        run = fine_tune(tales, language_model, tmp_path / str(weight), *flags, updates=15)
        assert weights(run.path).keys() == weights(language_model).keys()
        assert torch.load(run.path, weights_only=True)["criterion"] is None
        return run.train[-1][key]

    assert 0 < divergence(10) < divergence(0.001) / 2


@pytest.mark.parametrize(
    "flags",
    [
        ["--fp16", "--fp16-no-flatten-grads", "--fp16-init-scale", 1],
        ["--fast-cpu", "--dropout", 0.1],
        ["--update-freq", 3, "--label-smoothing", 0.1, "--sentence-avg"],
        ["--sample-break-mode", "complete", "--max-target-positions", 300],
        ["--sample-break-mode", "complete_doc", "--max-target-positions", 300],
        ["--sample-break-mode", "eos", "--max-target-positions", 300],
    ],
    ids=lambda flags: " ".join(map(str, flags[:2])),
)
def test_trains_with_stock_options(tales, language_model, tmp_path, flags):
    run = fine_tune(tales, language_model, tmp_path, *flags, "--lr", 1e-3, updates=6)
    assert run.train[-1]["seq_loss"] > 0 and run.train[-1]["gnorm"] > 0
    assert all(tensor.isfinite().all() for tensor in weights(run.path).values())


@pytest.mark.parametrize("flags", [[], ["--checkpoint-activations"], ADAPTIVE], ids=str)
def test_continuations_are_scored_as_they_were_decoded_without_dropout(flags):
    noise = ["--dropout", 0.4, "--attention-dropout", 0.3, "--adaptive-softmax-dropout", 0.3]
    found = []
    for more in (noise, []):
        model, criterion = build(*LM, *SEQ, *flags, *more)
        loss = criterion(model, TEXT)[0]
        loss.backward()
        found.append([loss, *(weight.grad for weight in model.parameters())])
        assert all(module.training for module in model.modules())
    torch.testing.assert_close(*found)


def test_the_likelihood_of_a_joint_update_keeps_its_dropout():
    logs = [loss_of("--ul-joint", "--dropout", rate)[2] for rate in (0, 0.4)]
    assert logs[0]["seq_loss"] == logs[1]["seq_loss"] and logs[0]["nll_loss"] != logs[1]["nll_loss"]


@pytest.mark.parametrize(
    ("length", "given"), [(30, []), (50, []), (30, ["--ul-prefix-length", 40])]
)
def test_rows_too_short_for_the_default_prefix_get_a_shorter_one(
    tales, tmp_path, caplog, length, given
):
    flags = [*LM, *SEQ[:2], "--ul-seq-rate", 1, "--disable-validation", "--no-save", *given]
    flags += ["--ul-continuation-length", 8, "--tokens-per-sample", length]
    log = train(tales, tmp_path, *flags, updates=1).train[-1]
    assert ("the longest has 30" in caplog.text) == (log.get("seq_loss") is None) == bool(given)
    assert caplog.text.count("lower --ul-prefix-length") == bool(given)


def test_it_trains_with_the_mbart_task(prepared, tmp_path):
    task = [
        "--task",
        "translation_from_pretrained_bart",
        "--langs",
        "en,xx",
        "--arch",
        "mbart_base",
    ]
    flags = [*TEACHER[4:], *SEQ[:6], "--ul-continuation-length", 12, "--no-save"]
    run = train(prepared, tmp_path, *task, *flags, updates=1)
    assert run.train[0]["seq_loss"] > 0 and run.valid[0]["nll_loss"] > 0
