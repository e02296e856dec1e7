import random
from collections import Counter
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fairseq import options, tasks

from fairseq_ext import InputError
from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.generate.rules import GREEDY, Generated
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.unlikelihood.chat import answers
from fairseq_ext.unlikelihood.chat.dataset import plan_rounds
from fairseq_ext.unlikelihood.chat.rehearsal import Rehearsal, batch_of_repeats
from tests import twins
from tests.chat import (
    CHAT,
    END_OF_TURN,
    PAIRS,
    PLAIN,
    THINKING,
    generate,
    import_chat,
    save_tiny,
    tiny_network,
    train_chat,
    write_json,
)
from tests.support import LM, assert_same_loss, ext, ext_json, stock, train, weights


def build(data, *flags):
    """The model with weights that have moved a little, its criterion, and a batch."""
    words = map(str, [data, *CHAT, *PLAIN, *flags])
    args = options.parse_args_and_arch(options.get_training_parser(), list(words))
    task = tasks.setup_task(args)
    model = task.build_model(args)
    criterion = task.build_criterion(args)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    task.load_dataset("train")
    dataset = task.dataset("train")
    return model.train(), criterion, dataset.collater([dataset[i] for i in (0, 4, 8)]), dataset


def logits_of(network, prompt, answer):
    return network(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]


@pytest.mark.parametrize(("kind", "rank"), [("llama", 0), ("llama", 2), ("gemma2", 2)])
def test_the_sequence_loss_matches_a_loop(tmp_path, kind, rank):
    data = import_chat(save_tiny(tmp_path / "model", kind), tmp_path, answers=False)
    flags = ["--lora-rank", rank, "--ul-seq-weight", 2, "--ul-kl-weight", 3]
    with mock.patch.object(answers, "load_checkpoint", wraps=answers.load_checkpoint) as copies:
        model, criterion, sample, dataset = build(data, *flags)
    assert copies.call_count == (0 if rank else 1)
    with mock.patch("fairseq_ext.ops.loops.structured_spans", return_value=()):
        loss, size, log = criterion(model, sample)

    network = model.decoder.network.eval()
    start = tiny_network(kind)
    plain = 0
    tokens = 0
    for prompt in (dataset.examples[i].prompt for i in (0, 4, 8)):
        answer = generate(network, prompt, 16)
        ours = logits_of(network, prompt, answer)
        theirs = logits_of(start, prompt, answer).detach()
        marked = twins.loop_mask(answer, 2, prompt)
        plain = plain + 2 * twins.pairwise_loss(ours, answer, marked, 2)
        tokens = tokens + len(answer)
        for t, token in enumerate(answer):
            kept = (torch.arange(324) != token) | (not marked[t])
            p = theirs[t, kept].log_softmax(dim=0)
            q = ours[t, kept].log_softmax(dim=0)
            plain = plain + 3 * (p.exp() * (p - q)).sum()
    assert size == tokens == log["ntokens"] and log["seq_loss"] > 0 and log["nll_tokens"] == 0
    assert_same_loss(loss / size, plain / size, model.parameters())


@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_likelihood_is_taken_on_given_answers_alone(tmp_path, kind):
    records = [{"prompt": p, "completion": a if i else None} for i, (p, a) in enumerate(PAIRS)]
    file = write_json(tmp_path / "a.jsonl", records)
    source = save_tiny(tmp_path / "model", kind)
    ext("import-hf", source, "--out", tmp_path / "data", "--train", file)
    model, criterion, sample, dataset = build(
        tmp_path / "data", "--ul-seq-rate", 0, "--ul-alpha", 0
    )
    loss, size, _ = criterion(model, sample)
    examples = [dataset.examples[i] for i in (4, 8)]
    network = model.decoder.network
    logits = torch.cat([logits_of(network, e.prompt, e.answer) for e in examples])
    targets = torch.tensor([token for e in examples for token in e.answer])
    assert size == len(targets)
    assert_same_loss(loss / size, F.cross_entropy(logits, targets), model.parameters())


@pytest.mark.parametrize("opening", [1, 3])
def test_a_sampled_opening_varies_training_answers_and_the_rest_is_greedy(chat, opening):
    model, criterion, sample, dataset = build(chat, "--sampled-opening", opening)
    network = model.decoder.network
    prompts = [dataset.examples[i].prompt for i in (0, 4, 8)]
    sampled = set()
    for _ in range(4):
        rows = criterion.rollouts.roll_out(model.train(), sample, None, GREEDY).tokens
        for prompt, row in zip(prompts, rows, strict=True):
            answer = row[row >= 0].tolist()
            best = logits_of(network.eval(), prompt, answer).argmax(dim=1).tolist()
            sampled |= {t for t, token in enumerate(answer) if token != best[t]}
    assert sampled == {*range(opening)}
    rows = criterion.rollouts.roll_out(model.eval(), sample, None, GREEDY).tokens
    assert [row[row >= 0].tolist() for row in rows] == [generate(network, p, 16) for p in prompts]


