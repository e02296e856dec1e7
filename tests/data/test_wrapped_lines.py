"""`split-text` joins the lines of hard-wrapped prose, and of nothing else."""

import random
import textwrap

import pytest

from tests.support import ext, write_lines

ENGLISH = "the the the of our and council river slowly agreed harbour morning window letter".split()  # noqa: SIM905
KOREAN = "그 그 한 이 강가에서 여우가 아침에 천천히 올빼미를 만나고 편지를 마을의 창문".split()  # noqa: SIM905
CHINESE = "的 的 了 在 狐狸 河边 早晨 慢慢 看见 猫头鹰 村庄 窗户".split()  # noqa: SIM905


def sentences(words, count, first="Then", space=" ", stop=".", sizes=(8, 30)):
    draw = random.Random(0)
    found = [[first, *draw.choices(words, k=draw.randint(*sizes))] for _ in range(count)]
    return list(dict.fromkeys(space.join(row) + stop for row in found))


def wrapped(texts, width=70, space=" ", per_paragraph=5):
    lines = []
    for start in range(0, len(texts), per_paragraph):
        lines += [*textwrap.wrap(space.join(texts[start : start + per_paragraph]), width), ""]
    return lines


def each_wrapped(texts, width):
    """Each text starts a line, and no blank line parts them."""
    lines = []
    for text in texts:
        lines += textwrap.wrap(text, width)
    return lines


def titles(count=100):
    """Of like length. A third end in a full stop."""
    found = sentences([word for word in ENGLISH if len(word) > 3], 2000, "Old", stop="")
    found = [title for title in found if 55 <= len(title) <= 66] * 9
    return [f"{title} {n}" + ("" if n % 3 else ".") for n, title in enumerate(found[:count])]


def split(tmp_path, lines, *flags, lang="en"):
    file = write_lines(tmp_path / "text", lines)
    ext("split-text", file, "-s", lang, "--out", tmp_path / "out", *flags)
    found = set()
    for path in (tmp_path / "out").iterdir():
        found.update(path.read_text("utf-8").splitlines())
    return found


@pytest.mark.parametrize("arrange", [list, sorted, lambda lines: sorted(lines, key=len)])
@pytest.mark.parametrize("case", [str, str.lower, str.upper])
def test_titles_of_like_length_stay_apart(tmp_path, caplog, arrange, case):
    lines = arrange(map(case, titles()))
    with caplog.at_level("INFO"):
        assert set(lines) <= split(tmp_path, lines)
    assert "joined" not in caplog.text and "give --join-lines" in caplog.text


def test_messages_with_a_full_stop_within_them_stay_apart(tmp_path):
    seconds = [f"창문 {n}개를 닫고 나서 잠시 뒤에 다시 시도하십시오" for n in range(100, 200)]
    lines = [f"파일을 열 수 없습니다. {second}" for second in seconds]
    assert set(seconds) <= split(tmp_path, lines, lang="ko")


def test_subtitles_stay_apart(tmp_path):
    lines = each_wrapped(sentences(ENGLISH, 80), 42)
    assert set(lines) <= split(tmp_path, lines)


@pytest.mark.parametrize(
    ("lang", "texts", "space"),
    [
        ("en", sentences(ENGLISH, 900), " "),
        ("ko", sentences(KOREAN, 100, "어제"), " "),
        ("zh", sentences(CHINESE, 100, "昨天", space="", stop="。"), ""),
    ],
)
def test_wrapped_prose_gives_its_sentences_back_and_says_so(tmp_path, caplog, lang, texts, space):
    lines = wrapped(texts, 50, space)
    with caplog.at_level("INFO"):
        assert set(texts) <= split(tmp_path, lines, lang=lang)
    assert f"joined {len(lines) - 2 * lines.count('')} wrapped lines" in caplog.text


def test_a_licence_with_one_sentence_a_paragraph_is_joined(tmp_path):
    texts = sentences(ENGLISH, 40, sizes=(40, 70))
    lines = [f"    {line}" for line in wrapped(texts, per_paragraph=1)]
    assert set(texts) <= split(tmp_path, lines)


def test_a_list_within_wrapped_prose_stays_apart(tmp_path):
    texts = sentences(ENGLISH, 200)
    lines = [*wrapped(texts[:100], 66), *titles(30), "", *wrapped(texts[100:], 66)]
    assert {*texts, *titles(30)} <= split(tmp_path, lines)


def test_a_break_at_a_hyphen_gains_no_space(tmp_path):
    lines = [*titles(10)[::3], "", "A well-", "known pre-", "and post-war house."]
    lines += [f"Room {n} is small." for n in range(10)]
    assert "A well-known pre- and post-war house." in split(tmp_path, lines, "--join-lines")


def test_joining_can_be_asked_for(tmp_path):
    texts = sentences(ENGLISH, 80)
    lines = each_wrapped(texts, 20)
    assert set(texts) <= split(tmp_path, lines, "--join-lines")


def test_joining_can_be_forbidden(tmp_path):
    texts = sentences(ENGLISH, 80, sizes=(20, 30))
    assert not set(texts) & split(tmp_path, wrapped(texts, 50), "--no-join-lines")


def test_prose_of_two_widths_gets_the_hint_and_whole_sentences_do_not(tmp_path, caplog):
    texts = sentences(ENGLISH, 100)
    ext("split-text", write_lines(tmp_path / "whole", texts), "-s", "en", "--out", tmp_path / "a")
    assert "--join-lines" not in caplog.text
    file = write_lines(tmp_path / "mixed", wrapped(texts[:50], 45) + wrapped(texts[50:], 110))
    ext("split-text", file, "-s", "en", "--out", tmp_path / "b")
    assert "give --join-lines" in caplog.text
