"""Recipes that regenerate the shipped assets and published tables. Run them from a checkout."""
