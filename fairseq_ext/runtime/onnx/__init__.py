"""Exported models: their folder, and the engine that runs their graphs."""
