"""Helpers that several shipped transforms share. Like them, these use only the public engine."""
