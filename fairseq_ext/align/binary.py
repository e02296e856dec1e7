from fairseq_ext.align.aligners import FLAGS, find_binary  # noqa: F401  # RENAMED
