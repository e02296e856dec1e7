from fairseq_ext.data.new_vocabulary import train_sentencepiece  # noqa: F401  # RENAMED