def test_the_end_of_a_turn_is_never_penalised(chat):
    flags = ["--ul-candidates", "random", "--ul-penalize-prob", 1, "--ul-seq-rate", 1]
    model, criterion, sample, _ = build(chat, *flags, "--ul-kl-weight", 0)
    for answer, is_penalised in (([END_OF_TURN], False), ([9, END_OF_TURN], True)):
        given = [Generated(torch.tensor(answer))] * 3
        with mock.patch.object(criterion.rollouts, "_generate", return_value=given):
            assert bool(criterion(model, sample)[0]) == is_penalised


def test_prompts_alone_turn_the_model_from_the_loops_that_it_wrote(tmp_path):
    """A random model then finds other loops, so only a real one shows the cure itself."""
    data = import_chat(save_tiny(tmp_path / "model", initializer_range=0.1), tmp_path, False)
    flags = ["--lora-rank", 8, "--batch-size", 9, "--answer-reuse", 12, "--lr", 0.02]
    with mock.patch("fairseq_ext.ops.loops.structured_spans", return_value=()):
        run = train_chat(data, tmp_path / "run", *PLAIN, *flags, updates=12)
    assert {"loop", "end", "loss"} <= set(run.valid[-1]) and "ppl" not in run.valid[-1]
    paths = ["--path", data / "model.pt", "--path", run.path]
    before, after = ext_json("evaluate-lm", data, *paths, "--continuation-length", 16)["rows"]
    assert before["seq-rep-4"] > 0.5
    assert not {*before["continuations"]} & {*after["continuations"]}


def test_each_answer_is_decoded_once_and_used_as_often_as_asked(chat, tmp_path):
    flags = ["--ul-seq-rate", 1, "--answer-reuse", 3, "--answers-at-once", 5]
    stock_answers = answers.generate_all
    with mock.patch.object(answers, "generate_all", wraps=stock_answers) as spy:
        run = train_chat(chat, tmp_path, *flags, "--disable-validation", updates=18)
    assert [len(call.args[1]) for call in spy.call_args_list] == [6, 3, 6, 3]
    assert [log["num_updates"] for log in run.train] == [9, 18]


@pytest.mark.parametrize(("ranks", "size"), [(1, 7), (2, 7), (3, 100), (20, 1)])
def test_rounds_give_each_rank_its_own_prompts(ranks, size):
    batches = np.array_split(np.arange(40), 13)
    plan = plan_rounds(batches, 1, np.random.default_rng(0), size, 2, ranks)
    assert Counter(draw.id for batch in plan for draw in batch) == dict.fromkeys(range(40), 2)
    for rank in range(ranks):
        draws = [draw for batch in plan[rank::ranks] for draw in batch]
        assert {d.id for d in draws} == {i for d in draws for i in d.round.ids}
        changes = [b.round for a, b in pairwise(draws) if a.round != b.round]
        assert len(changes) == max(len({d.round for d in draws}) - 1, 0)


@pytest.mark.parametrize(
    ("kind", "flag"), [("quotations", "--quotations"), ("structured_texts", "--frames")]
)
def test_rehearsals_add_the_likelihood_of_their_repeats(tmp_path, kind, flag):
    data = import_chat(save_tiny(tmp_path / "model", max_position_embeddings=2000), tmp_path)
    model, criterion, sample, _ = build(data, "--ul-seq-rate", 0, flag, 3)
    examples = getattr(criterion.rollouts.rehearsal, kind)(3, random.Random(0))
    with mock.patch.object(criterion.rollouts.rehearsal, kind, side_effect=[examples, []]):
        loss, size, _ = criterion(model, sample)
        without, fewer, _ = criterion(model, sample)
    losses = []
    for example in examples:
        logits = logits_of(model.decoder.network, example.context, example.answer)
        each = F.cross_entropy(logits, torch.tensor(example.answer), reduction="none")
        pairs = []
        text = example.context + example.answer
        fours = [text[end - 3 : end + 1] for end in range(3, len(text))]
        for t, pair in enumerate(pairwise([None, *example.answer])):
            place = len(example.context) + t - 3
            is_quoted = kind == "quotations" and fours[place] in fours[:place]
            is_quoted &= t < len(example.answer) - 1
            if pair in pairs or is_quoted:
                losses.append(each[t])
            pairs.append(pair)
    assert len(examples) == 3 and size - fewer == len(losses)
    assert_same_loss((loss - without) / len(losses), torch.stack(losses).mean(), model.parameters())


def test_every_batch_logs_the_same_keys_in_the_same_order(tmp_path):
    data = import_chat(save_tiny(tmp_path / "model", max_position_embeddings=2000), tmp_path)
    model, criterion, sample, _ = build(data, "--ul-seq-rate", 1, "--quotations", 3)
    _, _, trained = criterion(model, sample)
    _, _, dummy = criterion(model, sample | {"is_dummy": True})
    _, _, validated = criterion(model.eval(), sample)
    assert trained["answers"] == 3 and trained["quote_tokens"] > 0
    assert dummy["answers"] == 0 and validated["quote_tokens"] == 0
    assert list(trained) == list(dummy) == list(validated)


