"""Write two small synthetic corpora into a folder: toy_corpus.py DIR [PAIRS].

{train,valid,test}.txt are tales in which each sentence is about the last one's object. Every
character has a favourite, so the likeliest path runs in a circle and greedy search loops.

{train,valid,test}.{en,xx} translate such sentences into an invented language. It has no "the",
puts adjectives last, and says some words as two, so fertilities run from 0 to 2. Some phrases have
two right translations, which is the problem that distillation solves.
"""

import random
import sys
from pathlib import Path

NOUNS = """fox miller queen sailor owl baker giant nurse wolf poet farmer cat judge thief monk
horse dancer king crow smith witch pilot goat tailor bear clerk swan hunter mouse painter
knight hare doctor frog widow guard deer potter child otter""".split()  # noqa: SIM905
VERBS = """met saw helped followed thanked feared called fed found warned paid taught tricked
praised visited carried""".split()  # noqa: SIM905
ADJECTIVES = ["old", "young", "quiet", "proud", "hungry", "clever", "tired", "kind", "shy", "bold"]
PLACES = ["river", "market", "tower", "bridge", "forest", "harbour", "garden", "gate"]


class World:
    """The fixed facts that a model can learn."""

    def __init__(self) -> None:
        rng = random.Random(0)
        self.deeds = {
            noun: [
                (verb, rng.choice(ADJECTIVES), other)
                for verb, other in zip(
                    rng.sample(VERBS, 6),
                    rng.sample([n for n in NOUNS if n != noun], 6),
                    strict=True,
                )
            ]
            for noun in NOUNS
        }
        syllables = [c + v for c in "bdgklmnprstvz" for v in "aeiou"]
        names = [first + second for first in syllables for second in syllables]
        words = [*NOUNS, *VERBS, *ADJECTIVES, *PLACES]
        self.invented = dict(zip(words, rng.sample(names, len(words)), strict=True))

    def tale(self, rng: random.Random) -> str:
        subject = rng.choice(NOUNS)
        sentences = []
        for _ in range(40):
            verb, adjective, other = rng.choices(self.deeds[subject], (5, 4, 4, 3, 3, 3))[0]
            sentences.append(f"{subject} {verb} the {adjective} {other} .")
            subject = other
        return " ".join(sentences)

    def pair(self, rng: random.Random) -> tuple[str, str]:
        source, target = self._clause(rng)
        if rng.random() < 0.4:
            more, translation = self._clause(rng)
            source = f"{source} and {more}"
            target = f"{target} ye {translation}"
        return f"{source} .", f"{target} ."

    def _clause(self, rng: random.Random) -> tuple[str, str]:
        verb = rng.choice(VERBS)
        place = rng.choice(PLACES)
        helper = "ha " if VERBS.index(verb) % 2 else ""
        parts = [self._person(rng), (verb, helper + self.invented[verb]), self._person(rng)]
        if rng.random() < 0.5:
            forms = ("an {}", "{} bei da")
            translation = rng.choices(forms, (3, 1))[0].format(self.invented[place])
            parts.append((f"near the {place}", translation))
        return " ".join(part[0] for part in parts), " ".join(part[1] for part in parts)

    def _person(self, rng: random.Random) -> tuple[str, str]:
        words = [rng.choice(ADJECTIVES), rng.choice(NOUNS)][rng.randrange(2) :]
        return " ".join(["the", *words]), " ".join(self.invented[w] for w in reversed(words))


def write_corpora(folder: Path, pairs: int = 12_000) -> None:
    world = World()
    rng = random.Random(1)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", pairs), ("valid", pairs // 40), ("test", pairs // 40)):
        sources, targets = zip(*(world.pair(rng) for _ in range(count)), strict=True)
        tales = [world.tale(rng) for _ in range(max(count // 10, 2))]
        for suffix, lines in (("en", sources), ("xx", targets), ("txt", tales)):
            (folder / f"{split}.{suffix}").write_text("".join(f"{x}\n" for x in lines), "utf-8")


if __name__ == "__main__":
    write_corpora(Path(sys.argv[1]), *map(int, sys.argv[2:]))
