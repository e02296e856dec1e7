"""Running a stock Transformer's own layers for inference, with a KV cache and on chosen kernels."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
