"""Rounding an array once, where a program would round it again and again."""
