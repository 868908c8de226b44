"""Training the learned measures."""
