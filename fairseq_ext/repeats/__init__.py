"""Reading an answer's text for repeats: what is a loop, what is prose, and what is an echo."""
