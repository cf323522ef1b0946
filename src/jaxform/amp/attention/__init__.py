"""Recognising the attention that a vendor's kernel can run, and calling that kernel."""
