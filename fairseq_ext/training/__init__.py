"""What the criterions of both methods share."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