def test_short_prompts_give_quotations_whose_start_is_never_scored_after_thinking(tmp_path):
    template = Template.load(save_tiny(tmp_path, template=THINKING, max_position_embeddings=999))
    examples = Rehearsal([Conversation("", "Hi.")], template).quotations(9, random.Random(0))
    for example, row in zip(examples, batch_of_repeats(examples, 2, 4)["target"], strict=True):
        thought, passage = template.decode_answer(example.answer).split("</think>\n\n")
        start = len(example.context) - 1 + len(template.encode_text(f"{thought}</think>\n\n"))
        assert passage in template.decode_answer(example.prompt)
        assert (row[start : start + 2] < 0).all() and (row[start:] >= 0).any()


def test_the_defaults_are_the_cures_and_take_short_prompts(tiny_llama, tmp_path):
    file = write_json(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "Hello."}])
    ext("import-hf", tiny_llama, "--out", tmp_path / "data", "--train", file)
    flags = [*CHAT[:8], "--disable-validation"]
    log = train(tmp_path / "data", tmp_path / "run", *flags).train[-1]
    assert log["quote_loss"] > 0 and log["frame_loss"] > 0 and not log.get("nll_loss")


@pytest.mark.parametrize(
    "flags",
    [
        ["--ul-candidates", "repeat", "--ul-count-prefix", "--ul-valid-prefixes", 4],
        ["--ul-candidates", "completion", "--ul-pairwise", "--ul-joint", "--lora-rank", 2],
        ["--ul-onsets-only", "--fast-cpu", "--lora-rank", 2, "--max-tokens", 5],
        ["--bf16", "--lora-rank", 2, "--quotations", 1],
    ],
)
def test_other_settings_train_and_validate(chat, tmp_path, flags):
    run = train_chat(chat, tmp_path, "--ul-seq-rate", 1, *flags)
    assert run.train[-1]["seq_loss"] > 0 and run.valid[-1]["ppl"] > 1
    assert ("loop" in run.valid[-1]) == ("--ul-valid-prefixes" in flags)


def test_the_token_criterion_and_stock_validation(chat, tmp_path):
    run = train(chat, tmp_path, *CHAT[:4], "--criterion", "unlikelihood_token")
    row = ext_json("evaluate-lm", chat, "--path", run.path, "--continuation-length", 1)["rows"][1]
    assert run.valid[-1]["ppl"] == pytest.approx(row["ppl"], rel=2e-3)
    with mock.patch("fairseq.logging.progress_bar.JsonProgressBar.print") as shown:
        stock(
            "validate",
            chat,
            "--path",
            run.path,
            "--batch-size",
            4,
            "--log-format",
            "json",
            "--task",
            "chat",
        )
    assert shown.call_args.args[0]["ppl"] == pytest.approx(row["ppl"], rel=2e-3)


def test_a_run_resumed_between_rounds_matches_an_unbroken_one(chat, tmp_path):
    flags = ["--lora-rank", 2, "--answers-at-once", 5, "--quotations", 1, "--disable-validation"]
    flags += ["--sampled-opening", 2]
    train_chat(chat, tmp_path / "broken", *flags, updates=10)
    runs = (train_chat(chat, tmp_path / run, *flags, updates=13) for run in ("broken", "whole"))
    torch.testing.assert_close(*(weights(run.path) for run in runs), atol=0, rtol=0)


def test_mistakes(chat, tiny_llama, tales, tmp_path):
    bare = import_chat(tiny_llama, tmp_path, answers=False)
    for data, flags, message in (
        (tales, [], "is no chat folder"),
        (bare, ["--ul-seq-rate", 0], "has no answers"),
        (chat, ["--lora-alpha", 4], "need --lora-rank"),
        (chat, ["--lora-rank", 2, "--lora-modules", "lm_head"], "'lm_head' is no layer"),
        (chat, ["--ul-always-penalize", "<|end|>"], "the end of a turn"),
        (chat, ["--ul-prefix-length", 5], "gives whole prompts"),
        (chat, ["--ul-count-prefix"], "allows quotations"),
        (chat, ["--ul-candidates", "completion", "--sampled-opening", 2], "by its detours"),
        (chat, ["--sampled-opening", -1], "--sampled-opening"),
    ):
        with pytest.raises(InputError, match=message):
            build(data, *flags)
    for data, flags, message in (
        (chat, [*CHAT, "--valid-subset", "dev"], "train with --disable-validation"),
        (chat, CHAT[:4], "needs --criterion unlikelihood_seq"),
        (chat, [*CHAT[:2], "--arch", "transformer"], "needs --arch hf_causal_lm"),
        (tales, [*LM[:2], *CHAT[2:4]], "needs --task chat"),
    ):
        with pytest.raises(InputError, match=message):
            train(data, tmp_path / "run", *flags)
