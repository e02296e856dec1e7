from fairseq_ext.nat.engines.choice import load_search  # noqa: F401  # RENAMED
