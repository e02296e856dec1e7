"""The work of the commands that lead from text to an exported student, as typed functions."""
