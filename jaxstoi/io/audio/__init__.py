"""Decoding audio. Worker processes run this package, so it imports no JAX or pandas."""
