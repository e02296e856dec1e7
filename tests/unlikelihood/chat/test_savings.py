"""What makes a cure cheaper: each saving against the plain form that it stands for."""

import logging
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fairseq_ext.generate.rules import GREEDY, Generated, Progress
from fairseq_ext.ops.pairwise import linear_token_leads, token_leads
from fairseq_ext.ops.repetition import without_starts
from fairseq_ext.unlikelihood.chat import answers, task
from tests.chat import (
    END_OF_TURN,
    PLAIN,
    SHAPES,
    generate,
    import_chat,
    save_tiny,
    tiny_network,
    tiny_tokenizer,
    train_chat,
)
from tests.support import assert_same_loss, weights
from tests.unlikelihood.chat.test_chat import build, logits_of

UPPER_BLOCK = ["--lora-rank", 2, "--lora-last-blocks", 1]


@pytest.fixture(autouse=True)
def all_text_is_prose(monkeypatch):
    monkeypatch.setattr("fairseq_ext.ops.loops.structured_spans", lambda _: ())


def loss_of(model, criterion, sample, rollout):
    with mock.patch.object(criterion.rollouts, "roll_out", return_value=rollout):
        loss, size, _ = criterion(model, sample)
    return loss / size


@pytest.mark.parametrize("kind", [kind for kind in SHAPES if kind != "openai-gpt"])
def test_an_update_takes_the_lower_blocks_from_decoding(tmp_path, kind):
    data = import_chat(save_tiny(tmp_path / "model", kind), tmp_path, answers=False)
    model, criterion, sample, _ = build(data, *UPPER_BLOCK)
    rollout = criterion.rollouts.roll_out(model, sample, None, GREEDY)
    calls = []
    with model.decoder.blocks[0].register_forward_hook(lambda *_: calls.append(1)):
        short = loss_of(model, criterion, sample, rollout)
        assert not calls
        del rollout.inputs["lower_states"]
        whole = loss_of(model, criterion, sample, rollout)
        assert calls
    assert_same_loss(short, whole, model.parameters(), tolerance=2e-5)


def test_a_model_whose_blocks_share_more_than_states_runs_them_all(chat):
    model, criterion, sample, _ = build(chat, *UPPER_BLOCK)
    lower, upper = model.decoder.blocks
    shared = []
    lower.register_forward_hook(lambda *_: shared.append(1))
    upper.register_forward_hook(lambda _block, _inputs, output: output + shared.pop())
    model.decoder.reuse_lower_blocks(1)
    assert "lower_states" not in criterion.rollouts.roll_out(model, sample, None, GREEDY).inputs


