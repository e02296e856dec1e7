"""Running a stock Transformer's layers in a form that a CUDA graph can capture."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
