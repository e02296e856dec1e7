from fairseq_ext.tokenization.tokenizer import TokenizerConfig  # noqa: F401  # RENAMED
