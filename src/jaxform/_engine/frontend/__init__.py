"""The edge of a transformed function: pytrees, modules and the two front ends."""
