"""Training, evaluating and translating give a model the same tokens for the same sentence."""

import random
import unicodedata
from string import ascii_letters
from unittest import mock

import pytest

from fairseq_ext.data.folder import EXTRA, PreparedFolder
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.search.search import Search
from tests.mock_translator import MockEngine, translator_of
from tests.support import UNK, ext, ext_error, prepare, write_lines
from tests.translators import ENGLISH, GERMAN, save_ending, save_translator

WORDS = "the fox met owl by old mill small bird sang green boat river town".split()  # noqa: SIM905
RESPELT = [
    *("it’s", "isn‘t", "itʼs", "it&#39;s", "it&rsquo;s", "‘the owl’", "“the owl”", "„old“"),
    *("coun\xadcil", "bird\u200b", "\u200eboat", "ri\u2060ver", "old\xa0mill", "old‑mill"),
    *(unicodedata.normalize("NFD", "café"), "GREEN BOAT", "SMALL"),
]
PROTECTED = ["Łukasz", "«the owl»", "—", "🦊", "<b>fox</b>", "{name}", "12%", "@anna"]


def sentences(count, oddities, seed=0):
    """Each has some of the oddities, and every fifth is all in capitals."""
    draw = random.Random(seed)
    lines = []
    for number in range(count):
        words = [*draw.sample(WORDS, 9), *draw.sample(oddities, 2)]
        draw.shuffle(words)
        line = f"The {' '.join(words)} again."
        lines.append(line.upper() if number % 5 == 0 and "&" not in line else line)
    return lines


def given_by_translator(folder, lines):
    """The tokens that the model first gets for each line."""
    tokenizer = folder.tokenizer()
    search = Search(Decoding(), MockEngine(lambda _: [], tokenizer.source, (999, 999)))
    translator = translator_of(tokenizer, search, split=False)
    rows = []
    for line in lines:
        with mock.patch.object(search, "best", wraps=search.best) as best:
            translator.translate([line])
        (row,) = best.call_args_list[0].args[0]
        rows.append(list(row))
    return rows


def stored(folder, split):
    return [row.tolist() for row in folder.sources(split)]


def text_of(folder, rows):
    return [folder.target_tokenizer().text(row) for row in rows]


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    """A translator that has straight quotes and no curly ones, like an OPUS-MT."""
    english = [*ENGLISH, 'The "old-mill" café ¡ 6, 8 and 9:', " ".join(ascii_letters), "É"]
    with mock.patch("tests.translators.ENGLISH", english):
        return save_ending(save_translator("marian", tmp_path_factory.mktemp("marian")))


@pytest.fixture(scope="module")
def imported(marian, tmp_path_factory):
    out = tmp_path_factory.mktemp("imported") / "teacher"
    ext("import-hf", marian, "--out", out)
    return out / "model.pt"


@pytest.mark.parametrize("vocabulary", ["joint", "separate", "teacher"])
@pytest.mark.parametrize("flags", [[], ["--distilled"]])
def test_pairs_and_extra_text_are_stored_as_the_translator_reads_them(
    vocabulary, flags, imported, tmp_path
):
    sources = sentences(60, RESPELT)
    extra = sentences(30, RESPELT, seed=1)
    choices = {
        "joint": ["--vocab-size", 200],
        "separate": ["--vocab-size", 200, "--separate-dictionaries"],
        "teacher": ["--teacher", imported],
    }
    command = [*prepare(tmp_path, sources, GERMAN * 10), *choices[vocabulary], *flags]
    ext(*command, "--extra", write_lines(tmp_path / "extra", extra))
    folder = PreparedFolder(tmp_path / "out")
    expected = given_by_translator(folder, sources)
    for split in "train", "valid", "test":
        assert stored(folder, split) == expected
    assert stored(folder, EXTRA) == given_by_translator(folder, extra)
    assert not any(UNK in row for row in expected)


def test_subwords_are_learnt_from_straight_sources_and_targets_stay_as_written(tmp_path):
    targets = ["„Geht’s?“, fragt er.", "Ja, es geht."]
    ext(*prepare(tmp_path, ["“It’s late,” he says.", "Yes, it is la\xadte."], targets))
    folder = PreparedFolder(tmp_path / "out")
    sources = text_of(folder, stored(folder, "train"))
    assert sources == ['"It\'s late," he says.', "Yes, it is late."]
    assert [folder.target_text(row) for row in folder.targets("train", "references")] == targets
    assert folder.original_references("test") == targets


def test_a_pair_keeps_its_spans_and_loses_only_signs_that_the_model_lacks(imported, tmp_path):
    sources = ["The «owl» met 12 birds at 9:12 🦊.", *ENGLISH[1:]]
    ext(*prepare(tmp_path, sources, GERMAN), "--teacher", imported)
    folder = PreparedFolder(tmp_path / "out")
    assert text_of(folder, stored(folder, "train"))[0] == "The owl met 12 birds at 9:12."


