"""What the fast paths of a GPU share: their first-use check, and CUDA graphs.

All of it has run only in simulation, never on a card.
"""
