"""Language codes, which may hold hyphens as `pt-BR` does, and the file names that hold them."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fairseq_ext.errors import InputError

CODE = re.compile(r"\w+(?:-\w+)*")
UNNAMED = "src", "tgt"
"""The languages of a model that names none."""
DATASET = re.compile(r"(?P<split>[^.]+)\.(?P<pair>[^.]+-[^.]+)\.(?P<lang>[^.]+)(\.idx)?")
"""The name of one side of a split, in a `data-bin`."""


def check_direction(source: str, target: str) -> None:
    if source == target or not all(map(CODE.fullmatch, (source, target))):
        raise InputError(
            "-s and -t must differ, and hold only letters, digits, _ and inner hyphens"
        )


def primary(code: str) -> str:
    """The language alone: `zh` of `zh-TW` and of `zh_CN`."""
    return re.split("[-_]", code)[0].lower()


def language_pairs(file_names: Iterable[str]) -> set[tuple[str, str]]:
    """The directions in a `data-bin`. Its sides' names show at which hyphen a pair is parted."""
    sides = defaultdict(set)
    for name in filter(None, map(DATASET.fullmatch, file_names)):
        sides[name["pair"]].add(name["lang"])
    found = set()
    for pair, langs in sides.items():
        parted = [(pair[: cut.start()], pair[cut.end() :]) for cut in re.finditer("-", pair)]
        most = max(len(langs & {*both}) for both in parted)
        found |= {both for both in parted if len(langs & {*both}) == most > 0}
    return found
