"""Edges between components: attribution, circuits, their evaluation, and learning them."""
