"""Imported translators do what `transformers` does with them, wherever a teacher serves."""

import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from fairseq_ext import InputError, Translator
from fairseq_ext.checkpoints.placement import choose_placement
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.generate.scoring import score_texts
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.models.fairseq import DirectModel, FairseqModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.search import teacher_search
from fairseq_ext.tokenization.subwords import TokenizerJson
from fairseq_ext.transformer.kernels import PLAIN
from tests.support import EOS, PAD, ext, ext_error, lines_of, padded, stock, train, write_lines
from tests.translators import ENGLISH, FAMILIES, GERMAN, save_translator

# How each family's manual asks for English to German: the tokenizer's settings, text before the
# source, and the tokens that the decoder starts from.
MANUALS = {
    "marian": ({}, "", ["<pad>"]),
    "marian-to-many": ({}, ">>deu<<", ["<pad>"]),
    "marian-separate": ({}, "", ["<pad>"]),
    "m2m100": ({"src_lang": "en", "tgt_lang": "de"}, "", ["</s>", "__de__"]),
    "nllb": ({"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}, "", ["</s>", "deu_Latn"]),
    "bart": ({}, "", ["</s>", "<s>"]),
    "mbart": ({"src_lang": "en_XX", "tgt_lang": "de_DE"}, "", ["de_DE"]),
    "mbart50": ({"src_lang": "en_XX", "tgt_lang": "de_DE"}, "", ["</s>", "de_DE"]),
}
SPECIAL_TOKEN_FAMILIES = ["marian-to-many", "nllb", "mbart"]
"""Between them they have tokens before and after the source, and one and two start tokens."""
LENGTH = 12


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """From a family's name to its model, its teacher, and a folder of the six pairs."""
    found = {}

    def make(family):
        if family not in found:
            place = tmp_path_factory.mktemp(family)
            model = save_translator(family, place / "hub")
            teacher = place / "teacher/model.pt"
            ext("import-hf", model, *FAMILIES[family], "--out", teacher.parent)
            write_lines(place / "t.en", ENGLISH)
            write_lines(place / "t.de", GERMAN)
            splits = ["--train", place / "t", "--valid", place / "t", "--test", place / "t"]
            ext("prepare", *splits, "--teacher", teacher, "--out", place / "data")
            folder = PreparedFolder(place / "data")
            rows = [[side[i].tolist() for i in range(6)] for side in _sides(folder)]
            found[family] = SimpleNamespace(model=model, teacher=teacher, folder=folder, rows=rows)
        return found[family]

    return make


def _sides(folder):
    return folder.sources("test"), folder.targets("test", "references")


class Original:
    """The model in `transformers`, used as its manual says."""

    def __init__(self, family, folder):
        settings, self.prefix, start = MANUALS[family]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **settings)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
        self.start = self.tokenizer.convert_tokens_to_ids(start)

    def read(self, lines):
        return self.tokenizer([self.prefix + x for x in lines], padding=True, return_tensors="pt")

    def labels(self, line):
        own = self.tokenizer(text_target=line, add_special_tokens=False)["input_ids"]
        return [*own, self.tokenizer.eos_token_id]

    def greedy(self, line, writable):
        banned = sorted({*range(self.model.lm_head.out_features)} - {*writable})
        found = self.model.generate(
            **self.read([line]),
            decoder_input_ids=torch.tensor([self.start]),
            decoder_start_token_id=self.start[0],
            forced_bos_token_id=None,
            suppress_tokens=banned,
            min_new_tokens=1,
            max_new_tokens=LENGTH,
        )
        return [t for t in found[0, len(self.start) :].tolist() if t != self.tokenizer.eos_token_id]


def their_ids(family, own, original):
    """The original's id of each symbol of the target dictionary that is text."""
    tokenizer = original.tokenizer
    tokens = getattr(tokenizer, "target_encoder", None) or tokenizer.get_vocab()
    name = TokenizerJson(own.teacher.parent / "tokenizer.json").symbol if family == "bart" else str
    markers = {*tokenizer.all_special_tokens, ">>fra<<", ">>deu<<"} - {"</s>", "<unk>"}
    index = own.folder.target_dictionary.indices
    return {index[name(token)]: n for token, n in tokens.items() if token not in markers}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_tokens_and_logits_are_the_originals_in_padded_batches(made, family):
    own = made(family)
    original = Original(family, own.model)
    teacher = load_teacher(own.teacher, own.folder)
    sources, targets = own.rows
    ids = their_ids(family, own, original)
    labels = list(map(original.labels, GERMAN))
    assert [[ids[token] for token in row] for row in targets] == labels
    written = padded([original.start + row[:-1] for row in labels], value=0)
    expected = original.model(**original.read(ENGLISH), decoder_input_ids=written).logits
    previous = padded([[EOS, *row[:-1]] for row in targets])
    expected = expected[:, len(original.start) - 1 :, [*ids.values()]][previous != PAD]
    for model in FairseqModel(teacher), DirectModel(teacher, PLAIN, 60):
        for left in True, False:
            logits = model.logits(model.features(previous, model.encode(padded(sources, left))))
            found = logits[..., [*ids]][previous != PAD]
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    others = sorted({*range(logits.size(2))} - {*ids})
    assert logits.softmax(dim=2)[..., others].max() < 1e-15


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_generate_and_ctranslate2_write_the_originals_greedy_text(made, family):
    own = made(family)
    original = Original(family, own.model)
    words = own.folder.target_dictionary
    ids = their_ids(family, own, original)
    expected = [original.greedy(line, ids.values()) for line in ENGLISH]
    assert len({*map(tuple, expected)}) > 1
    flags = ["--path", own.teacher, "--beam", 1, "--max-len-b", LENGTH, "--print-alignment"]
    output = stock("generate", own.folder.path, *flags)
    rows = [map(words.index, found[0][1].split()) for found in lines_of(output).values()]
    assert [[ids[token] for token in row] for row in rows] == expected
    for source, ((links,),) in zip(own.rows[0], lines_of(output, "A").values(), strict=True):
        assert max(int(link.partition("-")[0]) for link in links.split()) < len(source) - 1

    teacher = load_teacher(own.teacher, own.folder)
    found = teacher_search([teacher], choose_placement(True, False), "float32", 1).translate(
        own.rows[0]
    )
    assert [[ids[token] for token in one.tokens[:-1][:LENGTH]] for one in found] == expected


@pytest.mark.parametrize("family", SPECIAL_TOKEN_FAMILIES)
def test_a_beam_scores_its_text_as_one_pass_over_it_does(made, family):
    own = made(family)
    output = stock(
        "generate", own.folder.path, "--path", own.teacher, "--beam", 3, "--max-len-b", 8
    )
    words = own.folder.target_dictionary
    teacher = load_teacher(own.teacher, own.folder)
    texts = [[*map(words.index, found[0][1].split()), EOS] for found in lines_of(output).values()]
    scores = score_texts(
        FairseqModel(teacher), [Prompt([EOS], row) for row in own.rows[0]], texts, ""
    )
    for one, ((logs,),) in zip(scores, lines_of(output, "P").values(), strict=True):
        bits = -one.losses / torch.tensor(2.0).log()
        assert bits.tolist() == pytest.approx(list(map(float, logs.split())), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*SPECIAL_TOKEN_FAMILIES, "marian-separate", "bart"])
