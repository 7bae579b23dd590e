"""Benefit models, theory, and the thresholds that a unit must clear."""
