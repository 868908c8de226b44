"""AVIntell, a network that learns listeners' scores."""
