"""The criterions that fairseq registers."""

from fairseq_ext.criterions import (  # noqa: F401
    nat_fertility_loss,
    nat_finetune,
    unlikelihood_seq,
    unlikelihood_token,
)
