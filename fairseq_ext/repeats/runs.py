from fairseq_ext.repeats.loops import find_runs  # noqa: F401  # RENAMED
