"""What a lab builds on, with the manual's own examples as its --user-dir."""

import shutil

import pytest
import torch
from fairseq.criterions import register_criterion
from fairseq.models import ARCH_CONFIG_REGISTRY, register_model, register_model_architecture
from torch import nn

from fairseq_ext import InputError, Translator, api, cli, ops
from fairseq_ext.api import (
    FertilityTransformer,
    SequenceCriterion,
    TokenCriterion,
    register_candidates,
)
from fairseq_ext.cli import user_dir
from fairseq_ext.workflows.commands import working_in
from tests import twins
from tests.support import (
    LM,
    PAD,
    ROOT,
    STUDENT,
    assert_same_loss,
    batch,
    best_texts,
    build,
    ext,
    ext_error,
    ext_json,
    random_rows,
    sizes,
    stock,
    train,
    weights,
    write_lines,
)
from tests.test_docs import blocks, command_flags, run_shortened

PAGE = ROOT / "docs" / "python.md"
SECTION = "Building on the plugin"
TEXT = batch(random_rows([31, 5, 2]))
SEQUENCE = ["--ul-seq-rate", 1, "--ul-prefix-length", 3, "--ul-continuation-length", 12]
SEEN = []


def write_lab(folder):
    write_lines(folder / "__init__.py", blocks(PAGE, "python", SECTION))
    return folder


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    folder = write_lab(tmp_path_factory.mktemp("labs") / "manual_lab")
    user_dir.import_user_dir(folder)
    return folder


@register_candidates("test-all")
def everything(continuations):
    SEEN.append(continuations)
    return torch.ones_like(continuations.tokens, dtype=torch.bool)


@register_candidates("test-ids")
def ids_for_marks(continuations):
    return continuations.tokens


@register_criterion("test_untidy")
class Untidy(TokenCriterion):
    """Its lists hold each earlier target as often as it came, the target itself, and padding."""

    def candidates(self, targets):
        rows = targets[:, None].expand(-1, targets.size(1), -1)
        return rows.masked_fill(torch.ones_like(rows, dtype=torch.bool).triu(1), PAD)


@register_criterion("test_doubled", dataclass=SequenceCriterion.Config)
class Doubled(SequenceCriterion):
    def objective(self, model, sample):
        loss, size, log = super().objective(model, sample)
        return 2 * loss, size, log


@register_model("test_adapted")
class Adapted(FertilityTransformer):
    @classmethod
    def add_args(cls, parser):
        super().add_args(parser)
        parser.add_argument("--hidden-units", type=int, default=8)

    def __init__(self, args, encoder, decoder):
        super().__init__(args, encoder, decoder)
        width = args.encoder_embed_dim
        units = args.hidden_units
        self.layers = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width)])
        self.fertility_predictor = nn.Sequential(nn.Linear(width, units), nn.Linear(units, 50))

    def adapt_encoder(self, states, real):
        return states + self.layers[0](states)

    def adapt_decoder(self, features, real):
        return features + self.layers[1](features)


register_model_architecture("test_adapted", "test_adapted")(
    ARCH_CONFIG_REGISTRY["nat_fertility_small"]
)


def test_the_manual_names_all_that_is_public():
    page = PAGE.read_text()
    assert all(name in page for name in api.__all__)
    assert all(len(block.splitlines()) <= 22 for block in blocks(PAGE, "python", SECTION))


@pytest.mark.slow
def test_the_manuals_lab_trains_scores_and_exports(shell, tales, aligned, tmp_path):
    write_lab(tmp_path / "lab")
    shutil.copytree(tales, tmp_path / "text-bin")
    shutil.copytree(aligned, tmp_path / "data")
    flags = ["--max-update", 2, "--max-tokens", 1024, *sizes("decoder")]
    output = run_shortened(shell, "".join(blocks(PAGE, "bash", SECTION)), tmp_path, flags)
    assert "seq-rep-4" in output and "one pass" in output

    # Each command is a process of its own, so here the lab is unknown again.
    script = "! fairseq-ext model-flags conv/checkpoint_last.pt 2>&1\n"
    script += "fairseq-ext model-flags conv/checkpoint_last.pt --user-dir lab/"
    refusal, found = shell(script, tmp_path).splitlines()
    assert "--arch nat_conv, which is not registered" in refusal and "--user-dir" in refusal
    assert found.startswith("--arch nat_conv")


