"""Literal implementations of the measures, and their comparison with the tuned code."""
