"""Word alignment, and the fertilities that follow from it."""
