"""Measuring repetition for `evaluate-lm`, and the quality of translations for `evaluate-mt`."""
