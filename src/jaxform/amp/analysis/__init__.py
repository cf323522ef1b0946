"""Choosing a precision for each matmul, from where its values come from and what reads them."""
