"""Splitting the state and the work over a mesh."""