def test_a_model_with_an_adapter_below_its_blocks_runs_them_all(tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 8}
    monkeypatch.setitem(SHAPES, "opt", sizes | {"word_embed_proj_dim": 8})
    data = import_chat(save_tiny(tmp_path / "model", "opt"), tmp_path)
    model, criterion, sample, _ = build(data, *UPPER_BLOCK)
    assert any("project_in.lora_A" in name for name in model.state_dict())
    assert "lower_states" not in criterion.rollouts.roll_out(model, sample, None, GREEDY).inputs


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("llama", UPPER_BLOCK), ("gpt2", []), ("gemma2", ["--lora-rank", 2, "--fast-cpu"])],
)
def test_checkpointing_keeps_less_and_changes_no_gradient(tmp_path, kind, flags):
    """GPT-2 has dropout, which is off for the answers and on for the given ones."""
    data = import_chat(save_tiny(tmp_path / "model", kind), tmp_path)
    gradients = []
    kept = []
    for more in ([], ["--checkpoint-activations"]):
        torch.manual_seed(0)
        model, criterion, sample, _ = build(data, *flags, "--ul-joint", *more)
        sizes = []

        def count(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss, _, _ = criterion(model, sample)
        loss.backward()
        gradients.append([weight.grad for weight in model.parameters() if weight.requires_grad])
        kept.append(sum(sizes))
    torch.testing.assert_close(*gradients)
    assert kept[1] < kept[0]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_sampled_kl_term_averages_to_the_whole(tmp_path, kind):
    """Samples of a quarter each that together take every position once."""
    data = import_chat(save_tiny(tmp_path / "model", kind), tmp_path, answers=False)
    flags = ["--lora-rank", 2, "--ul-seq-weight", 0]
    model, whole, sample, _ = build(data, *flags)
    _, sampled, _, _ = build(data, *flags, "--ul-kl-share", 0.25)
    rollout = whole.rollouts.roll_out(model, sample, None, GREEDY)
    positions = int((rollout.tokens >= 0).sum())
    assert positions % 4 == 0
    parts = []
    for start in range(0, positions, positions // 4):
        with mock.patch("torch.randperm", return_value=torch.arange(positions).roll(-start)):
            parts.append(loss_of(model, sampled, sample, rollout))
    assert parts[0] != parts[1]
    assert_same_loss(sum(parts) / 4, loss_of(model, whole, sample, rollout), model.parameters())


@pytest.mark.parametrize(("kind", "limit"), [("llama", 16), ("llama", 5), ("gemma2", 16)])
def test_the_kl_term_of_the_given_answers_matches_a_loop(tmp_path, kind, limit):
    """The second answer is missing, and the last six tokens of the third are a repeat."""
    data = import_chat(save_tiny(tmp_path / "model", kind), tmp_path)
    flags = ["--lora-rank", 2, "--ul-seq-weight", 0, "--ul-kl-weight", 0, "--ul-true-kl-weight", 3]
    model, criterion, _, dataset = build(data, *flags, "--ul-continuation-length", limit)
    given = {0: [9, 8, 7, END_OF_TURN], 4: [], 8: [9, 8] * 4}
    for number, answer in given.items():
        dataset.examples[number] = dataset.examples[number]._replace(answer=answer)
    loss, size, log = criterion(model, dataset.collater([dataset[number] for number in given]))

    plain = 0
    for number in (0, 8):
        context, answer = dataset.examples[number].context, given[number][:limit]
        ours = logits_of(model.decoder.network.eval(), context, answer)
        theirs = logits_of(tiny_network(kind), context, answer).detach()
        for place, token in enumerate(answer):
            is_kept = torch.ones(ours.size(1), dtype=torch.bool)
            is_kept[token] = number == 0 or place < 2
            before = theirs[place, is_kept].log_softmax(dim=0)
            after = ours[place, is_kept].log_softmax(dim=0)
            plain = plain + (before.exp() * (before - after)).sum()
    assert log["true_kl_tokens"] == 4 + min(limit, 8) and log["kl_tokens"] == 0
    assert_same_loss(loss / size, 3 * plain / size, model.parameters())


def test_a_share_of_the_given_answers_averages_to_the_whole(chat):
    flags = ["--lora-rank", 2, "--ul-true-kl-weight", 1]
    model, whole, sample, _ = build(chat, *flags)
    _, sampled, _, _ = build(chat, *flags, "--ul-true-rows", 1)
    parts = []
    for row in range(3):
        with mock.patch("torch.randperm", return_value=torch.arange(3).roll(-row)):
            parts.append(sampled._true_text_divergence(model, sample).total)
    assert parts[0] != parts[1]
    expected = whole._true_text_divergence(model, sample).total
    assert_same_loss(sum(parts) / 3, expected, model.parameters())


def test_an_update_scores_every_marked_answer_and_the_shortest_of_the_others(chat):
    texts = [[9, 8, 7, END_OF_TURN], [6, 5, END_OF_TURN], [9, 8] * 4]
    given = [Generated(torch.tensor(text)) for text in texts]
    model, criterion, sample, _ = build(chat, "--ul-unmarked-rows", 1)
    with mock.patch.object(criterion.rollouts, "_generate", return_value=given):
        loss, size, log = criterion(model, sample)
    assert size == 3 + 8 and log["answers"] == 3 and log["seq_loss"] > 0
    criterion.cfg.ul_unmarked_rows = None
    without_first = sample | {"prompts": sample["prompts"][1:]}
    with mock.patch.object(criterion.rollouts, "_generate", return_value=given[1:]):
        plain, _, _ = criterion(model, without_first)
    assert_same_loss(loss / size, plain / size, model.parameters())


@pytest.mark.parametrize("has_rivals", [False, True])
def test_leads_from_features_match_those_from_logits(has_rivals):
    torch.manual_seed(0)
    features = torch.randn(600, 6, requires_grad=True)
    weight = torch.randn(9, 6, requires_grad=True)
    tokens = torch.randint(9, (600,))
    rivals = torch.randint(9, (600,)) if has_rivals else None
    ours = linear_token_leads(features, weight, tokens, rivals)
    theirs = token_leads(features @ weight.T, tokens, rivals)
    assert_same_loss(ours.sin().sum(), theirs.sin().sum(), [features, weight], tolerance=1e-3)


@pytest.mark.parametrize(("loops", "updates"), [([], 13), ([1], 19), ([1, 3, 5], 30)])
def test_training_stops_and_saves_when_fresh_answers_have_ceased_to_loop(
    chat, tmp_path, caplog, loops, updates
):
    """A round has all 9 prompts, and 6 updates. `loops` are the rounds that have a loop."""
    rounds = []

    def answer(_self, _model, prompts, _rule):
        rounds.append(1)
        first = (
            tiny_tokenizer().encode("Name two " * 50) if len(rounds) in loops else [9, END_OF_TURN]
        )
        rest = [[9, END_OF_TURN]] * (len(prompts) - 1)
        return [Generated(torch.tensor(text)) for text in (first, *rest)]

    flags = [*PLAIN, "--stop-after-clean", 19, "--disable-validation", "--ul-kl-weight", 0]
    with mock.patch.object(answers.Answers, "_generate", answer), caplog.at_level(logging.INFO):
        run = train_chat(chat, tmp_path, *flags, updates=30)
    assert torch.load(run.path)["optimizer_history"][-1]["num_updates"] == updates
    assert ("the last 27 fresh answers had no loop" in caplog.text) == (updates < 30)


def test_every_second_answer_is_tempted_to_repeat_its_4_grams(chat):
    model, criterion, sample, dataset = build(chat, "--repeat-bonus", 9, "--sampled-opening", 0)
    prompt = dataset.examples[0].prompt
    network = model.decoder.network
    search = criterion.rollouts._settings.search
    for bonus, expected in ((0, 5), (1.9, 5), (2.1, 4)):
        written = torch.tensor([[1, 2, 3, 4, 1, 2, 3]] * 2)
        numbers = search.draw(2, 9)[:, 7]
        progress = Progress(written, written, numbers, torch.zeros(2, 1))
        scores = torch.tensor([[0.0, 0, 0, 0, 1, 3, 0]] * 2)
        chosen = replace(search, bonus=bonus).choose(scores, progress, 6).chosen
        assert chosen.tokens.tolist() == [5, expected]
    sample["round"] = {"epoch": 1, "ids": (0, 4, 8), "prompts": [prompt] * 3}
    rollout = criterion.rollouts.roll_out(model, sample, None, GREEDY)
    first = rollout.tokens[0]
    assert first[first >= 0].tolist() == generate(network.eval(), prompt, 16)
    log = criterion.rollouts.log(rollout)
    assert (log["answers"], log["fresh_answers"]) == (3, 2)
    assert criterion.rollouts.log(rollout)["fresh_answers"] == 0


def test_detours_tempt_no_answer_so_all_are_fresh(chat):
    flags = ["--repeat-bonus", 9, "--ul-candidates", "completion"]
    model, criterion, sample, _ = build(chat, *flags)
    sample["round"] = {"epoch": 1, "ids": (0, 4, 8), "prompts": [[5, 6, 7]] * 3}
    rollout = criterion.rollouts.roll_out(model, sample, None, criterion._search())
    assert criterion.rollouts.log(rollout)["fresh_answers"] == 3


def test_the_start_of_each_marked_stretch_is_spared(chat):
    mask = torch.tensor([[1, 1, 1, 0, 1, 1, 0, 1, 1, 1, 1]]).bool()
    assert without_starts(mask, 2).long().tolist() == [[0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 1]]
    given = [Generated(torch.tensor([9, 8] * 4))] * 3  # Its last six tokens are marked.
    for spared, is_penalised in ((4, True), (5, False)):  # The penalty needs two in a row.
        model, criterion, sample, _ = build(chat, "--ul-spared-start", spared)
        with mock.patch.object(criterion.rollouts, "_generate", return_value=given):
            assert bool(criterion(model, sample)[2]["seq_loss"]) == is_penalised


def test_a_fraction_of_a_rehearsal_is_its_mean():
    generator = random.Random(0)
    counts = [answers._draw_count(1.25, generator) for _ in range(2000)]
    assert set(counts) == {1, 2} and sum(counts) / 2000 == pytest.approx(1.25, abs=0.03)
    assert {answers._draw_count(2.0, generator) for _ in range(99)} == {2}


@pytest.fixture
def in_bfloat16(tmp_path):
    tiny_network().bfloat16().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return import_chat(tmp_path / "model", tmp_path)


@pytest.mark.parametrize(
    ("has_bfloat16", "flags", "frozen"),
    [
        (True, UPPER_BLOCK, torch.bfloat16),
        (False, UPPER_BLOCK, torch.float32),
        (True, [], torch.float32),
        (False, [*UPPER_BLOCK, "--fp16"], torch.float16),
    ],
)
def test_frozen_weights_are_loaded_in_their_own_precision_where_it_is_fast(
    in_bfloat16, has_bfloat16, flags, frozen
):
    with mock.patch.object(task, "computes_bfloat16", return_value=has_bfloat16):
        model, _, _, _ = build(in_bfloat16, *flags)
    precisions = {"lora_" in name: weight.dtype for name, weight in model.named_parameters()}
    assert precisions[False] == frozen and precisions.get(True, torch.float32) == torch.float32


def test_adapters_learn_the_same_beside_weights_in_bfloat16(in_bfloat16, tmp_path):
    flags = [*UPPER_BLOCK, "--ul-seq-rate", 0, "--optimizer", "sgd", "--lr", 0.1, "--fast-cpu"]
    learnt = []
    for has_bfloat16 in (True, False):
        with mock.patch.object(task, "computes_bfloat16", return_value=has_bfloat16):
            run = train_chat(in_bfloat16, tmp_path / str(has_bfloat16), *PLAIN, *flags)
        factors = [value for name, value in weights(run.path).items() if "lora_B" in name]
        learnt.append(torch.cat([factor.flatten() for factor in factors]))
    half, single = learnt
    assert half.dtype == torch.float32 and 0 < (half - single).norm() < 0.2 * single.norm()
