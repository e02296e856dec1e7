"""The flags of `fairseq-train` that cannot change what it learns, so that they redo no stage.

The shell recipes run this file with two command lines, and it succeeds if they are the same.
"""

import os
import sys

NEUTRAL_FLAGS = frozenset(
    (
        "--aim-repo",
        "--aim-run-hash",
        "--all-gather-list-size",
        "--azureml-logging",
        "--cpu",
        "--data-buffer-size",
        "--distributed-init-method",
        "--distributed-port",
        "--empty-cache-freq",
        "--eval-bleu-print-samples",
        "--heartbeat-timeout",
        "--keep-interval-updates",
        "--keep-interval-updates-pattern",
        "--keep-last-epochs",
        "--log-file",
        "--log-format",
        "--log-interval",
        "--no-epoch-checkpoints",
        "--no-progress-bar",
        "--num-workers",
        "--profile",
        "--reset-logging",
        "--tensorboard-logdir",
        "--wandb-project",
    )
)
VALIDATION_FLAGS = frozenset(
    (
        "--batch-size-valid",
        "--max-tokens-valid",
        "--max-valid-steps",
        "--save-interval",
        "--save-interval-updates",
        "--validate-after-updates",
        "--validate-interval",
        "--validate-interval-updates",
    )
)
"""These can change which checkpoint is best, but not the last, unless validation steers the run."""
_CHECKS = frozenset(("--max-dropped", "--trust-order"))
"""Flags of our own commands that only decide whether they stop."""
_PRECISIONS = frozenset(("--bf16", "--fp16"))
"""A recipe chooses these by the cards at hand, and a finished stage stands on any hardware."""


def same_command(first: str, second: str) -> bool:
    """Whether two command lines differ only in neutral flags, and in how they spell a path."""
    return _essential_words(first) == _essential_words(second)


def _essential_words(line: str) -> list[str]:
    words = []
    is_neutral = False
    for word in line.split():
        if word.startswith("--"):
            is_neutral = word.partition("=")[0] in NEUTRAL_FLAGS | _CHECKS | _PRECISIONS
        if not is_neutral:
            words.append(os.path.realpath(word))
    return words


if __name__ == "__main__":
    sys.exit(0 if same_command(*sys.argv[1:]) else 1)
