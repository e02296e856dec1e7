from fairseq_ext.data.new_vocabulary import Vocabulary  # noqa: F401  # RENAMED
