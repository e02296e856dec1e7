"""From raw text to its translation. An exported model needs neither torch nor fairseq here."""
