from fairseq_ext.nat.student.counts import NgramCounts  # noqa: F401  # RENAMED
