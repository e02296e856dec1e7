"""`cure`: curing a chat model of looping, from prompts alone, and measuring it."""
