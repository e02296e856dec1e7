"""Unlikelihood training: the criterions, their rollouts and candidate rules, and the chat task."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
