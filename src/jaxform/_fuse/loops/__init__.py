"""The loops that run a region on blocks, with their derivatives."""
