"""Statistics on scores: comparisons of systems, and agreement with listeners."""
