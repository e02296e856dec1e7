"""Telling the full stop of an ordinal, as in `17. mai`, from one that ends a sentence."""

import re

_CAPITAL_NOUNS = frozenset({"de", "lb", "gsw", "bar", "nds", "ksh", "pdc", "pfl"})
"""German and its kin, in which the noun after an ordinal has a capital."""
LANGUAGES = _CAPITAL_NOUNS | frozenset(
    """bs crh cs csb da dsb et eu fi fo gag hr hsb hu is kl krl la ltg lv mk nb nn no pl rm se sh sk
    sl sma smj smn sms sq sr szl tr vro""".split()  # noqa: SIM905
)
"""The languages that write an ordinal with a full stop."""

_GERMAN_DETERMINER = (
    r"d(?:er|ie|as|em|en|es|eren|essen)|am|ans|aufs|beim|fürs|im|ins|vom|zum|zur"
    r"|(?:[dkms]?ein|ihr|unser|euer|eur|jed|dies)(?:e[mnrs]?)?"
)
_GERMAN_ADJECTIVE = r"(?<!die)(?<!das) +(?-i:[a-zäöüß]+en)"  # After those two it may be a verb.
_NORDIC_DETERMINER = r"de[nt]?|sin|sit|sitt|sine|hans|hendes|hennes|deres"
_DETERMINERS = {
    **dict.fromkeys(_CAPITAL_NOUNS, rf"(?:{_GERMAN_DETERMINER})(?:{_GERMAN_ADJECTIVE})?"),
    **dict.fromkeys(("da", "nb", "nn", "no"), _NORDIC_DETERMINER),
    "lb": r"de[mnr]?|déi|dat|am|um|vum|zum|beim|s[äe]in|säi|sengem|senger|hire[mnr]?",
    "hu": r"az?",
}
"""The words after which a number is an ordinal, since a noun must follow."""

_GERMAN_OPENERS = frozenset(
    """Aber Alle Allerdings Als Also Am An Auch Auf Aus Außerdem Bei Beim Bereits Bis Bitte Da
    Dabei Dadurch Dafür Daher Damals Damit Danach Danke Dann Das Dass Davon Dazu Dem Den Denn
    Dennoch Der Des Deshalb Die Dies Diese Diesen Dieser Dieses Doch Dort Du Durch Ein Eine Einem
    Einen Einer Er Es Für Gestern Heute Hier Ich Ihr Ihre Im In Insgesamt Jetzt Kein Keine Laut
    Leider Man Mein Meine Mit Nach Nachdem Natürlich Neben Nicht Noch Nun Nur Ob Obwohl Oder Ohne
    Schon Sein Seine Seit Sie So Sonst Später Trotz Trotzdem Um Und Unser Unsere Unter Viele
    Vielleicht Vom Von Vor Wann Warum Was Weil Wenn Wer Wie Wir Wo Während Zu Zudem Zum Zur Zuvor
    Über
    """.split()  # noqa: SIM905
)
"""Words that have a capital only at the start of a sentence."""
_GERMAN_MONTHS = (
    "Januar|Jänner|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember"
)
_GERMAN_COUNTED = re.compile(
    r"(?:Jahrhundert|Jahrtausend|Jh|Jahrestag|Jahrgang|Geburtstag|Lebensjahr|Jubiläum|Weltkrieg"
    r"|Minute|Spielminute|Spieltag|Runde|Platz|Rang|Liga|Bundesliga|FC|Klasse|Semester|Stock|Etage"
    rf"|Auflage|Aufl|Kapitel|Akt|Quartal|Halbjahr|Advent|Mal|{_GERMAN_MONTHS})(?:e?s)?"
)
"""Nouns that often follow an ordinal, and seldom start a sentence without an article."""

_REACH = 60
"""The characters that are read on either side of a full stop."""
_WITHOUT_QUOTES = str.maketrans("", "", "\"'“”„‘’‚«»()")
_NUMBER_STOP = re.compile(r"[\dIVX]\.")
_SMALL_NUMBER = r"(?<![\w.,:])\d{1,3}\."
_DAY_OR_MONTH = r"(?<![\w.,:])\d{1,2}\."
_EARLIER_ORDINAL = r"\d{1,3}\.\W*(?:(?:und|oder|bis|og|és) +)?"
"""It may stand between a determiner and an ordinal, as in `vom 3. bis 5.` and `im 19./20.`."""
_FINAL_ORDINAL = r"(?:\d{1,3}|\d000|[IVX]+)\.$"


def is_ordinal(language: str, text: str, end: int) -> bool:
    """Tell whether `text[:end]` ends in the full stop of an ordinal, so that its sentence goes on.

    What cannot be told counts as the end of a sentence.
    """
    if language not in LANGUAGES or not _NUMBER_STOP.match(text, end - 2, end):
        return False
    before = text[max(end - _REACH, 0) : end].translate(_WITHOUT_QUOTES)
    after = text[end : end + _REACH].translate(_WITHOUT_QUOTES)
    following = re.match(r"[\s–—-]*(?P<word>\w+)", after)
    if following is None:
        return False
    word = following["word"]
    if word[0].isdecimal():
        return _is_within_date(before, after.lstrip())
    if word.islower():
        return True
    return _counts_capital_word(language, before, word)


def starts_with_ordinal(language: str, text: str) -> bool:
    """Tell whether a text starts with an ordinal, as in `17. mai`, and not with a list's number."""
    start = re.match(r" *\d{1,3}\. +(?P<word>\w+)", text)
    if start is None or language not in LANGUAGES:
        return False
    word = start["word"]
    is_german_date = language in _CAPITAL_NOUNS and word in _GERMAN_MONTHS.split("|")
    return is_german_date or word.islower()


def expose_final_numerals(language: str, text: str) -> str:
    """Put zeros for each Roman numeral that surely ends a German sentence.

    The splitter takes one for an abbreviation, as in `unter Karl IV. Danach`.
    """
    if language not in _CAPITAL_NOUNS:
        return text

    def zeros_if_final(match: re.Match[str]) -> str:
        numeral = match[0]
        if match["next_word"] in _GERMAN_OPENERS:
            return "0" * len(numeral)
        return numeral

    return re.sub(r"\b[IVX]{2,5}(?=\. +(?P<next_word>\w+))", zeros_if_final, text)


def _is_within_date(before: str, after: str) -> bool:
    """Tell whether a stop is an inner one of `17. 5. 1814`, `1814. 5. 17.` or `17. 18. og 19.`."""
    if re.match(rf"{_DAY_OR_MONTH}(?!\d)|{_DAY_OR_MONTH}\d{{4}}", after):
        return True
    has_day_and_month = re.search(rf"{_DAY_OR_MONTH} ?\d{{1,2}}\.$", before)
    year_follows = re.match(r"\d{4}\b", after)
    return bool(has_day_and_month and year_follows)


def _counts_capital_word(language: str, before: str, word: str) -> bool:
    """Tell whether the number at the end of `before` counts a noun or a name that follows."""
    is_small = re.search(rf"{_SMALL_NUMBER}$", before) is not None
    if language == "tr":  # Its sentences end in their verb.
        return is_small
    if language in _CAPITAL_NOUNS:
        if word in _GERMAN_OPENERS:
            return False
        if is_small and _GERMAN_COUNTED.fullmatch(word):
            return True
    if language not in _DETERMINERS:
        return False
    determiner = rf"\b(?i:{_DETERMINERS[language]})"
    return re.search(rf"{determiner} +(?:{_EARLIER_ORDINAL})*{_FINAL_ORDINAL}", before) is not None
