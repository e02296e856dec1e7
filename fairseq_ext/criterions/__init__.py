"""The criterions that fairseq registers."""

from fairseq_ext.criterions import nat_fertility_loss, unlikelihood_seq, unlikelihood_token  # noqa: F401
