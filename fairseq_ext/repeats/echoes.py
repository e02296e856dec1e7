from fairseq_ext.repeats.loops import is_echo  # noqa: F401  # RENAMED
