"""Lowering a program to ONNX."""
