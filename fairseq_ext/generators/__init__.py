"""Decoding: one pass, noisy parallel decoding, and the continuation of prefixes."""
