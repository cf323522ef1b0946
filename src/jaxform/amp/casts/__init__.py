"""Inserting the casts that the analysis chose, and moving repeated casts out of loops."""
