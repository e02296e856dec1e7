"""A program that learns subwords: lines on standard input, and the model on standard output.

sentencepiece cannot be interrupted while it learns, so it gets a process of its own. This file is
run by its path, in a scratch folder, with the vocabulary's size as its argument. A second one,
`bytes`, has it spell the rarest characters in bytes.
"""

import signal
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

_MAX_LINES = 2_000_000
_LAST_COMPOSED = 0x2FFFF
_RULES = "rules.tsv"  # The model keeps this name.


def _rules() -> Iterator[tuple[str, str]]:
    """What `files.text` does to a line, for the stock commands, which hand the model raw text.

    They leave a clean line as it is. sentencepiece's own rules would turn `m²` into `m2`.
    """
    yield "\ufeff", ""
    for character in map(chr, range(_LAST_COMPOSED)):
        composed, parts = (unicodedata.normalize(form, character) for form in ("NFC", "NFD"))
        if character.isspace():
            yield character, " "
        elif parts != character:
            yield from ((character, composed), (parts, composed))


def _codes(text: str) -> str:
    return " ".join(f"{ord(character):X}" for character in text)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    import sentencepiece

    rules = (f"{_codes(old)}\t{_codes(new)}\n" for old, new in dict(_rules()).items() if old != new)
    Path(_RULES).write_text("".join(rules), "ascii")
    with_bytes = "bytes" in sys.argv[2:]
    sentencepiece.set_random_generator_seed(1)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.decode().rstrip("\n") for line in sys.stdin.buffer),
        model_writer=sys.stdout.buffer,
        model_type="bpe",
        vocab_size=int(sys.argv[1]),
        hard_vocab_limit=False,
        character_coverage=0.9999 if with_bytes else 1.0,
        byte_fallback=with_bytes,
        normalization_rule_tsv=_RULES,
        input_sentence_size=_MAX_LINES,
        minloglevel=2,
    )


if __name__ == "__main__":
    main()
