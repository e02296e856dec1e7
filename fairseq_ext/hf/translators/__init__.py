"""Translators of Hugging Face, which are converted so that a student can start from them."""
