"""Non-autoregressive translation: the student, its teacher, its training and its engines."""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
