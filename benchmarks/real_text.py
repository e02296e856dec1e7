"""How well `translate` keeps paragraphs, capitals, spans, names and tags, English to German.

The tests are made from captions and their references. The lists of words are model-written.
"""

import argparse
import random
import re
from pathlib import Path

import sacrebleu
from tabulate import tabulate

from fairseq_ext import Translator
from fairseq_ext.cli import options
from fairseq_ext.files.text import read_lines
from fairseq_ext.flags import given_flags
from fairseq_ext.runtime.search.decoding import Decoding

NOUNS = dict(
    pair.split(":")
    for pair in """air:Luft background:Hintergrund ball:Ball beach:Strand bench:Bank bicycle:Fahrrad
    boat:Boot book:Buch boy:Junge building:Gebäude camera:Kamera car:Auto child:Kind children:Kinder
    crowd:Menschenmenge dog:Hund dress:Kleid field:Feld girl:Mädchen glasses:Brille grass:Gras
    guitar:Gitarre hair:Haaren hat:Hut horse:Pferd jacket:Jacke man:Mann pants:Hosen park:Park
    people:Personen shirt:Hemd sidewalk:Gehweg snow:Schnee stage:Bühne street:Straße table:Tisch
    wall:Wand water:Wasser woman:Frau""".split()  # noqa: SIM905
)
SPANS = """{name} {{x}} %s %1$d https://example.com/a?b=1 anna@example.com @anna 🐕 👍🏽 €25.50 欢迎
    Łukasz 1999 2048 73""".split()  # noqa: SIM905
NAMES = """Anna Berlin Boston Chicago Denver Emily Honda Kowalski London Madrid Maria Oliver Peter
    Sydney Texas Toronto""".split()  # noqa: SIM905

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("model", type=Path, help="an export; with --path, a folder")
arguments.add_argument("sources", type=Path)
arguments.add_argument("references", type=Path)
arguments.add_argument("--path", type=Path, help="a student's checkpoint")
options.add_decoding(arguments)
args = arguments.parse_args()

translate = Translator(
    args.model, args.path, teacher=args.teacher, **given_flags(Decoding, args)
).translate
sources = list(read_lines(args.sources))
references = list(read_lines(args.references))
plain = translate(sources)
rng = random.Random(0)


def bleu(found: list[str], wanted: list[str] = references, lowercase: bool = False) -> float:
    return sacrebleu.corpus_bleu(found, [wanted], lowercase=lowercase).score


def by_five(lines: list[str]) -> list[str]:
    return [" ".join(lines[i : i + 5]) for i in range(0, len(lines), 5)]


def paragraphs(lines: list[str]) -> tuple[float, float]:
    """Both are scored against the joined references."""
    ways = by_five(translate(lines)), translate(by_five(lines))
    return tuple(bleu(found, by_five(references)) for found in ways)


def percent(results: list[bool]) -> float:
    return 100 * sum(results) / max(len(results), 1)


def has_once(word: str, text: str) -> bool:
    return len(re.findall(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text)) == 1


def swap(word: str, new: str, text: str) -> str:
    return re.sub(rf"(?<![\w-]){word}(?![\w-])", new, text)


def spans_kept() -> float:
    spans = rng.choices(SPANS, k=len(sources))
    lines = [line.split() for line in sources]
    for span, words in zip(spans, lines, strict=True):
        words.insert(rng.randrange(len(words) + 1), span)
    found = translate(map(" ".join, lines))
    return percent([line.count(span) == 1 for span, line in zip(spans, found, strict=True)])


def names_kept() -> float:
    """A name takes the place of the person that a caption starts with, or else ends it."""
    names = rng.choices(NAMES, k=len(sources))
    lines = []
    for name, line in zip(names, sources, strict=True):
        named, count = re.subn(r"^An? (man|woman|boy|girl)\b", name, line)
        lines.append(named if count else f"{line.rstrip('.')} in {name}.")
    return percent(list(map(has_once, names, translate(lines))))


def nouns_in(targets: list[str]) -> list[tuple[str, str, str, str]]:
    """Each source and target that hold a noun and its translation once, with those two."""
    return [
        (source, target, noun, translation)
        for source, target in zip(sources, targets, strict=True)
        for noun, translation in NOUNS.items()
        if has_once(noun, source) and has_once(translation, target)
    ]


def tags_right() -> tuple[int, float]:
    cases = nouns_in(plain)
    found = translate(swap(noun, f"<b>{noun}</b>", source) for source, _, noun, _ in cases)
    right = [f"<b>{case[3]}</b>" in line for case, line in zip(cases, found, strict=True)]
    return len(cases), percent(right)


def placeholders() -> tuple[float, float]:
    """BLEU with the nouns, and with a placeholder for each, in the references too."""
    cases = nouns_in(references)
    given = [swap(noun, "{x}", source) for source, _, noun, _ in cases]
    wanted = [swap(noun, "{x}", target) for _, target, _, noun in cases]
    found = [line.replace("{x}", "X") for line in translate(given)]
    before = bleu(translate(case[0] for case in cases), [case[1] for case in cases])
    return before, bleu(found, [line.replace("{x}", "X") for line in wanted])


stopped = [line if re.search(r"[.!?]\W*$", line) else f"{line}." for line in sources]
capitals = translate(map(str.upper, sources))
count, tags = tags_right()
alone = [translate([line])[0] for line in sources]
rows = [
    ("BLEU", bleu(plain), None),
    ("BLEU, five sentences a line", *paragraphs(stopped)),
    ("the same, where some lack a full stop", *paragraphs(sources)),
    ("BLEU without case, in capitals", bleu(plain, lowercase=True), bleu(capitals, lowercase=True)),
    ("BLEU, a placeholder for a noun", *placeholders()),
    ("% of inserted spans that come through once", None, spans_kept()),
    ("% of inserted names that come through once", None, names_kept()),
    (f"% of {count} tags around the right noun", None, tags),
    ("% of lines that change with the batch", None, percent([*map(str.__ne__, plain, alone)])),
]
print(tabulate(rows, ("", "one caption a line", "as changed"), floatfmt=".2f"))
