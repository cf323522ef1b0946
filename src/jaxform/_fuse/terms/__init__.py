"""The equations of a region in a form that runs at any size, and proofs about them."""
