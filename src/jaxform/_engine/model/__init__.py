"""What a program is. This package imports only `_compat`."""
