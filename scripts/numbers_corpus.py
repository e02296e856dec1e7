"""Write a synthetic corpus whose tokens often come twice in a row: numbers_corpus.py DIR [PAIRS].

{train,valid,test}.{en,xx} hold years, prices and doubled words. The invented language moves the
currency's sign and groups digits with spaces. Each source has one right translation, and none
occurs twice, so the held-out sentences are new.
"""

import random
import sys
from pathlib import Path

WHO = {"the miller": "molo", "the queen": "reza", "the sailor": "navi", "the baker": "pano"}
DEEDS = {"bought": "ha kupi", "sold": "vendu", "found": "trova", "had had": "ha ha tenu"}
THINGS = {"horse": "kavo", "boat": "barka", "tower": "turi", "tom tom": "tam tam", "hat": "kapo"}
KINDS = {"old": "veku", "new": "novi", "fine": "belo", "small": "piko"}


def pair(rng: random.Random) -> tuple[str, str]:
    who, deed, thing, kind = (rng.choice(list(d.items())) for d in (WHO, DEEDS, THINGS, KINDS))
    very = rng.choice((0, 0, 1, 2, 3))
    source = [who[0], deed[0], "the", *["very"] * very, kind[0], thing[0]]
    target = [who[1], deed[1], thing[1], *["mol"] * very, kind[1]]
    if rng.random() < 0.8:
        year = rng.choice((rng.randrange(1000, 2100), rng.randrange(1988, 2023)))
        source.append(f"in {year}")
        target.append(f"en {year}")
    if rng.random() < 0.8:
        price = f"{rng.randrange(1, 1000) * 10 ** rng.randrange(6):,}"
        price += rng.choice(("", "", ".00", ".99", f".{rng.randrange(100):02}"))
        source.append(f"for ${price}")
        target.append(f"por {price.replace(',', ' ').replace('.', ',')} $")
    return f"{' '.join(source)}.", f"{' '.join(target)}."


def write_corpus(folder: Path, size: int = 20_000) -> None:
    rng = random.Random(1)
    held_out = size // 20
    found = dict[str, str]()
    while len(found) < size + 2 * held_out:
        found.setdefault(*pair(rng))
    pairs = rng.sample(list(found.items()), len(found))
    folder.mkdir(parents=True, exist_ok=True)
    splits = {"train": pairs[:size], "valid": pairs[size:-held_out], "test": pairs[-held_out:]}
    for split, part in splits.items():
        for lang, lines in zip(("en", "xx"), zip(*part, strict=True), strict=True):
            (folder / f"{split}.{lang}").write_text("".join(f"{x}\n" for x in lines), "utf-8")


if __name__ == "__main__":
    write_corpus(Path(sys.argv[1]), *map(int, sys.argv[2:]))