def test_a_student_starts_from_it_and_is_tuned_ranked_and_verified(made, family, tmp_path, caplog):
    own = made(family)
    data = shutil.copytree(own.folder.path, tmp_path / "data")
    ext("align", data, "--aligner", "builtin")
    flags = [*ext("model-flags", own.teacher, "--student").split(), "--task", "translation_distill"]
    flags += ["--teacher", own.teacher, "--teacher-init", "all", "--criterion", "nat_finetune"]
    with caplog.at_level("INFO", "fairseq_ext.nat.training.warm_start"):
        student = train(data, tmp_path, *flags, "--disable-validation").path
    levels = [r.levelname for r in caplog.records if r.name.endswith("warm_start")]
    assert levels == ["INFO"] * 4

    ext("export", data, "--path", student, "--teacher", own.teacher, "--out", tmp_path / "model")
    teacher = load_teacher(own.teacher, own.folder)
    greedy = teacher_search([teacher], choose_placement(True, False), None, 1).translate(
        own.rows[0]
    )
    rows = ["--verify", 0, "--npd-samples", 3, "--teacher", own.teacher, "--cpu", "--json"]
    paths = ["--path", student, "--path", tmp_path / "model"]
    table = json.loads(ext("evaluate-mt", data, *paths, *rows))["rows"]
    verified = [row["translations"] for row in table if "ver" in row["system"]]
    ranked = [row["translations"] for row in table if "NPD" in row["system"]]
    assert verified == [[own.folder.target_text(one.tokens) for one in greedy]] * 2
    assert ranked[0] == ranked[1]
    assert all(Translator(tmp_path / "model").translate(ENGLISH))


