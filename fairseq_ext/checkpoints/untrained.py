"""Models with random weights, for checks and benchmarks that need no data."""

from types import SimpleNamespace
from typing import Any

from fairseq import criterions, models, options
from fairseq.data import Dictionary

_LETTERS = str.maketrans("0123456789", "abcdefghij")  # Guided decoding would leave numbers alone.


def untrained(flags: str, words: int) -> tuple[Any, Any]:
    """A model and its criterion, from flags of `fairseq-train`, for a vocabulary of this size."""
    args = options.parse_args_and_arch(options.get_training_parser(), ["data", *flags.split()])
    dictionary = Dictionary()
    for number in range(len(dictionary), words):
        dictionary.add_symbol(str(number).translate(_LETTERS))
    task = SimpleNamespace(
        source_dictionary=dictionary, target_dictionary=dictionary, supports_fertilities=True
    )
    return models.build_model(args, task), criterions.build_criterion(args, task)
