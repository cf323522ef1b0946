"""Choosing what the backward pass keeps, and how it recomputes the rest."""
