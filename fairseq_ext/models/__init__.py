"""The `nat_fertility` model, and the loading of stock models."""

from fairseq_ext.models import architectures  # noqa: F401
