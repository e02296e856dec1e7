from fairseq_ext.files.display import short_names  # noqa: F401  # RENAMED
