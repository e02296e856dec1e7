"""Reading logs of prompts and answers. It needs neither torch nor fairseq."""
