"""What the fast paths of a GPU share: their first-use check, and CUDA graphs."""
