"""Generating and scoring text with any `Autoregressive` model."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
