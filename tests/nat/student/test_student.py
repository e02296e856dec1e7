import copy

import pytest
import torch
import torch.nn.functional as F
from fairseq.models.transformer import TransformerEncoderBase
from fairseq.modules import MultiheadAttention

from fairseq_ext import InputError
from fairseq_ext.nat.engines.stages import StudentStages
from fairseq_ext.ops.products import has_bfloat16
from tests import twins
from tests.support import (
    EOS,
    PAD,
    STUDENT,
    assert_same_loss,
    build,
    padded,
    random_rows,
    used_parameters,
)

SOURCES = random_rows([5, 2, 0], end=[EOS])
FERTILITIES = [[2, 0, 1, 3, 1, 1], [1, 1, 1], [1]]
TARGETS = random_rows([7, 2, 0], seed=1, end=[EOS])


def sample(left=True, rows=3):
    return {
        "net_input": {"src_tokens": padded(SOURCES[:rows], left)},
        "fertilities": padded(FERTILITIES[:rows], left, value=0),
        "target": padded(TARGETS[:rows]),
        "ntokens": sum(map(len, TARGETS[:rows])),
    }


def stock_encoder(model):
    """fairseq's own encoder, on the student's very parameters."""
    ours = model.encoder
    stock = TransformerEncoderBase(ours.cfg, ours.dictionary, ours.embed_tokens)
    stock.load_state_dict(ours.state_dict(keep_vars=True), assign=True)
    return stock.train(model.training)


def plain_logits(model, source, fertilities, flag=None):
    """One sentence, from the paper's description, through fairseq's own attention."""

    def attend(module, query, key, value, hidden=None):
        query = query[:, None]
        key = key[:, None]
        value = value[:, None]
        return MultiheadAttention.forward(module, query, key, value, attn_mask=hidden)[0][:, 0]

    encoder = model.encoder
    decoder = model.decoder
    tokens = torch.tensor(source)
    memory = stock_encoder(model)(tokens[None])["encoder_out"][0][:, 0]
    x = encoder.embed_scale * encoder.embed_tokens(
        tokens.repeat_interleave(torch.tensor(fertilities))
    )
    positions = decoder.positions[: len(x)]
    if flag == "--nat-rich-inputs":
        rich = decoder.rich_inputs
        added = []
        for token, fertility in enumerate(fertilities):
            for before in range(fertility):
                after = fertility - 1 - before
                added.append(rich.state(memory[token]) + rich.place.weight[4 * before + after])
        x = x + torch.stack(added) + positions
    masked = len(x) > 1 and flag != "--nat-no-self-mask"
    itself = torch.full((len(x),), -torch.inf).diag() if masked else None
    for layer in decoder.layers:
        h = layer.self_attn_layer_norm(x)
        x = x + attend(layer.self_attn, h, h, h, itself)
        if flag != "--nat-no-positional-attention":
            h = layer.positional_attn_layer_norm(x)
            x = x + attend(layer.positional_attn, positions, positions, h)
        x = x + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), memory, memory)
        x = x + layer.fc2(layer.fc1(layer.final_layer_norm(x)).relu())
    return decoder.output_layer(decoder.layer_norm(x)), model.fertility_predictor(memory)


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize(
    "flag", [None, "--nat-rich-inputs", "--nat-no-self-mask", "--nat-no-positional-attention"]
)
def test_the_loss_matches_the_reference_model_on_either_padding_side(left, flag):
    variant = [flag] if flag else []
    model, criterion = build(*STUDENT, "--decoder-layers", 2, *variant)
    plain = 0
    for source, fertilities, target in zip(SOURCES, FERTILITIES, TARGETS, strict=True):
        words, counts = plain_logits(model, source, fertilities, flag)
        plain = plain + F.cross_entropy(words, torch.tensor(target), reduction="sum")
        plain = plain + F.cross_entropy(counts, torch.tensor(fertilities), reduction="sum")
    loss, size, _ = criterion(model, sample(left))
    assert_same_loss(loss, plain, model.parameters())
    assert size == 12


