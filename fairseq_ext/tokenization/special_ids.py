"""The ids of the four special symbols that open every fairseq dictionary."""

BOS = 0
PAD = 1
EOS = 2
UNK = 3
FIRST_WORD = 4
"""The id of the first symbol that is not special."""
