"""Reading text and writing files safely. It needs only the standard library."""
