"""Write two small synthetic corpora into a folder: toy_corpus.py DIR [PAIRS].

{train,valid,test}.txt are tales in which each sentence is about the last one's object. Every
character has a favourite, so the likeliest path runs in a circle and greedy search loops.

{train,valid,test}.{en,xx} translate such sentences into an invented language. It has no "the",
puts adjectives last, and says some words as two, so fertilities run from 0 to 2. Some phrases have
two right translations, which is the problem that distillation solves.
"""

import random
from argparse import ArgumentParser
from itertools import product
from pathlib import Path
from typing import NamedTuple

NOUNS = """fox miller queen sailor owl baker giant nurse wolf poet farmer cat judge thief monk
horse dancer king crow smith witch pilot goat tailor bear clerk swan hunter mouse painter
knight hare doctor frog widow guard deer potter child otter""".split()  # noqa: SIM905
VERBS = """met saw helped followed thanked feared called fed found warned paid taught tricked
praised visited carried""".split()  # noqa: SIM905
ADJECTIVES = ["old", "young", "quiet", "proud", "hungry", "clever", "tired", "kind", "shy", "bold"]
PLACES = ["river", "market", "tower", "bridge", "forest", "harbour", "garden", "gate"]
DEED_WEIGHTS = (5, 4, 4, 3, 3, 3)
"""How often a character does each of its deeds. The first is its favourite."""
SENTENCES_PER_TALE = 40
SECOND_CLAUSE_SHARE = 0.4
PLACE_SHARE = 0.5
PLACE_FORMS = ("an {}", "{} bei da")
PLACE_FORM_WEIGHTS = (3, 1)
PAIRS = 12_000


class Deed(NamedTuple):
    """What a character may do: VERB the ADJECTIVE NOUN."""

    verb: str
    adjective: str
    noun: str


class Pair(NamedTuple):
    source: str
    target: str


def invent_deeds(rng: random.Random, character: str) -> list[Deed]:
    others = [noun for noun in NOUNS if noun != character]
    verbs = rng.sample(VERBS, len(DEED_WEIGHTS))
    nouns = rng.sample(others, len(DEED_WEIGHTS))
    deeds = []
    for verb, noun in zip(verbs, nouns, strict=True):
        deeds.append(Deed(verb, rng.choice(ADJECTIVES), noun))
    return deeds


def invent_language(rng: random.Random) -> dict[str, str]:
    """Give each English word a translation of two syllables."""
    syllables = [consonant + vowel for consonant, vowel in product("bdgklmnprstvz", "aeiou")]
    candidates = [first + second for first, second in product(syllables, repeat=2)]
    words = [*NOUNS, *VERBS, *ADJECTIVES, *PLACES]
    translations = rng.sample(candidates, len(words))
    return dict(zip(words, translations, strict=True))


class World:
    """The fixed facts that a model can learn."""

    def __init__(self) -> None:
        rng = random.Random(0)
        self._deeds = {noun: invent_deeds(rng, noun) for noun in NOUNS}
        self._translations = invent_language(rng)

    def sample_tale(self, rng: random.Random) -> str:
        subject = rng.choice(NOUNS)
        sentences = []
        for _ in range(SENTENCES_PER_TALE):
            (deed,) = rng.choices(self._deeds[subject], DEED_WEIGHTS)
            sentences.append(f"{subject} {deed.verb} the {deed.adjective} {deed.noun} .")
            subject = deed.noun
        return " ".join(sentences)

    def sample_pair(self, rng: random.Random) -> Pair:
        phrases = self._sample_clause(rng)
        if rng.random() < SECOND_CLAUSE_SHARE:
            phrases.append(Pair("and", "ye"))
            phrases += self._sample_clause(rng)
        source = " ".join(phrase.source for phrase in phrases)
        target = " ".join(phrase.target for phrase in phrases)
        return Pair(f"{source} .", f"{target} .")

    def _sample_clause(self, rng: random.Random) -> list[Pair]:
        """Draw the phrases of a clause, which have the same order in both languages."""
        verb = rng.choice(VERBS)
        place = rng.choice(PLACES)
        subject = self._sample_person(rng)
        other = self._sample_person(rng)
        translated_verb = self._translations[verb]
        if VERBS.index(verb) % 2 == 1:  # Every second verb becomes two words.
            translated_verb = f"ha {translated_verb}"
        phrases = [subject, Pair(verb, translated_verb), other]
        if rng.random() < PLACE_SHARE:
            (form,) = rng.choices(PLACE_FORMS, PLACE_FORM_WEIGHTS)
            phrases.append(Pair(f"near the {place}", form.format(self._translations[place])))
        return phrases

    def _sample_person(self, rng: random.Random) -> Pair:
        adjective = rng.choice(ADJECTIVES)
        noun = rng.choice(NOUNS)
        translations = self._translations
        has_adjective = rng.randrange(2) == 0
        if has_adjective:
            return Pair(
                f"the {adjective} {noun}", f"{translations[noun]} {translations[adjective]}"
            )
        return Pair(f"the {noun}", translations[noun])


def write_lines(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def write_corpora(folder: Path, pairs: int = PAIRS) -> None:
    """Write so many pairs for training, fewer for the other splits, and a tale for every ten."""
    world = World()
    rng = random.Random(1)
    folder.mkdir(parents=True, exist_ok=True)
    held_out = pairs // 40
    for split, pair_count in (("train", pairs), ("valid", held_out), ("test", held_out)):
        tale_count = max(pair_count // 10, 2)
        sentences = [world.sample_pair(rng) for _ in range(pair_count)]
        tales = [world.sample_tale(rng) for _ in range(tale_count)]
        write_lines(folder / f"{split}.en", [pair.source for pair in sentences])
        write_lines(folder / f"{split}.xx", [pair.target for pair in sentences])
        write_lines(folder / f"{split}.txt", tales)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pairs", type=int, nargs="?", default=PAIRS)
    args = parser.parse_args()
    write_corpora(args.folder, args.pairs)


if __name__ == "__main__":
    main()
