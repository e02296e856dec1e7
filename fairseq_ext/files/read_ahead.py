from fairseq_ext.files.text import read_ahead  # noqa: F401  # RENAMED