def test_a_registered_rule_is_penalised_where_it_marks(lab):
    flags = ["--criterion", "unlikelihood_seq", *SEQUENCE]
    model, criterion = build(*LM, *flags, "--ul-candidates", "stutter")
    rows = TEXT["net_input"]["src_tokens"].tolist()
    plain = 0
    for prefix in (rows[0][:3], rows[0][3:6], rows[1][:3]):
        written = []
        for _ in range(12):
            token = int(twins.allowed_next(model, prefix + written).argmax())
            if written[-8:].count(token) >= 2:
                chance = twins.next_logits(model, prefix + written).softmax(dim=0)[token]
                plain -= torch.log1p(-chance)
            written.append(token)
    assert_same_loss(criterion(model, TEXT)[0], plain, model.parameters())


def test_a_rule_and_a_subclass_serve_a_chat_model(chat, tmp_path):
    SEEN.clear()
    flags = ["--task", "chat", "--arch", "hf_causal_lm", "--criterion", "test_doubled"]
    flags += ["--ul-candidates", "test-all", "--ul-continuation-length", 5, "--disable-validation"]
    flags += ["--finetune-from-model", chat / "model.pt", "--lora-rank", 2]
    run = train(chat, tmp_path, *flags, updates=1)
    assert run.train[-1]["seq_loss"] > 0
    assert SEEN[0].cfg.ul_continuation_length == 5 and len(SEEN[0].dictionary) > 10
    assert (SEEN[0].prefixes == ops.NO_TOKEN).any()


def test_a_wrong_rule_is_named():
    flags = [*LM, "--criterion", "unlikelihood_seq", *SEQUENCE, "--ul-candidates"]
    with pytest.raises(InputError, match=r"repeat, random, completion, loop.*got typo.*--user-dir"):
        build(*flags, "typo")
    model, criterion = build(*flags, "test-ids")
    with pytest.raises(InputError, match=r"'test-ids' must return booleans .* torch.int64"):
        criterion(model, TEXT)
    with pytest.raises(InputError, match="already a candidate rule named 'repeat'"):
        register_candidates("repeat")(everything)
    with pytest.raises(InputError, match="give the rule a name"):
        register_candidates(everything)


@pytest.mark.parametrize("flags", [[], ["--ul-never-penalize", "w5", "--ul-always-penalize", "w6"]])
def test_a_subclasss_candidates_become_sets_without_the_target(flags):
    model, untidy = build(*LM, "--criterion", "test_untidy", "--ul-alpha", 0.7, *flags)
    _, ours = build(*LM, "--criterion", "unlikelihood_token", "--ul-alpha", 0.7, *flags)
    assert_same_loss(untidy(model, TEXT)[0], ours(model, TEXT)[0], model.parameters())


def test_the_manuals_criterion_spares_common_words(lab):
    model, rare = build(*LM, "--criterion", "unlikelihood_rare", "--common-words", 2)
    spared = ["--ul-never-penalize", "w4 w5"]
    _, ours = build(*LM, "--criterion", "unlikelihood_token", *spared)
    assert_same_loss(rare(model, TEXT)[0], ours(model, TEXT)[0], model.parameters())


def test_an_objective_is_overridden_once():
    flags = [*SEQUENCE, "--ul-joint"]
    model, doubled = build(*LM, "--criterion", "test_doubled", *flags)
    _, ours = build(*LM, "--criterion", "unlikelihood_seq", *flags)
    assert_same_loss(doubled(model, TEXT)[0], 2 * ours(model, TEXT)[0], model.parameters())


def test_a_criterion_without_a_dataclass_trains_and_is_scored(tales, tmp_path):
    flags = ["--criterion", "test_untidy", "--tokens-per-sample", 20, "--ul-alpha", 0.5]
    run = train(tales, tmp_path, *LM, *flags)
    assert run.valid[-1]["ul_loss"] > 0
    lengths = ["--prefix-length", 5, "--continuation-length", 5]
    assert "ppl" in ext("evaluate-lm", tales, "--path", run.path, "--prefixes", 2, *lengths)


