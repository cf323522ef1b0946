"""Tiling attention and losses, so that each becomes one operation with one precision."""
