"""Dictionaries, subwords, and the folders that training reads."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
