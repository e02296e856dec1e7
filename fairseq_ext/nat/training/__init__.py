"""Training a student: the task, its criterions and its data."""
