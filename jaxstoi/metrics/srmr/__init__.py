"""SRMR and SRMR-norm."""
