"""The criterions that fairseq registers."""

from fairseq_ext.criterions import nat_fertility_loss  # noqa: F401
