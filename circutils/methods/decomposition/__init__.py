"""Contextual decomposition: the method, and its rule for each operation."""