@pytest.mark.parametrize(
    ("architecture", "layers", "width", "hidden", "heads", "shared"),
    [
        ("nat_fertility", 6, 512, 2048, 8, True),
        ("nat_fertility_iwslt", 5, 278, 507, 2, False),
        ("nat_fertility_small", 3, 256, 1024, 4, True),
    ],
)
def test_every_size_trains_all_its_parts(architecture, layers, width, hidden, heads, shared):
    flags = ["--task", "translation_distill", "--criterion", "nat_fertility_loss"]
    model, criterion = build(*flags, "--arch", architecture)
    for side in (model.encoder, model.decoder):
        assert len(side.layers) == layers
        assert side.layers[0].fc1.weight.shape == (hidden, width)
        assert side.layers[0].self_attn.num_heads == heads
    assert (model.encoder.embed_tokens.weight is model.decoder.output_projection.weight) == shared
    assert model.fertility_predictor.out_features == 50
    criterion(model, sample())[0].backward()
    for name, parameter in used_parameters(model).items():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any() or name.endswith("k_proj.bias"), name


def test_the_penalty_on_neighbours_matches_a_loop():
    model, criterion = build(*STUDENT, "--nat-repeat-alpha", 0.5)
    plain = build(*STUDENT)[1](model, sample())[0]
    for source, fertilities, target in zip(SOURCES, FERTILITIES, TARGETS, strict=True):
        for t, logits in enumerate(plain_logits(model, source, fertilities)[0]):
            for token in {*target[max(t - 1, 0) : t + 2]} - {target[t]}:
                plain = plain - 0.5 * twins.log_one_minus(logits, token)
    assert_same_loss(criterion(model, sample())[0], plain, model.parameters())


def test_glancing_scores_only_the_hidden_targets_and_never_runs_in_validation():
    model, criterion = build(*STUDENT, "--nat-glancing", 0.5)
    calls = []
    with model.decoder.register_forward_hook(
        lambda _, __, given, found: calls.append((given.get("revealed"), *found)), with_kwargs=True
    ):
        log = criterion(model, sample())[2]
    (_, guessed, _), (revealed, features, real) = calls
    hidden = real & (revealed < 0)
    logits = model.decoder.output_layer(features[hidden])
    plain = F.cross_entropy(logits, padded(TARGETS)[hidden], reduction="sum")
    assert log["nll_loss"] == pytest.approx(plain.item()) and log["revealed"] > 0
    assert not guessed.requires_grad and not torch.allclose(guessed[hidden], features[hidden])
    assert criterion(model.eval(), sample())[0] == build(*STUDENT)[1](model, sample())[0]


@pytest.mark.parametrize(("predicted", "width"), [(1, 11), (9, 13)])
def test_a_prediction_that_is_far_too_long_gives_way_to_the_aligner(predicted, width):
    model, criterion = build(*STUDENT, "--nat-spare-copies", 1)
    model.fertility_predictor.bias.data[predicted] = 30
    widths = []
    with model.decoder.register_forward_hook(lambda _, given, __: widths.append(given[2])):
        criterion(model.eval(), sample(rows=1))
    assert widths == [width]


@pytest.mark.parametrize("flags", [[], ["--nat-spare-copies", 0.5]])
def test_a_pair_that_no_fertilities_fit_adds_nothing(flags):
    model, criterion = build(*STUDENT, *flags)
    unfit = sample()
    unfit["fertilities"][1:] = 0
    losses = (criterion(model, given)[0] for given in (unfit, sample(rows=1)))
    assert_same_loss(*losses, model.parameters())
    unfit["fertilities"][:] = 0
    assert criterion(model, unfit)[0] == 0


