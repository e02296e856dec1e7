from fairseq_ext.nat.student.layers import PositionalAttention  # noqa: F401  # RENAMED