def test_byte_level_subwords_give_any_text_back_and_special_tokens_stay_text(made):
    tokenizer = made("bart").folder.tokenizer()
    for line in "Größe: 5 m² – 你好 🙂 ▁x", "a <s> b </s> <mask> <0xC3>":
        tokens = tokenizer.encode(tokenizer.cut(line))
        assert min(tokens[:-1]) > 3 and "<mask>" not in tokenizer.cut(line)
        assert tokenizer.text(tokens) == line.replace("▁", " ")


@pytest.mark.parametrize(
    ("family", "source", "target", "expected"),
    [
        ("nllb", "es", "zh", ["spa_Latn", "zho_Hans"]),
        ("nllb", "ar", "zh-TW", ["arb_Arab", "zho_Hant"]),
        ("nllb", "est_Latn", "pt-BR", ["est_Latn", "por_Latn"]),
        ("mbart50", "fra", "ja_XX", ["fr_XX", "ja_XX"]),
        ("m2m100", "deu_Latn", "ko", ["__de__", "__ko__"]),
    ],
)
def test_languages_go_by_any_usual_code(made, family, source, target, expected):
    model = EncoderDecoder(str(made(family).model), source, target)
    assert (
        model.tokenizer.convert_ids_to_tokens([model.encode("")[0], model.start_tokens[1]])
        == expected
    )
    assert model.direction.languages == (source, target)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("nllb", [], "needs -s; it offers ace_Arab"),
        ("nllb", ["-s", "en", "-t", "german"], "no single language for -t german; it offers g"),
        ("m2m100", ["-s", "en", "-t", "en"], "must differ"),
        ("marian", ["-s", "de", "-t", "en"], "for -s de; it offers en"),
        ("marian-to-many", [], "needs -t; it offers deu, fra"),
        ("marian", ["--train", __file__], "imported as a teacher"),
    ],
)
def test_a_wrong_direction_is_named(made, family, flags, message, tmp_path):
    assert message in ext_error("import-hf", made(family).model, *flags, "--out", tmp_path / "t")
    assert not (tmp_path / "t").exists()


def test_a_model_that_differs_is_refused(made, tmp_path):
    def refused(model, *flags):
        message = ext_error("import-hf", model, *flags, "--out", tmp_path / "t")
        assert "--by-text" in message and not (tmp_path / "t").exists()
        return message

    assert "is a t5 model" in refused(save_translator("t5", tmp_path / "t5"), "-t", "de")
    odd = save_translator("marian", tmp_path / "odd", activation_function="mish")
    assert "no activation 'mish'" in refused(odd)
    with mock.patch.dict("fairseq_ext.hf.translators.weights._ACTIVATIONS", mish="swish"):
        assert "its logits differ" in refused(odd)
    grown = save_translator("marian", tmp_path / "grown", vocab_size=400)
    tokenizer = transformers.AutoTokenizer.from_pretrained(grown)
    tokenizer.add_tokens(["foxglove"])
    tokenizer.save_pretrained(grown)
    assert "cuts 'foxglove' in another way" in refused(grown)


@pytest.mark.parametrize("file", ["source.spm", "vocab.json", "model.safetensors"])
def test_a_folder_that_lacks_a_file_is_named(made, file, tmp_path):
    model = shutil.copytree(made("marian").model, tmp_path / "model")
    (model / file).unlink()
    assert str(model) in ext_error("import-hf", model, "--out", tmp_path / "t")


def test_a_bart_is_started_as_it_has_learnt_to_start(made):
    for bias, expected in (-99, [2]), (99, [2, 0]):
        bart = EncoderDecoder(str(made("bart").model), None, None)
        bart.model.generation_config.forced_bos_token_id = None
        bart.model.final_logits_bias[0, 0] = bias
        assert bart.start_tokens == expected and bart.direction.languages == ("src", "tgt")


def test_a_newer_teacher_is_refused(made):
    own = made("marian")
    with (
        mock.patch("fairseq_ext.transformer.special_tokens.FORMAT", 0),
        pytest.raises(InputError, match="format"),
    ):
        load_teacher(own.teacher, own.folder)
