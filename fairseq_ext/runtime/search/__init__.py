"""A student's searches, in numpy, on any engine."""
