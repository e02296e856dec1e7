"""Write a synthetic corpus whose tokens often come twice in a row: numbers_corpus.py DIR [PAIRS].

{train,valid,test}.{en,xx} hold years, prices and doubled words. The invented language moves the
currency's sign and groups digits with spaces. Each source has one right translation, and none
occurs twice, so the held-out sentences are new.
"""

import random
from argparse import ArgumentParser
from pathlib import Path
from typing import NamedTuple

WHO = {"the miller": "molo", "the queen": "reza", "the sailor": "navi", "the baker": "pano"}
DEEDS = {"bought": "ha kupi", "sold": "vendu", "found": "trova", "had had": "ha ha tenu"}
THINGS = {"horse": "kavo", "boat": "barka", "tower": "turi", "tom tom": "tam tam", "hat": "kapo"}
KINDS = {"old": "veku", "new": "novi", "fine": "belo", "small": "piko"}
YEAR_SHARE = 0.8
PRICE_SHARE = 0.8
"""These are shares of the sentences."""
PAIRS = 20_000


class Pair(NamedTuple):
    source: str
    target: str


def sample_phrase(rng: random.Random, translations: dict[str, str]) -> Pair:
    source = rng.choice(list(translations))
    return Pair(source, translations[source])


def sample_year(rng: random.Random) -> int:
    any_year = rng.randrange(1000, 2100)
    recent_year = rng.randrange(1988, 2023)
    return rng.choice((any_year, recent_year))


def sample_price(rng: random.Random) -> str:
    """Draw a price such as 12,000.99, with up to five zeros at the end of its dollars."""
    leading_digits = rng.randrange(1, 1000)
    zeros = rng.randrange(6)
    any_cents = f".{rng.randrange(100):02}"
    cents = rng.choice(("", "", ".00", ".99", any_cents))
    return f"{leading_digits * 10**zeros:,}{cents}"


def sample_pair(rng: random.Random) -> Pair:
    who = sample_phrase(rng, WHO)
    deed = sample_phrase(rng, DEEDS)
    thing = sample_phrase(rng, THINGS)
    kind = sample_phrase(rng, KINDS)
    emphasis = rng.choice((0, 0, 1, 2, 3))
    very = Pair("very " * emphasis, "mol " * emphasis)
    source = f"{who.source} {deed.source} the {very.source}{kind.source} {thing.source}"
    target = f"{who.target} {deed.target} {thing.target} {very.target}{kind.target}"
    if rng.random() < YEAR_SHARE:
        year = sample_year(rng)
        source += f" in {year}"
        target += f" en {year}"
    if rng.random() < PRICE_SHARE:
        price = sample_price(rng)
        translated_price = price.replace(",", " ").replace(".", ",")
        source += f" for ${price}"
        target += f" por {translated_price} $"
    return Pair(f"{source}.", f"{target}.")


def write_corpus(folder: Path, size: int = PAIRS) -> None:
    """Write `size` pairs for training, and a twentieth as many for each of the other splits."""
    rng = random.Random(1)
    held_out = size // 20
    pair_by_source: dict[str, Pair] = {}
    while len(pair_by_source) < size + 2 * held_out:
        pair = sample_pair(rng)
        pair_by_source[pair.source] = pair
    pairs = rng.sample(list(pair_by_source.values()), len(pair_by_source))

    folder.mkdir(parents=True, exist_ok=True)
    splits = {"train": pairs[:size], "valid": pairs[size:-held_out], "test": pairs[-held_out:]}
    for split, own_pairs in splits.items():
        sources = "".join(f"{pair.source}\n" for pair in own_pairs)
        targets = "".join(f"{pair.target}\n" for pair in own_pairs)
        (folder / f"{split}.en").write_text(sources, "utf-8")
        (folder / f"{split}.xx").write_text(targets, "utf-8")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pairs", type=int, nargs="?", default=PAIRS)
    args = parser.parse_args()
    write_corpus(args.folder, args.pairs)


if __name__ == "__main__":
    main()
