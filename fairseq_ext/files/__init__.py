"""Reading text, showing it, and writing files safely. It needs only the standard library."""
