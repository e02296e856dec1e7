"""Reading text, and the prepared folder."""
