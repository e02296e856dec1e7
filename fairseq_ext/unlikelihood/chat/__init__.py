"""The `chat` task: a model answers prompts, and is penalised where its answers loop."""
