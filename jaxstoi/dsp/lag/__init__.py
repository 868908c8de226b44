"""Estimating how late a degraded signal is. These modules use NumPy and SciPy, and no JAX."""
