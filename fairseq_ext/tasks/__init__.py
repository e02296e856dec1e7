"""The task that fairseq registers."""

from fairseq_ext.tasks import translation_distill  # noqa: F401
