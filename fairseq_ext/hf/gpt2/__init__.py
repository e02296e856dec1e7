"""GPT-2, which is converted to fairseq's own language model and back."""
