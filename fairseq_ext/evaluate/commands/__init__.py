"""The work of `evaluate-lm` and `evaluate-mt`, as typed functions."""
