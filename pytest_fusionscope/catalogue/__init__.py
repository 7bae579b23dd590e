"""Declarations only, with no NumPy: operator families, patterns, and what extensions add."""
