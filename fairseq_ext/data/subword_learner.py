"""A program that learns subwords: lines on standard input, and the model on standard output.

sentencepiece cannot be interrupted while it learns, so it gets a process of its own. This file is
run by its path, in a scratch folder, with the vocabulary's size as its argument. A second one,
`bytes`, has it spell the rarest characters in bytes.
"""

import signal
import sys
import unicodedata
from pathlib import Path

_MAX_LINES = 2_000_000
_LAST_COMPOSED = 0x2FFFF
"""No character from this code on is white space or has a decomposition."""
_COVERAGE_WITH_BYTES = 0.9999
_RULES_FILE = "rules.tsv"  # The model keeps this name.


def _normalization_rules() -> dict[str, str]:
    """Map text to what `files.text` makes of it, since stock commands hand the model raw text.

    The rules leave a clean line as it is. sentencepiece's own would turn `m²` into `m2`.
    """
    rules = {"\ufeff": ""}  # The byte-order mark.
    for code in range(_LAST_COMPOSED):
        character = chr(code)
        composed = unicodedata.normalize("NFC", character)
        decomposed = unicodedata.normalize("NFD", character)
        if character.isspace():
            rules[character] = " "
        elif decomposed != character:
            rules[character] = composed
            rules[decomposed] = composed
    return rules


def _write_rules(path: Path) -> None:
    lines = []
    for old, new in _normalization_rules().items():
        if old != new:
            lines.append(f"{_hex_codes(old)}\t{_hex_codes(new)}\n")
    path.write_text("".join(lines), "ascii")


def _hex_codes(text: str) -> str:
    return " ".join(f"{ord(character):X}" for character in text)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    import sentencepiece

    _write_rules(Path(_RULES_FILE))
    vocab_size = int(sys.argv[1])
    with_bytes = "bytes" in sys.argv[2:]
    sentencepiece.set_random_generator_seed(1)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.decode().rstrip("\n") for line in sys.stdin.buffer),
        model_writer=sys.stdout.buffer,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=_COVERAGE_WITH_BYTES if with_bytes else 1.0,
        byte_fallback=with_bytes,
        normalization_rule_tsv=_RULES_FILE,
        input_sentence_size=_MAX_LINES,
        minloglevel=2,  # Only errors.
    )


if __name__ == "__main__":
    main()
