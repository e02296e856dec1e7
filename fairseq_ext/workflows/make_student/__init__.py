"""The parts of `make-student`."""