def test_stand_ins_do_not_hide_a_text_that_the_teacher_cannot_read(imported, tmp_path):
    lines = [f"Лиса встретила {number} сов у старой мельницы." for number in range(300)]
    text = write_lines(tmp_path / "text", lines)
    message = ext_error("prepare", "--text", text, "--teacher", imported, "--out", tmp_path / "out")
    assert "do not use the same subwords" in message


def test_a_trimmed_folder_is_read_as_its_translator_reads(imported, tmp_path):
    held_out = ["The owl met the fox ¡ by the old mill.", "The SMALL bird sang, isn’t it late?"]
    for split, lines in ("train", ENGLISH[2:]), ("valid", held_out):
        write_lines(tmp_path / f"{split}.en", lines)
        write_lines(tmp_path / f"{split}.de", GERMAN[: len(lines)])
    splits = ["--train", tmp_path / "train", "--valid", tmp_path / "valid", "--distilled"]
    ext("prepare", *splits, "--teacher", imported, "--out", tmp_path / "data")
    ext(
        "trim", tmp_path / "data", "--teacher", imported, "--vocab-size", 9, "--out", tmp_path / "t"
    )
    folder = PreparedFolder(tmp_path / "t")
    assert stored(folder, "train") == given_by_translator(folder, ENGLISH[2:])
    assert stored(folder, "valid") == given_by_translator(folder, held_out)


def test_a_teacher_by_text_is_given_nothing_that_it_reads_as_unknown(marian, tmp_path):
    lines = {
        "It’s the “old” mi\xadll.": 'It\'s the "old" mill.',
        "The « owl » sang — again 🦊.": 'The "owl" sang - again.',
        "THE FOX MET THE OWL.": "The fox met the owl.",
        "The fox met Łukasz.": None,
        "🦊": None,
    }
    write_lines(tmp_path / "train.en", lines)
    model = EncoderDecoder(str(marian), None, None).model
    generate = type(model).generate
    with mock.patch.object(type(model), "generate", autospec=True, side_effect=generate) as spy:
        ext("translate-hf", marian, tmp_path, "--beam", 1, "--cpu", "--max-dropped", 1)
    tokenizer = EncoderDecoder(str(marian), None, None).tokenizer
    given = []
    for call in spy.call_args_list:
        for row in call.kwargs["input_ids"].tolist():
            given.append([token for token in row if token != tokenizer.pad_token_id])
    assert sorted(given) == sorted(tokenizer(text).input_ids for text in lines.values() if text)
    assert (tmp_path / "train.de").read_text().splitlines()[3:] == ["", ""]


def test_explain_shows_the_sentence_as_it_is_read(aligned, student):
    def explained(text):
        return ext("explain", aligned, "--path", student, "--text", text, "--cpu")

    assert explained("the f\xadox MET THE OWL .") == explained("the fox met the owl .")


def test_text_alone_is_stored_as_the_translator_reads_it_with_its_stand_ins(imported, tmp_path):
    text = write_lines(tmp_path / "text", sentences(300, [*RESPELT, *PROTECTED]))
    ext("split-text", text, "-s", "en", "--out", tmp_path / "split")
    ext("prepare", "--text", text, "--teacher", imported, "--out", tmp_path / "out")
    folder = PreparedFolder(tmp_path / "out")
    for split in "train", "valid", "test":
        lines = (tmp_path / "split" / f"{split}.en").read_text("utf-8").splitlines()
        rows = stored(folder, split)
        assert rows == given_by_translator(folder, lines)
        assert rows and not any(UNK in row for row in rows)


def test_a_source_keeps_its_capitals_only_where_its_target_has_them(imported, tmp_path):
    sources = ["THE FOX MET THE OWL.", "THE FOX MET THE OWL.", *ENGLISH * 3]
    targets = ["Der Fuchs traf die Eule.", "DER FUCHS TRAF DIE EULE.", *GERMAN * 3]
    ext(*prepare(tmp_path, sources, targets), "--vocab-size", 200)
    folder = PreparedFolder(tmp_path / "out")
    first, second, *_ = stored(folder, "train")
    assert [first] == given_by_translator(folder, sources[:1])
    assert text_of(folder, [first, second]) == ["The fox met the owl.", "THE FOX MET THE OWL."]


def test_links_that_were_made_before_a_few_sources_were_respelt_still_serve(folder, caplog):
    few = write_lines(folder.parent / "few", ["0-0", "99-0", *["0-0"] * 518])
    ext("align", folder, "--from", few, "--aligner", "builtin")
    assert "past the source's end at line 2;" in caplog.text
    many = write_lines(folder.parent / "many", ["99-0"] * 10 + ["0-0"] * 510)
    assert "link 99-0 does not fit" in ext_error("align", folder, "--from", many)
