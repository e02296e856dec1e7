from fairseq_ext.nat.student.settings import Variant  # noqa: F401  # RENAMED
