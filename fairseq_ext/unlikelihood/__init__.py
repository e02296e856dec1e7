"""Unlikelihood training: the criterions, the continuations, and the measures of repetition."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
