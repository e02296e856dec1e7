"""Reading, describing and averaging fairseq's checkpoints."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
