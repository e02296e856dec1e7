"""How well `translate` keeps paragraphs, capitals, spans, names and tags, English to German.

The tests are made from captions and their references. The lists of words are model-written.
"""

import random
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NamedTuple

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
SENTENCES_PER_PARAGRAPH = 5
PLACEHOLDER = "{x}"


class Row(NamedTuple):
    label: str
    plain: float | None
    """The figure with one caption a line, if there is one."""
    changed: float | None


class NounPair(NamedTuple):
    """A source that holds a noun once, and a target that holds the noun's translation once."""

    source: str
    target: str
    source_noun: str
    target_noun: str


def bleu(translations: list[str], references: list[str], lowercase: bool = False) -> float:
    return sacrebleu.corpus_bleu(translations, [references], lowercase=lowercase).score


def percent(results: list[bool]) -> float:
    return 100 * sum(results) / max(len(results), 1)


def join_paragraphs(lines: list[str]) -> list[str]:
    starts = range(0, len(lines), SENTENCES_PER_PARAGRAPH)
    return [" ".join(lines[start : start + SENTENCES_PER_PARAGRAPH]) for start in starts]


def with_full_stop(line: str) -> str:
    has_end = re.search(r"[.!?]\W*$", line)
    return line if has_end else f"{line}."


def whole_word(word: str) -> re.Pattern[str]:
    """Make a pattern for the word, where it is no part of a longer or hyphenated one."""
    return re.compile(rf"(?<![\w-]){re.escape(word)}(?![\w-])")


def has_once(word: str, text: str) -> bool:
    return len(whole_word(word).findall(text)) == 1


def replace_word(word: str, new: str, text: str) -> str:
    return whole_word(word).sub(new, text)


def find_noun_pairs(sources: list[str], targets: list[str]) -> list[NounPair]:
    pairs = []
    for source, target in zip(sources, targets, strict=True):
        for source_noun, target_noun in NOUNS.items():
            if has_once(source_noun, source) and has_once(target_noun, target):
                pairs.append(NounPair(source, target, source_noun, target_noun))
    return pairs


class Captions:
    """Captions with their references. Each method changes them in one way, and scores that."""

    def __init__(self, translator: Translator, sources: list[str], references: list[str]) -> None:
        self._translate = translator.translate
        self._sources = sources
        self._references = references
        self._translations = translator.translate(sources)
        self._rng = random.Random(0)

    def score_all(self) -> list[Row]:
        stopped_sources = [with_full_stop(source) for source in self._sources]
        return [
            Row("BLEU", bleu(self._translations, self._references), None),
            self._score_paragraphs("BLEU, five sentences a line", stopped_sources),
            self._score_paragraphs("the same, where some lack a full stop", self._sources),
            self._score_capitals(),
            self._score_placeholders(),
            self._score_spans(),
            self._score_names(),
            self._score_tags(),
            self._score_batching(),
        ]

    def _score_paragraphs(self, label: str, sources: list[str]) -> Row:
        """Join the lines after translating, and before. Both are scored on joined references."""
        references = join_paragraphs(self._references)
        joined_after = join_paragraphs(self._translate(sources))
        joined_before = self._translate(join_paragraphs(sources))
        return Row(label, bleu(joined_after, references), bleu(joined_before, references))

    def _score_capitals(self) -> Row:
        translations = self._translate([source.upper() for source in self._sources])
        plain = bleu(self._translations, self._references, lowercase=True)
        changed = bleu(translations, self._references, lowercase=True)
        return Row("BLEU without case, in capitals", plain, changed)

    def _score_placeholders(self) -> Row:
        """Score with the nouns, and with a placeholder for each, in the references too."""
        pairs = find_noun_pairs(self._sources, self._references)
        sources = [replace_word(pair.source_noun, PLACEHOLDER, pair.source) for pair in pairs]
        # For scoring it becomes X, since BLEU would count a placeholder as three tokens.
        translations = [line.replace(PLACEHOLDER, "X") for line in self._translate(sources)]
        references = [replace_word(pair.target_noun, "X", pair.target) for pair in pairs]
        plain_translations = self._translate([pair.source for pair in pairs])
        plain = bleu(plain_translations, [pair.target for pair in pairs])
        return Row("BLEU, a placeholder for a noun", plain, bleu(translations, references))

    def _score_spans(self) -> Row:
        spans = self._rng.choices(SPANS, k=len(self._sources))
        sources = []
        for span, source in zip(spans, self._sources, strict=True):
            words = source.split()
            words.insert(self._rng.randrange(len(words) + 1), span)
            sources.append(" ".join(words))
        translations = self._translate(sources)
        kept = [line.count(span) == 1 for span, line in zip(spans, translations, strict=True)]
        return Row("% of inserted spans that come through once", None, percent(kept))

    def _score_names(self) -> Row:
        """Put a name in place of the person that a caption starts with, or else at its end."""
        names = self._rng.choices(NAMES, k=len(self._sources))
        sources = []
        for name, source in zip(names, self._sources, strict=True):
            named, replacements = re.subn(r"^An? (man|woman|boy|girl)\b", name, source)
            sources.append(named if replacements else f"{source.rstrip('.')} in {name}.")
        translations = self._translate(sources)
        kept = [has_once(name, line) for name, line in zip(names, translations, strict=True)]
        return Row("% of inserted names that come through once", None, percent(kept))

    def _score_tags(self) -> Row:
        pairs = find_noun_pairs(self._sources, self._translations)
        sources = []
        for pair in pairs:
            tagged_noun = f"<b>{pair.source_noun}</b>"
            sources.append(replace_word(pair.source_noun, tagged_noun, pair.source))
        right = []
        for pair, translation in zip(pairs, self._translate(sources), strict=True):
            right.append(f"<b>{pair.target_noun}</b>" in translation)
        return Row(f"% of {len(pairs)} tags around the right noun", None, percent(right))

    def _score_batching(self) -> Row:
        changed = []
        for source, in_batch in zip(self._sources, self._translations, strict=True):
            (alone,) = self._translate([source])
            changed.append(alone != in_batch)
        return Row("% of lines that change with the batch", None, percent(changed))


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an export; with --path, a folder")
    parser.add_argument("sources", type=Path)
    parser.add_argument("references", type=Path)
    parser.add_argument("--path", type=Path, help="a student's checkpoint")
    options.add_decoding(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    decoding_flags = given_flags(Decoding, args)
    translator = Translator(args.model, args.path, teacher=args.teacher, **decoding_flags)
    sources = list(read_lines(args.sources))
    references = list(read_lines(args.references))
    rows = Captions(translator, sources, references).score_all()
    print(tabulate(rows, ("", "one caption a line", "as changed"), floatfmt=".2f"))


if __name__ == "__main__":
    main()
