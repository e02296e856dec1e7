"""`cure` and `make-student`, which do the work of several commands in one folder."""
