"""Measuring models: the degeneration table, the translation table, and reports."""
