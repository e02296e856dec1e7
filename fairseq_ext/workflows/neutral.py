"""The flags of `fairseq-train` that cannot change what it learns, so that they redo no stage."""

import os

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
_DELETED = frozenset(("--nat-blank",))
"""Marks of earlier releases may hold these, which changed nothing and can no longer be given."""
_ONCE_IMPLIED = frozenset(("--running-text",))
"""Marks of earlier releases lack these, which were implied then."""
_IGNORED_BY_RECIPES = NEUTRAL_FLAGS | _CHECKS | _PRECISIONS | _DELETED | _ONCE_IMPLIED


def same_command(first: str, second: str) -> bool:
    """Tell whether two command lines differ only in neutral flags, and in how they spell a path."""
    if first == second:
        return True
    return _essential_words(first) == _essential_words(second)


def _essential_words(line: str) -> list[str]:
    """List the words of a command line, without the neutral flags and their values.

    Any word may be a path, so each is resolved as one.
    """
    words = []
    is_ignored = False
    for word in line.split():
        if word.startswith("--"):
            flag, _, _ = word.partition("=")
            is_ignored = flag in _IGNORED_BY_RECIPES
        if not is_ignored:
            words.append(os.path.realpath(word))
    return words
