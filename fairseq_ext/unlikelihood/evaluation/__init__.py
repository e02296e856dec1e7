"""The degeneration table, and its page."""