def test_every_decoder_runs_what_a_subclass_has_trained(aligned, teacher, student, text, tmp_path):
    flags = [*STUDENT, "--arch", "test_adapted", "--hidden-units", 6, "--student-init", student]
    flags += ["--disable-validation"]
    start = weights(train(aligned, tmp_path / "start", *flags, "--lr", 0, updates=1).path)
    assert torch.equal(*(w["encoder.layers.0.fc1.weight"] for w in (start, weights(student))))
    path = train(aligned, tmp_path / "trained", *flags, "--nat-glancing", 0.5, updates=30).path
    for name in ("layers.0.weight", "layers.1.weight", "fertility_predictor.1.weight"):
        assert not torch.equal(start[name], weights(path)[name])
    assert "--hidden-units 6" in ext("model-flags", path)

    tuning = ["--criterion", "nat_finetune", "--nat-no-kd", "--teacher", teacher]
    tuned = train(aligned, tmp_path / "tuned", *flags, *tuning, updates=1).path
    assert not torch.equal(start["layers.1.weight"], weights(tuned)["layers.1.weight"])

    ext("export", aligned, "--path", path, "--out", tmp_path / "model")
    lines = (text / "test.en").read_text().splitlines()
    in_pytorch = Translator(aligned, path).translate(lines)
    assert Translator(tmp_path / "model").translate(lines) == in_pytorch
    decoding = ["--task", "translation_distill", "--path", path, "--remove-bpe", "sentencepiece"]
    generated = best_texts(stock("generate", aligned, *decoding))
    (row,) = ext_json("evaluate-mt", aligned, "--path", path)["rows"]
    assert row["translations"] == list(generated.values())


def test_a_subclass_that_reads_padding_is_refused(aligned, tmp_path, monkeypatch):
    def unmasked_mean(self, states, real):
        return states + self.layers[0](states.mean(dim=1, keepdim=True))

    flags = [*STUDENT, "--arch", "test_adapted", "--disable-validation"]
    for method in ("adapt_encoder", "adapt_decoder"):
        with monkeypatch.context() as patch:
            patch.setattr(Adapted, method, unmasked_mean)
            with pytest.raises(InputError, match=f"padding changes the result of Adapted.{method}"):
                train(aligned, tmp_path / method, *flags, updates=1)

    def gated_mean(self, states, real):
        return states + self.layers[0].bias * states.mean(dim=1, keepdim=True)

    def start_at_zero(self, *arguments, stock=Adapted.__init__):
        stock(self, *arguments)
        nn.init.zeros_(self.layers[0].bias)

    monkeypatch.setattr(Adapted, "adapt_encoder", gated_mean)
    monkeypatch.setattr(Adapted, "__init__", start_at_zero)
    path = train(aligned, tmp_path / "gated", *flags, updates=10).path
    error = ext_error("export", aligned, "--path", path, "--out", tmp_path / "model")
    assert "padding changes" in error and not (tmp_path / "model").exists()


def test_every_command_that_names_a_checkpoint_takes_a_user_dir():
    for name in cli._COMMANDS:
        flags = command_flags(name)
        loads = flags & {"--path", "--teacher", "--train-flags"} or name == "model-flags"
        assert ("--user-dir" in flags) == bool(loads), name


def test_a_wrong_user_dir_gets_one_line(student, tmp_path):
    script = write_lines(tmp_path / "bare" / "rules.py", [""])
    write_lines(tmp_path / "needy" / "__init__.py", ["import a_library_that_is_absent"])
    write_lines(tmp_path / "json" / "__init__.py", [""])
    for folder, cause in (
        (tmp_path / "absent", "does not exist"),
        (script, "is a file"),
        (script.parent, "has no __init__.py"),
        (tmp_path / "needy", "a_library_that_is_absent"),
        (tmp_path / "json", "rename the directory"),
    ):
        assert cause in ext_error("model-flags", student, "--user-dir", folder)


@pytest.mark.slow
def test_a_workflow_refuses_a_lab_that_would_hide_the_plugin(tmp_path):
    folder = write_lines(tmp_path / "lone_lab" / "__init__.py", [""]).parent
    with (
        pytest.raises(InputError, match="add the line `import fairseq_ext`"),
        working_in(tmp_path / "out", "cure", [], lab=folder),
    ):
        pass
    assert not (tmp_path / "out").exists()
