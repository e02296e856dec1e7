"""`make-student`: from a teacher and source text to an exported student."""
