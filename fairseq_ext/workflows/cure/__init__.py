"""`cure`: curing a chat model of looping, from a log of prompts, and measuring it."""
