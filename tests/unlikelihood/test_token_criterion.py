import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_ext import InputError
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
    random_rows,
    train,
)

TOKEN = ["--criterion", "unlikelihood_token"]
TEXT = batch(random_rows([12, 9, 1]))
PAIRS = batch(random_rows([8, 11], end=[EOS]), random_rows([6, 3], seed=1, end=[EOS]))
# Stock adaptive_loss takes the second word of each tail cluster for padding.
SECOND_TO_FIRST = {9: 8, 13: 12}
NO_SECOND_WORDS = batch(
    [[SECOND_TO_FIRST.get(t, t) for t in row] for row in random_rows([12, 9, 1])]
)
MODELS = {
    "plain": (LM, TEXT),
    "tied": ([*LM, "--share-decoder-input-output-embed"], TEXT),
    "narrow output": ([*LM, "--decoder-output-dim", 8], TEXT),
    "translation": (TEACHER, PAIRS),
}


def log_probs(model, sample):
    return model.get_normalized_probs(model(**sample["net_input"]), log_probs=True)


@pytest.mark.parametrize("name", MODELS)
def test_matches_a_loop_over_the_stock_model(name):
    flags, sample = MODELS[name]
    model, criterion = build(*flags, *TOKEN, "--ul-alpha", 0.7, "--label-smoothing", 0.1)
    loss, size, _ = criterion(model, sample)
    plain = twins.token_loss(log_probs(model, sample), sample["target"], PAD, 0.7, 0.1)
    assert_same_loss(loss, plain, model.parameters())
    assert size == sample["ntokens"]


def test_options_choose_the_candidates():
    options = ["--ul-window", 3, "--ul-never-penalize", "w4 w5", "--ul-always-penalize", "<unk>"]
    model, criterion = build(*LM, *TOKEN, *options)
    plain = twins.token_loss(
        log_probs(model, TEXT), TEXT["target"], PAD, window=3, never=[4, 5], always=[3]
    )
    assert_same_loss(criterion(model, TEXT)[0], plain, model.parameters())


def test_adaptive_softmax_scores_candidates_under_the_whole_distribution():
    model, criterion = build(*LM, *ADAPTIVE, *TOKEN)
    with torch.no_grad():
        plain = twins.token_loss(log_probs(model, TEXT), TEXT["target"], PAD)
    torch.testing.assert_close(criterion(model, TEXT)[0], plain)


@pytest.mark.parametrize(
    ("flags", "sample", "name"),
    [
        (LM, TEXT, "cross_entropy"),
        ([*LM, *ADAPTIVE, "--ddp-backend", "legacy_ddp"], NO_SECOND_WORDS, "adaptive_loss"),
        ([*TEACHER, "--label-smoothing", 0.2], PAIRS, "label_smoothed_cross_entropy"),
    ],
)
def test_alpha_zero_is_the_stock_criterion(flags, sample, name):
    model, ours = build(*flags, *TOKEN, "--ul-alpha", 0)
    _, theirs = build(*flags, "--criterion", name)
    assert_same_loss(ours(model, sample)[0], theirs(model, sample)[0].sum(), model.parameters())


def test_logged_perplexity_does_not_depend_on_alpha(tales, tmp_path):
    flags = [*LM, "--tokens-per-sample", 60, "--lr", 0]
    plain = train(tales, tmp_path / "plain", *flags).valid[-1]
    ours = train(tales, tmp_path / "ours", *flags, *TOKEN, "--ul-alpha", 3).valid[-1]
    assert ours["ppl"] == pytest.approx(plain["ppl"], abs=0.06)
    assert ours["nll_loss"] == pytest.approx(plain["loss"], abs=0.002)
    assert ours["loss"] == pytest.approx(ours["nll_loss"] + 3 * ours["ul_loss"], abs=0.005)
    assert ours["ul_loss"] > 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ul-alpha", -1], "--ul-alpha must be at least 0"),
        (["--label-smoothing", 2], "between 0 and 1"),
        (["--ul-never-penalize", "w4,w5"], "not in the dictionary"),
        (["--ul-never-penalize", "w4", "--ul-always-penalize", "w4"], "in both"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        build(*LM, *TOKEN, *flags)


@pytest.mark.parametrize("flags", [[], ["--ul-window", 5]])
@pytest.mark.parametrize("fused", [True, False])
def test_memory_is_linear_in_the_row(flags, fused):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if torch.is_tensor(result):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    output_layer = [] if fused else ADAPTIVE
    model, criterion = build(*LM, *TOKEN, *flags, *output_layer)
    model.decoder.extract_features = lambda tokens, **_: (model.decoder.embed_tokens(tokens), None)
    sizes = []
    for length in (3000, 6000):
        with Largest() as seen:
            criterion(model, batch(random_rows([length])))[0].backward()
        sizes.append(seen.size)
    assert sizes[1] <= 2.1 * sizes[0] and sizes[1] < 6000**2
