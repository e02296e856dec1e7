import itertools
from unittest import mock

import pytest
import torch

from fairseq_ext import InputError
from fairseq_ext.nat.training import finetune_criterion
from tests.support import (
    EOS,
    PAD,
    STORED,
    STUDENT,
    TEACHER,
    assert_same_loss,
    batch,
    build,
    padded,
    train,
)

SOURCES = [[5, 6, 7, EOS], [8, EOS]]
TARGETS = [[4, 9, 9, EOS], [10, 11, EOS]]
FERTILITIES = [[2, 0, 1, 1], [2, 1]]
RL_ONLY = ["--nat-no-kd", "--nat-no-bp", "--nat-lambda", 1, "--nat-rl-scale", 1]


@pytest.fixture(scope="module")
def judge():
    return build(*TEACHER, seed=1)[0].eval().requires_grad_(False)


def setup(judge, *flags):
    model, criterion = build(*STUDENT, "--criterion", "nat_finetune", *flags, teacher=judge)
    model.fertility_predictor.bias.data[3:] = -1e4
    return model, criterion


def sample(sources=SOURCES, targets=TARGETS, fertilities=FERTILITIES):
    return batch(targets, sources) | {"fertilities": padded(fertilities, left=True, value=0)}


def reward(model, judge, source, fertilities, tidy=False):
    """The paper's reward for one sentence, through the stock forward passes."""
    source = torch.tensor([source])
    features, _ = model.decoder(
        model.encode(source)[0], torch.tensor([fertilities]), sum(fertilities)
    )
    logits = model.decoder.output_layer(features[0])
    words = logits.detach().index_fill(1, torch.tensor([0, PAD, EOS]), -torch.inf).argmax(dim=1)
    if tidy:
        words[-1] = EOS
        kept = [t for t in range(len(words)) if t == 0 or words[t] != words[t - 1]]
        words = words[kept]
        logits = logits[kept]
    scores = judge(source, None, torch.tensor([[EOS, *words[:-1]]]))[0][0].log_softmax(dim=1)
    return (logits.softmax(dim=1) * scores).sum()


def outcomes(model, judge, source):
    """Each choice of 0 to 2 copies a word, its probability, and its mean reward for a token."""
    chances = model.encode(torch.tensor([source]))[1][0, :-1].softmax(dim=1)
    for choice in itertools.product(range(3), repeat=len(chances)):
        decoded = [*choice, 1]
        if not any(choice):
            decoded[int(chances[:, 0].argmin())] = 1
        with torch.no_grad():
            mean = reward(model, judge, source, decoded) / sum(decoded)
        yield choice, chances[range(len(choice)), choice].prod(), mean


def test_bp_and_kd_match_the_plain_forms(judge):
    model, criterion = setup(judge, "--nat-no-rl", "--nat-lambda", 0.4)
    kd = build(*STUDENT)[1](model, sample())[0]
    bp = sum(reward(model, judge, *pair) for pair in zip(SOURCES, FERTILITIES, strict=True))
    loss, size, log = criterion(model, sample())
    assert size == 7 and (log["kd"], log["bp"]) == pytest.approx((kd.item(), bp.item()), rel=1e-5)
    assert_same_loss(loss, 0.6 * kd - 0.4 * bp, model.parameters())


def test_with_spare_copies_the_teacher_reads_no_repeats(judge):
    model, criterion = setup(judge, "--nat-spare-copies", 1, STORED)
    copies = [[3, 1, 2, 1], [3, 1]]
    sources = padded(SOURCES)
    encoded, _ = model.encode(sources)
    teacher_features = criterion._scorer.encode_sources(sources, model)
    found = criterion._reward(model, teacher_features, encoded, padded(copies, value=0), 7).total
    plain = sum(
        reward(model, judge, *pair, tidy=True) for pair in zip(SOURCES, copies, strict=True)
    )
    assert_same_loss(found, plain, model.parameters())


def test_a_student_with_spare_copies_takes_no_bp(judge):
    found = []
    for flags in ([], ["--nat-no-bp"]):
        model, criterion = setup(judge, "--nat-spare-copies", 1, *flags)
        loss, _, log = criterion(model, sample())
        found.append((loss, log["bp_tokens"], log["rl_tokens"] > 0))
    assert found[0] == found[1] == (loss, 0, True)
    model, criterion = setup(judge, "--nat-spare-copies", 1, "--nat-no-rl", "--nat-no-kd")
    with pytest.raises(ValueError, match="takes no BP"):
        criterion(model, sample())


def test_the_reinforce_estimate_is_unbiased(judge):
    model, criterion = setup(judge, *RL_ONLY)
    source = [5, 6, EOS]
    target = [7, 8, 9, EOS]
    given = sample([source], [target], [[1, 2, 1]])
    chances = model.encode(torch.tensor([source]))[1][0].softmax(dim=1).detach()
    middles = chances.cumsum(dim=1) - chances / 2  # The uniform draws that give each fertility.
    estimate = exact = 0
    for choice, chance, mean in outcomes(model, judge, source):
        draws = middles[range(3), [*choice, 0]][None]
        with mock.patch.object(finetune_criterion, "_draw_uniforms", return_value=draws):
            estimate = estimate - chance.detach() * criterion(model, given)[0]
        exact = exact + len(target) * chance * mean
    # The baseline shifts the value, and must leave the gradient alone.
    assert_same_loss(estimate - estimate.detach(), exact - exact.detach(), model.parameters())


def test_rl_raises_the_expected_reward(judge):
    model, criterion = setup(judge, *RL_ONLY)
    source = [5, 6, EOS]
    given = sample([source] * 32, [[7, 8, EOS]] * 32, [[1, 1, 1]] * 32)

    def expected():
        return sum(p.item() * mean.item() for _, p, mean in outcomes(model, judge, source))

    before = expected()
    best = max(mean.item() for *_, mean in outcomes(model, judge, source))
    optimizer = torch.optim.Adam(model.fertility_predictor.parameters(), lr=0.01)
    for update in range(40):
        torch.manual_seed(update)
        optimizer.zero_grad()
        criterion(model, given)[0].backward()
        optimizer.step()
    assert expected() > (before + best) / 2 > before


def test_ranks_draw_different_fertilities(judge):
    model, criterion = setup(judge, *RL_ONLY)
    losses = []
    for rank in (0, 1, 0):
        with mock.patch.object(finetune_criterion, "get_global_rank", return_value=rank):
            losses.append(criterion(model, sample())[0].item())
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.parametrize("off", ["rl", "bp", "kd"])
def test_each_term_has_a_switch_and_a_log_entry(aligned, teacher, student, tmp_path, off):
    flags = ["--criterion", "nat_finetune", "--teacher", teacher, "--finetune-from-model", student]
    run = train(aligned, tmp_path, *STUDENT, *flags, f"--nat-no-{off}", "--nat-glancing", 0.5)
    keys = {"kd": "kd_loss", "bp": "bp_reward", "rl": "rl_advantage"}
    logged = {term for term, key in keys.items() if key in run.train[0]}
    assert logged == {"rl", "bp", "kd"} - {off}


def test_mistakes(judge):
    with pytest.raises(InputError, match="--teacher"):
        setup(None)
    with pytest.raises(InputError, match="no loss"):
        setup(judge, *RL_ONLY, "--nat-no-rl")
