"""Causal language models of Hugging Face, which are wrapped so that fairseq can train them."""
