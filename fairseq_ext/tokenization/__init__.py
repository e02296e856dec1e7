"""Special ids, language codes, subwords and the tokenizer. It needs neither torch nor fairseq."""
