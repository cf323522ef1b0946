"""Interpreting a body, and tracing it again."""