@pytest.mark.parametrize(
    "flags",
    [
        ["--dropout", 0.2, "--attention-dropout", 0.2, "--activation-dropout", 0.2],
        ["--arch", "nat_fertility", "--encoder-learned-pos", "--layernorm-embedding"],
        ["--no-token-positional-embeddings", "--no-scale-embedding", "--activation-fn", "gelu"],
        ["--quant-noise-pq", 0.2, "--encoder-layers", 3, "--encoder-layerdrop", 0.3],
        ["--checkpoint-activations", "--dropout", 0.2],
    ],
)
def test_the_encoder_is_the_stock_one_with_its_random_draws(flags):
    model = build(*STUDENT, *flags)[0]
    tokens = padded(SOURCES, left=True)
    encoder = stock_encoder(copy.deepcopy(model))  # Quantisation noise changes the weights.
    torch.manual_seed(1)
    ours = model.encode(tokens)[0]
    torch.manual_seed(1)
    theirs = encoder(tokens)["encoder_out"][0].transpose(0, 1)
    torch.testing.assert_close(ours.states[ours.real], theirs[ours.real], atol=1e-4, rtol=1e-4)


VARIANTS = [[], ["--nat-rich-inputs", "--nat-spare-copies", 0.5], ["--nat-uniform-copy"]]


@pytest.mark.parametrize("flags", VARIANTS)
def test_the_stages_read_no_value(flags):
    """Tensors on `meta` have none."""
    model = build(*STUDENT, *flags)[0].eval().to("meta")
    stages = StudentStages(model)
    tokens = padded(SOURCES).to("meta")
    states, embeddings, _, copies = stages.encode_source(tokens, 2, 0.5, 40)
    rows = torch.arange(3, device="meta")
    found = stages.decode_scored_candidates(tokens, states, embeddings, rows, copies, 40, 0.0)
    assert [(x.shape, x.is_meta) for x in found] == [((3, 40, 1), True)] * 2


@pytest.mark.parametrize("flags", VARIANTS)
@torch.no_grad()
def test_padding_and_width_change_no_result(flags):
    model = build(*STUDENT, *flags)[0].eval()
    tokens = padded(SOURCES)
    copies = padded(FERTILITIES, value=0)
    expected = model.decode(model.encode(tokens)[0], copies, 8).normalized()
    wider_tokens = F.pad(tokens, (2, 3), value=PAD)
    wider_copies = F.pad(copies, (2, 3))
    found = model.decode(model.encode(wider_tokens)[0], wider_copies, 20).normalized()
    assert torch.equal(found.outputs, F.pad(expected.outputs, (0, 12), value=PAD))
    torch.testing.assert_close(found.scores, F.pad(expected.scores, (0, 0, 0, 12)))


@pytest.mark.skipif(not has_bfloat16(), reason="without bfloat16, --fast-cpu keeps the products")
def test_fast_cpu_is_close_to_the_plain_loss():
    model, plain = build(*STUDENT)
    _, fast = build(*STUDENT, "--fast-cpu")
    losses = [criterion(model, sample())[0] for criterion in (fast, plain)]
    parameters = list(used_parameters(model).values())

    def flat_gradient(loss):
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)])

    ours, theirs = map(flat_gradient, losses)
    torch.testing.assert_close(*losses, rtol=0.01, atol=0)
    assert 1e-4 * theirs.norm() < (ours - theirs).norm() < 0.1 * theirs.norm()


def test_cheap_dropout_keeps_the_rate_and_the_mean():
    model, criterion = build(*STUDENT, "--fast-cpu", "--dropout", 0.25)
    criterion(model, sample())
    dropped = model.decoder.dropout_module(torch.ones(100_001))
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert model.eval().decoder.dropout_module(torch.ones(99)).all()


def test_a_flag_that_would_do_nothing_is_refused():
    with pytest.raises(InputError, match="--decoder-learned-pos"):
        build(*STUDENT, "--decoder-learned-pos")
