"""Raw text for a model whose data was cut with Moses and `@@` subwords."""

import io
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from sacremoses import MosesTokenizer
from subword_nmt import apply_bpe, learn_bpe

from fairseq_ext import InputError, Translator
from fairseq_ext.workflows import commands
from tests.support import STUDENT, TEACHER, ext, ext_error, lines_of, stock, train, write_lines

TEXT = {
    "en": ["The well-known dog doesn't run.", 'She said: "Hello, doggies!"', "Cats & dogs play."],
    "fr": [
        "L'arc-en-ciel n'est pas là.",
        'Elle a dit "bonjour, chiens".',
        "Chats & chiens jouent.",
    ],
}


def learn(lines, merges=25):
    codes = io.StringIO()
    learn_bpe.learn_bpe(io.StringIO("\n".join(lines * 2)), codes, merges)
    return codes


def make(place, subwords, updates):
    words = {}
    for lang, lines in TEXT.items():
        tokenize = MosesTokenizer(lang).tokenize
        words[lang] = [tokenize(x, aggressive_dash_splits=True, return_str=True) for x in lines]
    codes = learn([*words["en"], *words["fr"]])
    (place / "codes").write_text(codes.getvalue())
    for lang, lines in words.items():
        segment = apply_bpe.BPE(codes).segment if subwords else str
        write_lines(place / f"t.{lang}", [segment(line) for line in lines])
    data = place / "bin"
    prefixes = ["--trainpref", place / "t", "--validpref", place / "t", "--joined-dictionary"]
    stock("preprocess", "-s", "en", "-t", "fr", *prefixes, "--destdir", data)
    ext("align", data, "--aligner", "builtin")
    flags = ["--nat-rich-inputs", "--disable-validation", "--save-interval", 1000]
    path = train(data, place / "run", *STUDENT, *flags, updates=updates).path
    given = [data, "--path", path, "--tokenizer", "moses"]
    raw = write_lines(place / "raw", TEXT["en"])
    return SimpleNamespace(data=data, path=path, codes=place / "codes", given=given, raw=raw)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make(tmp_path_factory.mktemp("moses"), subwords=True, updates=80)


def test_every_way_in_gives_the_text_that_fairseq_does(model, tmp_path, caplog):
    given = [*model.given, "--bpe", "subword_nmt", "--bpe-codes", model.codes]
    flags = ["--task", "translation_distill", "-s", "en", "-t", "fr", "--input", model.raw]
    typed = lines_of(stock("interactive", *given, *flags), "D")
    assert [lines[0][-1] for lines in typed.values()] == TEXT["fr"]
    caplog.clear()
    assert ext("translate", *given, "--input", model.raw, "--cpu").splitlines() == TEXT["fr"]
    assert ext("explain", *given, "--text", TEXT["en"][0], "--cpu").endswith(TEXT["fr"][0] + "\n")
    translator = Translator(model.data, model.path, tokenizer="moses", bpe_codes=model.codes)
    assert translator.translate(TEXT["en"]) == TEXT["fr"] and not caplog.messages

    ext("export", *given, "--out", tmp_path / "first")
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    assert Translator(moved).translate(["", *TEXT["en"]]) == ["", *TEXT["fr"]]
    assert "at its export" in ext_error("translate", moved, "--tokenizer", "moses")


def test_the_codes_of_fastbpe_as_windows_saves_them(model, tmp_path):
    merges = model.codes.read_text().splitlines()[1:]
    codes = write_lines(tmp_path / "codes", [*(f"{merge} 7\r" for merge in merges), ""])
    flags = ["--bpe", "fastbpe", "--bpe-codes", codes, "--input", model.raw, "--cpu"]
    assert ext("translate", *model.given, *flags).splitlines() == TEXT["fr"]


def test_whole_words_need_only_the_tokeniser(tmp_path):
    model = make(tmp_path, subwords=False, updates=60)
    ext("export", *model.given, "--out", tmp_path / "model")
    assert Translator(tmp_path / "model").translate(TEXT["en"]) == TEXT["fr"]


def test_flags_that_do_not_suit_the_data_are_named(model, text, tmp_path, caplog):
    given = ["translate", *model.given, "--input", model.raw, "--cpu"]
    assert "--bpe-codes FILE" in ext_error(*given)
    assert "needs --bpe-codes" in ext_error(*given, "--bpe", "fastbpe")
    assert "holds no BPE codes" in ext_error(*given, "--bpe-codes", model.raw)
    other = write_lines(tmp_path / "other", [learn(["xyz zyx xyzzy"], 3).getvalue()])
    assert "of the dictionary's words are unknown" in ext_error(*given, "--bpe-codes", other)
    message = ext_error(*given, "--bpe-codes", model.codes, "--moses-no-escape")
    assert message.endswith("needs exactly --tokenizer moses\n")
    flags = ["--path", model.path, "--bpe-codes", model.codes, "--out", tmp_path / "out"]
    assert "needs exactly --tokenizer moses" in ext_error("export", model.data, *flags)
    with pytest.raises(InputError, match="one of moses, space"):
        Translator(model.data, model.path, tokenizer="nltk")


@pytest.mark.slow
def test_make_student_takes_such_a_teacher_and_its_text(model, tmp_path):
    flags = [*TEACHER, "--disable-validation", "--save-interval", 1000]
    teacher = train(model.data, tmp_path / "teacher", *flags, updates=60).path
    more = [f"Cats & dogs {'play ' * n}run." for n in range(8)]
    command = ["make-student", teacher, write_lines(tmp_path / "text", TEXT["en"] + more)]
    command += ["--out", tmp_path / "out", "--max-update", 1, "--cpu"]
    assert "--bpe-codes FILE" in ext_error(*command)
    with mock.patch.object(commands, "train", lambda flags, *_: stock("train", *flags)):
        ext(*command, "--tokenizer", "moses", "--bpe-codes", model.codes)
    assert Translator(tmp_path / "out/model", verify=0).translate(TEXT["en"]) == TEXT["fr"]
