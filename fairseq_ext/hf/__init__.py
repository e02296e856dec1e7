"""Hugging Face models, in and out."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
