from fairseq_ext.nat.engines.generator import check_stock_flags  # noqa: F401  # RENAMED
