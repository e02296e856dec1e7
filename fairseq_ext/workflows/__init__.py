"""Running several commands in one folder, for `cure` and `make-student`."""
